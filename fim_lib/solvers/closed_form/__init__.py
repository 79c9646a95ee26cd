"""The closed form for users, beams and powers, and the search over the surfaces around it."""

from fim_lib.solvers.closed_form.formula import closed_form, closed_form_obstacle, water_fill

__all__ = ["closed_form", "closed_form_obstacle", "water_fill"]
