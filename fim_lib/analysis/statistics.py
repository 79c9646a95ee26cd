"""Bootstrap intervals over seeds or draws, and where a training curve ends."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import xarray as xr

RESAMPLES = 2000
LEVEL = 0.95


def _bootstrap(combine: Callable[..., np.ndarray], dim: str, *samples: xr.DataArray) -> xr.Dataset:
    """The percentile interval of `combine` of the samples' means, resampling them together."""
    samples = tuple(one.transpose(..., dim) for one in xr.broadcast(*samples))
    count, rng = samples[0].sizes[dim], np.random.default_rng(0)
    columns = [one.values.astype(float) for one in samples]
    resampled = []
    with np.errstate(invalid="ignore", divide="ignore"):
        for _ in range(RESAMPLES // 100):
            picks = rng.integers(count, size=(100, count))
            shares = np.stack([np.bincount(row, minlength=count) for row in picks], 1) / count
            resampled.append(combine(*(values @ shares for values in columns)))
        tails = [(1 - LEVEL) / 2, (1 + LEVEL) / 2]
        low, high = np.quantile(np.concatenate(resampled, -1), tails, axis=-1)
        mean = combine(*(values.mean(-1) for values in columns))
    like = samples[0].isel({dim: 0}, drop=True)
    ends = {"mean": mean, "low": np.minimum(low, mean), "high": np.maximum(high, mean)}
    return xr.Dataset({name: like.copy(data=values) for name, values in ends.items()})


def interval(values: xr.DataArray, dim: str = "draw") -> xr.Dataset:
    """The `mean` over `dim`, with the `low` and `high` ends of its 95% interval.

    For a paired difference, pass the difference. A NaN is never skipped: it gives NaN.
    """
    return _bootstrap(lambda mean: mean, dim, values)


def ratio_interval(values: xr.DataArray, reference: xr.DataArray, dim: str = "draw") -> xr.Dataset:
    """The same for mean(values)/mean(reference), on paired samples: a share of the optimum."""
    return _bootstrap(np.divide, dim, values, reference)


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
        "feasible EE (bit/J/Hz)": final(history["score"]).mean("seed"),
        "optimum (bit/J/Hz)": history["optimum"].mean("seed"),
        "feasible share": final(history["score_feasible"]).mean("seed"),
        "diverged runs": history["diverged"].sum("seed"),
    }
    shares = {"share of optimum": table.apply(describe, axis=1, style=".0%")}
    return pd.DataFrame(shares | {k: v.transpose(*dims).to_series() for k, v in columns.items()})
