"""Random channels (Section II), and a base station's noisy estimate of any channels."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import xarray as xr

from fim_lib.model import datasets, pairing
from fim_lib.model.fading import draw_arrays, gaussian
from fim_lib.model.memory import chunks, require_memory
from fim_lib.model.system import System


def whole_number(name: str, value: object, least: int) -> int:
    """`value` as an int, or a ValueError that names it."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def draw_channels(
    system: System, draws: int = 1, seed: int = 0, correlation: float | None = None
) -> xr.Dataset:
    """Draw channels with `system.draw`. Unless that is yours, draw i depends only on `seed` and i.

    Systems that differ only in RIS type, array, power, access or impairments get the same
    channels, so comparisons are paired. `user_x` and `user_y` are the users' positions.

    With a `correlation` from 0 to 1, draw i + 1 follows draw i: users and angles stay as in draw 0,
    and each fading gain is a Gauss–Markov process with that correlation from one draw to the next.
    """
    if correlation is not None and not 0 <= correlation <= 1:
        raise ValueError(f"correlation must lie between 0 and 1, not {correlation!r}")
    draws, seed = whole_number("draws", draws, 1), whole_number("seed", seed, 0)
    drift = {} if correlation is None else {"correlation": float(correlation)}
    channels = system.draw(draws, seed, **drift)
    if not isinstance(channels, xr.Dataset) or channels.sizes.get("draw") != draws:
        raise ValueError(f"{type(system).__name__}.draw must return a Dataset of {draws} draws")
    return channels.assign_attrs(seed=seed, **drift)


def random_channels(system: System, draws: int, seed: int, correlation: float | None) -> xr.Dataset:
    """The channels of Section II, which are `System.draw`'s."""
    paths = system.users * system.paths + system.ris_elements * (system.ris_paths + 1)
    gains = system.subcarriers * (paths + system.users * system.ris_elements)
    size = 16 * (gains + paths + system.users)
    require_memory(draws * size * (2 if correlation is None else 4), f"{draws:,} channel draws")
    parts = chunks(draws, 4 * size) if correlation is None else [slice(0, draws)]
    arrays = datasets.concatenated(draw_arrays(system, seed, x, False, correlation) for x in parts)
    positions = {
        name: (("draw", "user"), arrays.pop(name), {"units": "m"}) for name in ("user_x", "user_y")
    }
    return datasets.make_dataset(system, arrays, draw=np.arange(draws), **positions)


def keys_of(channels: xr.Dataset) -> Iterator[str]:
    """What tells each draw from all others: the seed, its label, and how often that has occurred."""
    occurred: Counter[str] = Counter()
    for label in datasets.draw_labels(channels).tolist():
        text = f"{label:.10g}" if isinstance(label, float) else str(label)
        occurred[text] += 1
        yield f"{channels.attrs.get('seed')} {text} {occurred[text]}"


def keyed_uniform(keys: Iterable[str], purpose: str, *shape: int) -> np.ndarray:
    """Numbers in [0, 1), (key, *shape), from a stream of its own for each key and purpose.

    No stream is seeded by a channel's values, whose last bits differ between processors.
    """
    seeds = (int.from_bytes(f"{purpose} {key}".encode()) for key in keys)
    return np.stack([np.random.default_rng(seed).random(shape) for seed in seeds])


def estimate_arrays(system: System, arrays: datasets.Arrays) -> datasets.Arrays:
    """Each gain γ as √(1−ε)·γ + √ε·e, where e is CN(0, γ's mean power over the subcarriers).

    The noise is seeded by each draw's `key`, so a draw has the same estimate for every method
    and in every selection of draws. Angles are known exactly.
    """
    error = system.estimation_error
    estimate = dict(arrays)
    for name, values in arrays.items():
        if error and name in datasets.LINKS and np.iscomplexobj(values):
            axis = 1 + datasets.SCHEMA[name][0].index("subcarrier")
            power = np.mean(np.abs(values) ** 2, axis=axis, keepdims=True)
            uniform = keyed_uniform(arrays["key"], f"error of {name}", *values.shape[1:], 2)
            noise = np.sqrt(error * power) * gaussian(uniform)
            estimate[name] = math.sqrt(1 - error) * values + noise
    return estimate


def estimate_channels(system: System, channels: xr.Dataset) -> xr.Dataset:
    """The channels as a method sees them under `estimation_error`.

    The result carries the attribute `estimated`, and estimating it again changes nothing. So a
    method may call this first whether it is given the truth or, by `compare`, the estimate.
    Variables of your own pass through as they are.
    """
    error = system.estimation_error
    if error and channels.attrs.get("estimation_error", error) != error:
        raise ValueError(
            f"channels: they are an estimate at estimation_error={channels.estimation_error}, "
            f"but the system has {error}; pass the true channels"
        )
    if not error or channels.attrs.get("estimated"):
        return channels
    truth = datasets.channel_arrays(system, channels) | {"key": np.array([*keys_of(channels)])}
    arrays = {k: v for k, v in estimate_arrays(system, truth).items() if k in datasets.LINKS}
    others = pairing.aligned(channels).drop_vars(datasets.LINKS, errors="ignore")
    estimate = others.assign(datasets.make_dataset(system, arrays).data_vars)
    return estimate.assign_attrs(estimated=1, estimation_error=error)
