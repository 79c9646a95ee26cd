"""`summarise`: a comparison as a table of means, intervals, paired differences and shares."""

import numpy as np
import pandas as pd
import xarray as xr

from fim_lib.analysis.statistics import interval
from fim_lib.model.settings import refuse_unknown

NAMES = {
    "feasible_energy_efficiency": "Feasible EE",
    "energy_efficiency": "EE",
    "feasible": "Feasible share",
    "sinr": "SINR",
}


def metric_label(values: xr.DataArray) -> str:
    """A metric's name in words, without its unit."""
    name = str(values.name)
    return NAMES.get(name) or values.attrs.get("long_name") or name.replace("_", " ").capitalize()


def _objective(table: xr.Dataset) -> xr.DataArray:
    """The score that ranks the schemes. Plain EE goes by its own name."""
    objective = table.get("feasible_objective")
    if objective is None or objective.attrs.get("long_name") == "EE":
        return table["feasible_energy_efficiency"]
    if "better" not in objective.attrs:
        raise ValueError("the table mixes objectives to minimise and to maximise: sweep each alone")
    return objective


def summarise(
    table: xr.Dataset,
    baseline: str | None = None,
    optimum: str | None = None,
    metric: str | None = None,
) -> pd.DataFrame:
    """One row per scheme of a `compare` table, and per point if it is a sweep.

    The first column is the mean of `metric` over draws, within `low` and `high` (Student's 95%).
    By default it is the system's objective on feasible draws. `difference` is paired, draw by draw,
    against `baseline`: by default the optimum, or else the first scheme. `share_of_optimum` is the
    ratio of the objective's means, the lower over the higher if it is minimised, to `optimum`: by
    default the entry that is `fim.solve`. Without one, or where it scores 0, the share is NaN.
    """
    if not isinstance(table, xr.Dataset) or not {"scheme", "draw"} <= set(table.dims):
        raise TypeError("summarise takes a table from compare, over 'scheme' and 'draw'")
    names = table["scheme"].values.tolist()
    if optimum is None and "is_optimum" in table:
        optimum = next((name for name in names if table["is_optimum"].sel(scheme=name).all()), None)
    baseline = baseline or optimum or names[0]
    refuse_unknown([baseline, optimum or baseline], names, "scheme")
    objective = _objective(table)
    metric = metric or str(objective.name)
    refuse_unknown([metric], [str(name) for name in table if "draw" in table[name].dims], "metric")

    ran = objective.notnull()
    values = table[metric].where(ran).transpose(..., "scheme", "draw").reset_coords(drop=True)
    own, paired = interval(values), interval(values - values.sel(scheme=baseline, drop=True))
    estimates = {metric: own["mean"], "low": own["low"], "high": own["high"]}
    estimates["difference"] = paired["mean"]
    estimates |= {f"difference_{end}": paired[end] for end in ("low", "high")}
    mean = objective.mean("draw", skipna=False)
    best = mean.sel(scheme=optimum, drop=True) if optimum else xr.DataArray(np.nan)
    share = mean / best.where(best > 0)
    others = {
        "baseline": baseline,
        "share_of_optimum": 1 / share if objective.attrs.get("better") == "lower" else share,
        "feasible_share": table["feasible"].where(ran).mean("draw", skipna=False),
        "seconds_per_draw": table["seconds_per_draw"],
        "error": table["error"],
    }
    columns = xr.Dataset(estimates | others).reset_coords(drop=True)
    summary = columns.to_dataframe(own["mean"].dims)
    units = dict.fromkeys(estimates, table[metric].attrs.get("units", "1"))
    summary.attrs.update(
        metric=metric, label=metric_label(table[metric]), units=units | {"seconds_per_draw": "s"}
    )
    return summary
