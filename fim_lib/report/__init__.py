"""Plot style, the notebook pipeline, and the report."""
