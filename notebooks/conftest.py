def pytest_collectstart(collector):
    """Standard error holds progress notes, which nbval should not compare."""
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("stderr",)
