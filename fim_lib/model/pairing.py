"""Whether a system, its channels and an allocation belong together, and in which order."""

import json
from functools import lru_cache
from typing import Any

import numpy as np
import xarray as xr

from fim_lib.model.fading import Arrays, draw_arrays
from fim_lib.model.parameters import Parameters

SECTORS = ["transmit", "reflect"]
ORIGIN = ("seed", "correlation")  # The attributes that say which draws a dataset is of.


def aligned(dataset: Any, like: xr.Dataset | None = None, what: str = "channels") -> xr.Dataset:
    """`dataset` with `draw`, and each labelled axis in the order of `like`'s or else the system's.

    Labels that count from 0 or 1 are the system's own numbers. Other labels are only names, so
    they keep their order, and an axis without labels is taken to be in the system's order.
    """
    if not isinstance(dataset, xr.Dataset):
        raise TypeError(f"{what} must be an xarray.Dataset, not {type(dataset).__name__}")
    if "draw" not in dataset.dims:  # The selection of a single draw drops it.
        dataset = dataset.expand_dims("draw")
    for dim, index in dataset.indexes.items():
        labels = index.tolist()
        if like is not None and dim in like.indexes:
            wanted = like.indexes[dim].tolist()
            if len(labels) == len(wanted) and set(labels) != set(wanted):
                raise ValueError(f"allocation: its {dim!r} labels are not those of the channels")
        elif dim == "draw":
            continue
        else:
            wanted = SECTORS if dim == "sector" else np.arange(len(labels)) + (0 not in labels)
        if labels != list(wanted) and set(labels) == set(wanted):
            dataset = dataset.sel({dim: wanted})
    return dataset


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.allclose(first, second, rtol=1e-6, atol=0)


@lru_cache(maxsize=32)
def _redrawn(settings: str, seed: int, draw: int, correlation: float | None) -> Arrays:
    system = Parameters.model_construct(**json.loads(settings))
    return draw_arrays(system, seed, slice(draw, draw + 1), correlation=correlation)


def require_drawn_for(system: Parameters, channels: xr.Dataset, arrays: Arrays) -> None:
    """Refuse channels that `draw_channels` made under settings that give other values.

    The first draw is made again under both settings. A variable that no longer holds what was
    drawn has been edited, and is the user's own.
    """
    recorded, asked = channels.attrs.get("system"), system.model_dump_json()
    if recorded in (None, asked) or "seed" not in channels.attrs or "draw" not in channels.coords:
        return
    first = channels.variables["draw"].values.flat[0]
    if not isinstance(first, np.integer) or first < 0:
        return
    where = int(channels.attrs["seed"]), int(first), channels.attrs.get("correlation")
    drawn = _redrawn(recorded, *where)
    unedited = [name for name in arrays.keys() & drawn if _same(arrays[name][:1], drawn[name])]

    def differs(settings: str) -> bool:
        other = _redrawn(settings, *where)
        return not all(_same(drawn[name], other[name]) for name in unedited)

    if differs(asked):
        then: dict[str, Any] = json.loads(Parameters().model_dump_json()) | json.loads(recorded)
        causes = [
            f"{name}={then[name]}, not {value}"
            for name, value in json.loads(asked).items()
            if then.get(name, value) != value and differs(json.dumps(then | {name: value}))
        ]
        raise ValueError(
            f"channels: they were drawn with {'; '.join(causes)}. Call draw_channels with this "
            "system, or pass channels.drop_attrs() to use them as they are"
        )


def require_same_seed(allocation: xr.Dataset, channels: xr.Dataset) -> None:
    """Refuse an allocation that was made for the draws of another seed."""
    made, given = (
        " and ".join(f"{name} {one.attrs[name]}" for name in ORIGIN if name in one.attrs)
        for one in (allocation, channels)
    )
    if "seed" in allocation.attrs and "seed" in channels.attrs and made != given:
        raise ValueError(
            f"allocation: it was made for the channels of {made}, but these have {given}. "
            "To score it on them all the same, pass allocation.drop_attrs()"
        )


def require_truth(channels: xr.Dataset) -> None:
    """Refuse an estimate where scores are taken."""
    if channels.attrs.get("estimated"):
        raise ValueError(
            "channels: they are an estimate from estimate_channels, and scores are taken on the "
            "true channels. To score on the estimate all the same, pass channels.drop_attrs()"
        )
