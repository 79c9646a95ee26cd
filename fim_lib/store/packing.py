"""Many results as one labelled dataset that needs only xarray, and each of them back, exactly.

Runs lie over `curve` and `seed`, the points of sweeps over `case` and `scheme`, and the results of
any other function over `call`. Their own dimensions are joined, with NaN where one has no value.
The variable `record` holds each result's place and attributes.
"""

import json
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, count
from typing import Any, NamedTuple, TypedDict

import numpy as np
import pandas as pd
import xarray as xr

FIRST = {"run": 0, "sweep": 1}  # The first group's variables have no prefix.


class Row(TypedDict):
    """One curve, case or call."""

    group: str  # "run", "sweep", "policy" or a function's name
    dim: str
    label: str
    levels: dict[str, Any]  # the label's parts, under the names that `over` gave them
    cells: dict[str, list[dict[str, Any]]]  # each result's name, and its places within the row


class Cell(NamedTuple):
    """A result at its place, which is a label on each of one or two dimensions."""

    row: Row
    name: str
    place: dict[str, Any]


def _cells(rows: Iterable[Row]) -> Iterator[Cell]:
    """A row whose place is taken gets a number after its label."""
    taken: set[str] = set()
    for row in sorted(rows, key=lambda row: FIRST.get(row["group"], len(FIRST))):
        for label in chain([row["label"]], (f"{row['label']} ({n})" for n in count(2))):
            cells = [
                Cell(row, name, {row["dim"]: label} | place)
                for name, places in row["cells"].items()
                for place in places
            ]
            if taken.isdisjoint(places := {f"{row['group']}{cell.place}" for cell in cells}):
                break
        taken |= places
        yield from cells


def _filled(shape: Sequence[int], parts: Sequence[tuple[Any, np.ndarray]]) -> np.ndarray:
    """Each part at its index. Numbers have NaN in the gaps."""
    values = np.zeros(shape, np.result_type(*{part.dtype for _, part in parts}))
    gaps = np.ones(shape, bool)
    for index, part in parts:
        values[index], gaps[index] = part.reshape(gaps[index].shape), False
    if values.dtype.kind in "biufc" and gaps.any():
        values = values.astype(np.result_type(values, np.float32))
        values[gaps] = np.nan
    return values


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        inner = isinstance(value, dict)
        yield from _flat(value, f"{prefix}{name}.") if inner else [(prefix + name, value)]


def _attributes(cells: Sequence[Cell], results: Mapping[str, xr.Dataset]) -> dict[str, Any]:
    """The settings that each group shares and those that tell its labels apart, and the origin."""
    groups: dict[str, dict[str, dict[str, Any]]] = {}
    seeds = set()
    for row, name, place in cells:
        label = " / ".join(value for dim, value in place.items() if dim != "seed")
        one = dict(_flat(json.loads(results[name].attrs["settings"])))
        groups.setdefault(row["group"], {}).setdefault(label, one)
        seeds.add(seed if isinstance(seed := place.get("seed", one.get("seed")), int) else None)
    settings = {}
    for group, each in groups.items():
        first, *others = each.values()
        shared = {k: v for k, v in first.items() if all(k in o and o[k] == v for o in others)}
        own = {at: {k: v for k, v in one.items() if k not in shared} for at, one in each.items()}
        settings[group] = {"shared": shared, "by_label": own}
    about = [results[name].attrs for name in dict.fromkeys(cell.name for cell in cells)]
    return {
        "settings": json.dumps(settings),
        "seeds": json.dumps(sorted(seed for seed in seeds if seed is not None)),
        "versions": f"[{', '.join(sorted({one['versions'] for one in about}))}]",
        "commit": ", ".join(sorted({one["commit"] for one in about})),
        "processor_seconds": float(sum(one["seconds"] for one in about)),
    }


def pack(rows: Iterable[Row], results: Mapping[str, xr.Dataset]) -> xr.Dataset:
    """The rows' results in one dataset. Variables that differ in units or dimensions stay apart."""
    cells = list(_cells(rows))
    names: dict[tuple, str] = {("result",): "result", ("record",): "record"}

    def named(key: tuple, *wishes: str) -> str:
        choices = chain(wishes, (f"{wishes[-1]}_{n}" for n in count(2)))
        return names.get(key) or names.setdefault(
            key, next(name for name in choices if name not in names.values())
        )

    # Each cell's labels on each dimension. One that cannot be joined by label is counted instead.
    spans: list[dict[str, tuple[str, xr.Variable]]] = []
    for row, name, place in cells:
        result, group = results[name], row["group"]
        along = {dim: xr.Variable(dim, [label]) for dim, label in place.items()}
        for dim, size in result.sizes.items():
            labelled = dim in result.indexes and result.indexes[dim].is_unique
            along[str(dim)] = result.variables[dim] if labelled else xr.Variable(dim, range(size))
        keys = {dim: (group, dim, x.dtype.kind, str(x.attrs)) for dim, x in along.items()}
        spans.append({d: (named(keys[d], d, f"{group}_{d}"), x) for d, x in along.items()})
    axes, coords = {}, {}
    for axis in dict.fromkeys(axis for span in spans for axis, _ in span.values()):
        each = [x for span in spans for one, x in span.values() if one == axis]
        labels, first = np.unique(np.concatenate([x.values for x in each]), return_index=True)
        labels = labels[np.argsort(first)] if labels.dtype.kind in "UO" else labels
        axes[axis], coords[axis] = pd.Index(labels), xr.Variable(axis, labels, each[0].attrs)

    parts: dict[str, list[tuple[Any, np.ndarray]]] = {}
    layout, records, levels = {}, {}, set()
    for (row, name, place), span in zip(cells, spans, strict=True):
        result, group = results[name], row["group"]
        where = {axis: axes[axis].get_indexer(x.values).tolist() for axis, x in span.values()}
        variables: dict[Hashable, tuple[str, str]] = {}
        for own, variable in result.variables.items():
            if own in span and np.array_equal(variable.values.ravel(), span[str(own)][1]):
                variables[own] = span[str(own)][0], variable.dtype.str
                continue
            dims = tuple(span[str(dim)][0] for dim in (*place, *variable.dims))
            wish = str(own) if group == cells[0].row["group"] else f"{group}_{own}"
            stored = named((own, dims, variable.dtype.kind, str(variable.attrs)), wish)
            layout[stored], variables[own] = (dims, variable.attrs), (stored, variable.dtype.str)
            index = np.ix_(*(where[dim] for dim in dims))
            parts.setdefault(stored, []).append((index, variable.values))
        axis = span[row["dim"]][0]
        for level, value in row["levels"].items():
            stored = named((axis, level, isinstance(value, str)), f"{axis}_{level}")
            layout[stored] = (axis,), {}
            levels.add(stored)
            parts.setdefault(stored, []).append((where[axis], np.array(value)))
        record = {
            "at": {axis: len(at) if at == [*range(len(at))] else at for axis, at in where.items()},
            "dims": {span[str(dim)][0]: dim for dim in result.dims},
            "variables": variables,
            "coords": list(result.coords),
            "attrs": result.attrs,
        }
        records[name] = json.dumps(record)
    data = {
        stored: (dims, _filled([len(axes[dim]) for dim in dims], parts[stored]), attrs)
        for stored, (dims, attrs) in layout.items()
    }
    about = {"long_name": "each result's place, settings, commit, seconds and probe, as JSON"}
    data["record"] = ("result",), np.array(list(records.values())), about
    coords["result"] = xr.Variable("result", list(records))
    return xr.Dataset(data, coords, _attributes(cells, results)).set_coords(levels)


def unpack(packed: xr.Dataset, name: str) -> xr.Dataset | None:
    """The result of this name as `pack` was given it, if it is there."""
    if name not in (names := packed.indexes["result"]):
        return None
    record = json.loads(packed.variables["record"].values[names.get_loc(name)])
    where = {
        axis: np.arange(at) if isinstance(at, int) else np.array(at)
        for axis, at in record["at"].items()
    }
    variables = {}
    for own, (stored, dtype) in record["variables"].items():
        variable = packed.variables[stored]
        axes = [axis for axis in variable.dims if axis in record["dims"]]
        values = variable.values[np.ix_(*(where[axis] for axis in variable.dims))]
        values = values.reshape([len(where[axis]) for axis in axes]).astype(dtype)
        variables[own] = [record["dims"][axis] for axis in axes], values, variable.attrs
    return xr.Dataset(variables, attrs=record["attrs"]).set_coords(record["coords"])
