"""The solver for any model (see docs/solvers.md). Begin with stages.py."""
