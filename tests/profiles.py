"""A tiny profile in a scratch folder, and ways to use it."""

import xarray as xr

import fim_lib as fim
from fim_lib.store import code

TINY = """
seeds: [0, 1]
draws: 3
training: {episodes: %d, steps_per_episode: 2, updates_per_episode: 2, hidden: 8, scores: 2}
"""


def project(folder, episodes=4):
    (folder / "params").mkdir(parents=True)
    path = folder / "params" / "tiny.yaml"
    path.write_text(TINY % episodes)
    return path


def study(path, **options):
    return fim.Study(path, **{"output": path.parents[1], "workers": 1, "device": "cpu"} | options)


def edit_library(monkeypatch, module="model.system"):
    """As if the module had been edited before Python started."""
    edited = code.library() | {f"fim_lib.{module}": "edited"}
    monkeypatch.setattr(code, "library", lambda: edited)


def assert_unbroken(run):
    """A stored run must hold exactly the numbers of one plain call to `train`."""
    settings = dict(run.training)
    plain = fim.train(run.system, seeds=run.dataset.seed.values, device="cpu", **settings)
    xr.testing.assert_equal(run.dataset, plain.dataset)
