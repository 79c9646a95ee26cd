"""Optimisers, bounds and simple baselines for problem (3) and its extensions."""
