"""How the report measures and judges an effect, so that each has one estimator everywhere."""

import xarray as xr

from fim_lib.analysis.statistics import final, ratio_interval

SMALLEST = 0.01  # The smallest effect that counts.


def judge(effect: xr.Dataset) -> str:
    """The verdict on an interval that a claim expects to be positive."""
    if effect["high"] < SMALLEST:
        return "not supported"
    return "supported" if effect["low"] > 0 and effect["mean"] >= SMALLEST else "inconclusive"


def lead(first: xr.Dataset, second: xr.Dataset) -> xr.Dataset:
    """One curve's final noiseless score less another's, as a share of the first's best found."""
    return ratio_interval(final(first["score"]) - final(second["score"]), first["optimum"], "seed")


def leaders(values: xr.DataArray, dim: str, over: str = "draw") -> list:
    """The labels along `dim` that the highest mean does not beat, by the rule of `judge`."""
    top = values.sel({dim: values.mean(over).idxmax(dim)}, drop=True)
    gaps = ratio_interval(top - values, abs(top), over)
    return [
        one for one in values[dim].values.tolist() if judge(gaps.sel({dim: one})) != "supported"
    ]


def settling(history: xr.Dataset) -> xr.DataArray:
    """The share of training gone when the noiseless score first reaches 90% of where it ends."""
    reached = history["score"] >= 0.9 * final(history["score"])
    return reached.idxmax("scored_episode") / history["scored_episode"].max()
