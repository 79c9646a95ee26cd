"""The training curves of each named dataset, and of a user's files. Nothing is computed."""

from functools import lru_cache
from itertools import product
from pathlib import Path

import xarray as xr

import fim_lib as fim
from fim_lib.learning.history import thinned
from fim_lib.store.store import StaleResultError, key_of

Curves = dict[str, xr.Dataset]  # each curve's name and its history over seeds


def _split(history: xr.Dataset) -> list[tuple[dict, xr.Dataset]]:
    """Each curve's labels and its history, without the gaps that longer curves leave in it."""
    dims, curves = [dim for dim in history.diverged.dims if dim != "seed"], []
    for point in product(*(history[dim].values.tolist() for dim in dims)):
        labels = dict(zip(dims, point, strict=True))
        curve = history.sel(labels, drop=True).drop_vars("weights", errors="ignore")
        curve = curve.dropna("episode", how="all").dropna("scored_episode", how="all")
        if curve.sizes["episode"]:
            absent = [name for name in curve if curve[name].isnull().all()]
            curves.append((labels, thinned(curve.drop_vars(absent))))
    return curves


def named_curves(profile: str) -> tuple[dict[str, Curves], list[str]]:
    """The curves of each dataset that holds runs, the paper's figures first, and any problems."""
    study, datasets, problems = fim.Study(profile), {}, []
    files = [file for folder in study.folders for file in folder.glob("[!.]*.nc")]
    names = {f.stem for f in files if any("training_run" in x for x in key_of(f)["results"])}
    for name in sorted(names, key=lambda name: (not name.startswith("figure"), name)):
        try:
            curves = _split(study.open(name))
            datasets[name] = {", ".join(map(str, k.values())) or name: x for k, x in curves}
        except (StaleResultError, ValueError) as error:
            problems.append(str(error))
    return datasets, problems


def file_curves(path: Path, name: str) -> Curves:
    """The curves that a file holds now: one, or one for each of its learning rates."""
    state = path.stat()
    return _file_curves(path, name, (state.st_ino, state.st_size, state.st_mtime_ns))


@lru_cache(maxsize=64)
def _file_curves(path: Path, name: str, _version: tuple[int, ...]) -> Curves:
    history = fim.load(path)
    if "diverged" not in history or not {"seed", "episode"} <= history.sizes.keys():
        raise ValueError(f"{path} holds no training run")
    curves = {}
    for labels, curve in _split(history):
        words = [f"{str(dim).replace('_', ' ')} {value}" for dim, value in labels.items()]
        curves[", ".join([name, *words])] = curve
    return curves
