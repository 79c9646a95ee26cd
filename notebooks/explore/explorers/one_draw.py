"""The best allocation found for one channel draw, and the verdict on a user's own."""

import xarray as xr

import fim_lib as fim

# The explorers show problem (3) on ideal hardware, where users and beams have a closed form.
IDEAL = [
    "access",
    "min_rate",
    "objective",
    "user_weights",
    "group_size",
    "estimation_error",
    "phase_bits",
    "coupled_phases",
]

DECIMALS = 3  # of the energy efficiencies that are shown
NO_BETTER = "It found nothing better."  # under Optimise, when a click leaves the EE as it was

CONSTRAINTS = {
    "sic": "users can cancel interference",
    "users_per_subcarrier": "no subcarrier has too many users",
    "power": "the power is within its budget",
    "height": "the heights are within their range",
    "binary": "a user is on a subcarrier or off it",
    "scattering": "each RIS element passes on exactly the power it receives",
}


def ideal(system: fim.System) -> fim.System:
    """`system` with the defaults of the settings in IDEAL."""
    return system.replace(**{name: getattr(fim.System(), name) for name in IDEAL})


class Draw:
    """One draw's `channels`, the solver's allocation `solved`, and the `best` found so far."""

    solved: xr.Dataset

    def __init__(self, system: fim.System, index: int) -> None:
        self.system = system
        self.channels = fim.draw_channels(system, index + 1).isel(draw=[index])
        # Starting from the narrower designs' answers, this one can never show less than they do.
        narrower: list[dict] = (
            [{"morphing_range_wavelengths": 0}] if system.morphing_range_wavelengths else []
        )
        narrower += [{"ris": "reflect"}] if system.splits_energy else []
        answers = [Draw(system.replace(**change), index).solved for change in narrower]
        start = max(answers, key=self.efficiency, default=None)
        self.solved = self.best = fim.solve(system, self.channels, start=start)
        self.best_efficiency = self.efficiency(self.best)

    def evaluate(self, allocation: xr.Dataset) -> xr.Dataset:
        """`fim.evaluate`, without the draw axis."""
        return fim.evaluate(self.system, self.channels, allocation).isel(draw=0)

    def efficiency(self, allocation: xr.Dataset) -> float:
        """EE in bit/J/Hz, or 0 for an infeasible allocation."""
        metrics = self.evaluate(allocation)
        return metrics.energy_efficiency.item() * metrics.feasible.item()

    def completed(self, height: xr.DataArray, scattering: xr.DataArray) -> xr.Dataset:
        """The allocation with the optimal users and beams for these surfaces."""
        surfaces = xr.Dataset({"height": height, "scattering": scattering})
        return fim.closed_form(self.system, self.channels, surfaces)

    def optimise(self, start: xr.Dataset) -> bool:
        """Search on from `start`, so that `best` is at least as good. Say whether it is better.

        `best` already holds the result of a full search, so this one needs little effort.
        """
        found = fim.solve(self.system, self.channels, effort=0.1, start=start)
        self.best = max(self.best, found, key=self.efficiency)
        self.best_efficiency = self.efficiency(self.best)
        return round(self.best_efficiency, DECIMALS) > round(self.efficiency(start), DECIMALS)


def verdict(metrics: xr.Dataset) -> tuple[list[str], str]:
    """A sentence for each constraint that fails, and one that lists those that hold."""
    failed, held = [], []
    for name, words in CONSTRAINTS.items():
        violation = metrics.violation.sel(constraint=name)
        equation = f"({violation.equation.item()})"
        if excess := violation.item():
            amount = f"{excess:.0%}" if name in ("sic", "power", "scattering") else f"{excess:.2g}"
            failed.append(
                f"Infeasible, so it counts as 0. Constraint {equation} fails by {amount}: "
                f"it asks that {words}."
            )
        else:
            held.append(f"{words} {equation}")
    return failed, f"✓ Constraints that hold: {'; '.join(held)}."
