"""The results of one call as one dataset, and each of them back out of it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

ORIGIN = ("commit", "versions", "device", "accepted")  # Each lists all the values that occur.
Labels = dict[str, Any]  # of one result, on each dimension that the call adds


def _axes(labels: Sequence[Labels]) -> dict[str, list[Any]]:
    return {dim: list(dict.fromkeys(x[dim] for x in labels if dim in x)) for dim in labels[0]}


def _grid(results: Sequence[xr.Dataset], labels: Sequence[Labels]) -> xr.Dataset:
    """Each result at its labels, with NaN wherever there is no number."""
    axes = _axes(labels)
    which = xr.DataArray(np.full([*map(len, axes.values())], -1), axes, list(axes))
    for index, one in enumerate(labels):
        which.values[tuple(axes[dim].index(one[dim]) for dim in axes)] = index
    blank = results[0].map(lambda x: x * np.nan if x.dtype.kind == "f" else xr.zeros_like(x))
    each = [*results, blank] if (which < 0).any() else results
    rules: dict[str, Any] = {"join": "outer", "combine_attrs": "drop_conflicts"}
    coords = list({name for one in results for name in one.coords if name not in one.indexes})
    return xr.concat(each, "_result", "all", coords, "equals", **rules).isel(_result=which)


def joined(results: Sequence[xr.Dataset], labels: Sequence[Labels]) -> xr.Dataset:
    """One dataset. Results with fewer labels, as each curve's optimum has, come last."""
    count = sum(len(one) == len(labels[0]) for one in labels)
    dataset = _grid(results[:count], labels[:count])
    if results[count:]:
        dataset = dataset.assign(_grid(results[count:], labels[count:]))
    everywhere = set.intersection(*(set(result.attrs) for result in results[:count]))
    dataset.attrs = {name: value for name, value in dataset.attrs.items() if name in everywhere}
    for name in ORIGIN:
        if values := {x for r in results if name in r.attrs for x in r.attrs[name].split("; ")}:
            dataset.attrs[name] = "; ".join(sorted(values))
    return dataset.assign_attrs(seconds=sum(result.attrs["seconds"] for result in results))


def places(dataset: xr.Dataset, results: Sequence[xr.Dataset], labels: Sequence[Labels]) -> list:
    """Where each result lies in the dataset that `joined` made, as positions for `part`."""
    axes, found = _axes(labels), []
    for result, one in zip(results, labels, strict=True):
        found.append({dim: axes[dim].index(label) for dim, label in one.items()})
        for dim, index in dataset.indexes.items():
            if dim not in one and not index.equals(own := result.indexes.get(dim, [])):
                found[-1][dim] = index.get_indexer(own).tolist()
    return found


def part(dataset: xr.Dataset, place: dict[str, Any]) -> xr.Dataset:
    """The result at one of `places`."""
    absent = [dim for dim, positions in place.items() if positions == []]
    labelled = [dim for dim, positions in place.items() if isinstance(positions, int)]
    return dataset.drop_dims(absent).isel(place, missing_dims="ignore").drop_vars(labelled)
