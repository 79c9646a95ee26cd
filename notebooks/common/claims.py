"""How the report measures and judges an effect, so that each has one estimator everywhere."""

import xarray as xr

from fim_lib.analysis.statistics import final, ratio_interval

# The smallest effect that matters: for the solver, and for agents, whose seeds vary far more.
SMALLEST, SMALLEST_LEAD = 0.01, 0.03
FAILURE = 0.10  # A setting fails if it trails the default by this share of the best found.


def judge(effect: xr.Dataset, smallest: float = SMALLEST) -> str:
    """The verdict on an interval that a claim expects to be positive."""
    if effect["high"] < smallest:
        return "not supported"
    return "supported" if effect["low"] > 0 and effect["mean"] >= smallest else "inconclusive"


def judge_agents(effect: xr.Dataset) -> str:
    """`judge` for an effect over seeds."""
    return judge(effect, SMALLEST_LEAD)


def judge_no_worse(effect: xr.Dataset) -> str:
    """The verdict on a claim that an agent trails by less than SMALLEST_LEAD."""
    return judge(effect + SMALLEST_LEAD, 0)


def gain(first: xr.Dataset, second: xr.Dataset) -> xr.Dataset:
    """One curve's final noiseless score over another's, less 1: for curves on different systems."""
    return ratio_interval(final(first["score"]), final(second["score"]), "seed") - 1


def lead(first: xr.Dataset, second: xr.Dataset) -> xr.Dataset:
    """One curve's final noiseless score less another's, as a share of the first's best found."""
    return ratio_interval(final(first["score"]) - final(second["score"]), first["optimum"], "seed")


def leaders(values: xr.DataArray, dim: str, over: str = "draw") -> list:
    """The labels along `dim` that the highest mean does not beat, by the rule of `judge`."""
    top = values.sel({dim: values.mean(over).idxmax(dim)}, drop=True)
    gaps = ratio_interval(top - values, abs(top), over)
    rule = judge_agents if over == "seed" else judge
    return [one for one in values[dim].values.tolist() if rule(gaps.sel({dim: one})) != "supported"]


def settling(history: xr.Dataset) -> xr.DataArray:
    """The share of training gone when the noiseless score first reaches 90% of where it ends."""
    reached = history["score"] >= 0.9 * final(history["score"])
    return reached.idxmax("scored_episode") / history["scored_episode"].max()
