"""Student's intervals over seeds or draws, and where a training curve ends."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import stdtrit

LEVEL = 0.95


def _around(centre: xr.DataArray, errors: xr.DataArray, dim: str) -> xr.Dataset:
    """`centre` ± t·s/√n, where s is the standard deviation of n `errors` whose mean is 0."""
    count = errors.sizes[dim]
    with np.errstate(invalid="ignore"):
        variance = (errors**2).sum(dim, skipna=False) / (count - 1)
    half = stdtrit(count - 1, (1 + LEVEL) / 2) * (variance / count) ** 0.5
    return xr.Dataset({"mean": centre, "low": centre - half, "high": centre + half})


def interval(values: xr.DataArray, dim: str = "draw") -> xr.Dataset:
    """The `mean` over `dim`, with the `low` and `high` ends of Student's 95% interval.

    For a paired difference, pass the difference. A NaN is never skipped: it gives NaN. One sample
    has no interval, so its ends are NaN.
    """
    mean = values.astype(float).mean(dim, skipna=False)
    return _around(mean, values - mean, dim)


def ratio_interval(values: xr.DataArray, reference: xr.DataArray, dim: str = "draw") -> xr.Dataset:
    """The same for mean(values)/mean(reference) on paired samples, by the delta method."""
    values, reference = xr.broadcast(values.astype(float), reference.astype(float))
    scale = reference.mean(dim, skipna=False)
    ratio = values.mean(dim, skipna=False) / scale
    return _around(ratio, (values - ratio * reference) / scale, dim)


def describe(estimate: xr.Dataset, style: str = ".2f") -> str:
    """One interval as text, such as "1.20 [1.10, 1.31]"; `style` may be "+.1%"."""
    mean, low, high = (format(float(estimate[end]), style) for end in ("mean", "low", "high"))
    return f"{mean} [{low}, {high}]"


def final(values: xr.DataArray) -> xr.DataArray:
    """The mean over the last tenth of training, which is steadier than the last point."""
    (dim,) = {"episode", "scored_episode"}.intersection(values.dims)
    return values.isel({dim: values[dim] > 0.9 * values[dim].max()}).mean(dim, skipna=False)


def scoreboard(history: xr.Dataset) -> pd.DataFrame:
    """For each curve of `Study.train`, its `final` noiseless scores over the seeds."""
    dims = [dim for dim in history["diverged"].dims if dim != "seed"]
    share = ratio_interval(final(history["score"]), history["optimum"], "seed")
    table = share.to_dataframe(dims)[["mean", "low", "high"]]
    columns = {
        "Feasible EE (bit/J/Hz)": final(history["score"]).mean("seed"),
        "Best found (bit/J/Hz)": history["optimum"].mean("seed"),
        "Feasible share": final(history["score_feasible"]).mean("seed"),
        "Diverged runs": history["diverged"].sum("seed"),
    }
    shares = {"Share of best found": table.apply(describe, axis=1, style=".0%")}
    return pd.DataFrame(shares | {k: v.transpose(*dims).to_series() for k, v in columns.items()})
