"""Sweeps, stored results, statistics, files, plot style and the report."""
