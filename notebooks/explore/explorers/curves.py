"""The training curves of each figure, and of a user's files, read without computing anything."""

import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any

import xarray as xr

import fim_lib as fim
from fim_lib.store import jobs

sys.path.append(str(Path(__file__).parents[2] / "ablations"))
import adaptation
import controls
import weighting

Changes = Mapping[str, Mapping[str, Any]]  # each curve's name and settings, as for `Study.train`
Curves = dict[str, xr.Dataset]  # each curve's name and its history over seeds


class NotStoredError(LookupError):
    """A result would have to be computed."""


class StoredStudy(fim.Study):
    """A `Study` that only reads, and reads what several figures share only once."""

    def __init__(self, profile: str, ablation: bool = False) -> None:
        super().__init__(profile, ablation=ablation)
        self.read: dict[Path, xr.Dataset] = {}

    def _results(self, wanted: list[jobs.Job]) -> list[xr.Dataset]:
        for job in wanted:
            if self.store.path(job) not in self.read:
                if (result := self.store.find(job)) is None:
                    raise NotStoredError(job.name)
                self.read[self.store.path(job)] = result.drop_vars("weights", errors="ignore")
        return [self.read[self.store.path(job)] for job in wanted]

    def _enter(self, rows: list) -> None:
        """What it reads belongs to other notebooks' figures, and makes no dataset of its own."""

    def curves(self, changes: Changes) -> Curves:
        """Those curves whose seeds are all stored."""
        found = {}
        for name, settings in changes.items():
            with suppress(NotStoredError):
                found[name] = self.train({name: settings}).isel(curve=0, drop=True)
        return found


def paper_figures(study: fim.Study) -> dict[str, Changes]:
    """The curves that have all of the profile's seeds, but for the adaptive weights."""
    system, given = study.system, study.profile.notebooks

    def rates(notebook: str) -> Changes:
        each = given.get(notebook, {}).get("learning_rates", [0.99, 0.1, 1e-3, 1e-4])
        return {f"rate {rate:g}": {"actor_learning_rate": rate} for rate in each}

    users = {
        f"{n} users": {"system": system.replace(users_transmit=n // 2, users_reflect=n - n // 2)}
        for n in given.get("figure_4_users", {}).get("user_counts", [2, 4])
    }
    return {
        "Figure 3: learning rate": rates("figure_3_learning_rate"),
        "Figure 4: users": users,
        "Figure 5: comparison": {
            "AIW-Meta-SAC": {"system": system.replace(ris="star")},
            "D-RIS": {"system": system.replace(ris="reflect")},
            "no RIS": {"system": system.replace(ris="none")},
            "Meta-DDPG": {"system": system.replace(ris="star"), "agent": "meta_ddpg"},
        },
        "Figure 6: power": rates("figure_6_power"),
        "Meta-critic": {"AIW-Meta-SAC": {}, "SAC": {"agent": "sac"}},
    }


def ablation_figures(study: fim.Study) -> dict[str, Changes]:
    """The curves that have the ablations' seeds."""
    budget: dict[str, Any] = {"episodes": study.profile.ablation_episodes}
    stages: Changes = {
        "default": {},
        "printed reward": {"reward": "as_printed"},
        "plain TD target": {"centring": False},
        "no saturation penalty": {"saturation_penalty": 0},
        "even replay": {"recency": 1},
    }
    control = {"change": "geometry", "critic_loss": adaptation.centred_on_the_batch}
    return {
        "Repairs": {name: {**budget, **changes} for name, changes in stages.items()},
        "A change": {
            "new channel": {"change": "channel"},
            "new geometry": {"change": "geometry"},
            "new geometry, batch mean": control,
        },
        "Unseen channels": controls.learners(study),
    }


def stored_figures(profile: str, own: Changes) -> tuple[dict[str, Curves], Curves]:
    """The stored curves of each figure that has any, and those of `own`."""
    study, ablation = StoredStudy(profile), StoredStudy(profile, ablation=True)
    ablation.read = study.read
    figures = {name: study.curves(each) for name, each in paper_figures(study).items()}
    figures |= {name: ablation.curves(each) for name, each in ablation_figures(ablation).items()}
    with suppress(NotStoredError):
        history = weighting.at_home(study)
        figures["Adaptive weights"] = {
            str(name): history.sel(weights=name, drop=True) for name in history.weights.values
        }
    return {name: curves for name, curves in figures.items() if curves}, study.curves(own)


def file_curves(path: Path, name: str) -> Curves:
    """The curves that a file holds now: one, or one for each of its learning rates."""
    state = path.stat()
    return _file_curves(path, name, (state.st_ino, state.st_size, state.st_mtime_ns))


@lru_cache(maxsize=64)
def _file_curves(path: Path, name: str, _version: tuple[int, ...]) -> Curves:
    history = fim.load(path)
    if "diverged" not in history or not {"seed", "episode"} <= history.sizes.keys():
        raise ValueError(f"{path} holds no training run")
    others = [dim for dim in history.diverged.dims if dim != "seed"]
    curves = {}
    for point in product(*(history[dim].values.tolist() for dim in others)):
        where = dict(zip(others, point, strict=True))
        words = [f"{str(dim).replace('_', ' ')} {value}" for dim, value in where.items()]
        run = history.sel(where, drop=True).drop_vars("weights", errors="ignore")
        curves[", ".join([name, *words])] = jobs.thinned(run.transpose("episode", ...))
    return curves
