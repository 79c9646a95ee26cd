def pytest_collectstart(collector):
    """Progress notes are standard error or bare HTML, which nbval should not compare."""
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("stderr", "text/html")
