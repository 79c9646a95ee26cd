"""A user's code in a Study: never a stale result, and it runs wherever it can."""

import functools
import importlib
import os
import sys
import threading

import numpy as np
import pytest
import torch
import xarray as xr
from profiles import project, study

import fim_lib as fim
from fim_lib.store import scheduling

LINK = dict(
    users_transmit=0, users_reflect=1, subcarriers=1, morphing_range_wavelengths=0, ris="none"
)
MODULE = """
import fim_lib as fim

def method(system, channels):
    allocation = fim.random_surfaces(system, channels)
    return allocation.assign(beam=%s * allocation.beam)

class Cooled(fim.System):
    cooling_w: float = 1.0

    def circuit_power(self, height):
        return super().circuit_power(height) + self.cooling_w
"""


@pytest.fixture
def path(tmp_path):
    return project(tmp_path)


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes the user's file mine.py, and imports it afresh."""

    def write(scale):
        (tmp_path / "mine.py").write_text(MODULE % scale)
        sys.modules.pop("mine", None)
        importlib.invalidate_caches()
        return importlib.import_module("mine")

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield write
    sys.modules.pop("mine", None)


def scaled(scale):
    def method(system, channels):
        allocation = fim.random_surfaces(system, channels)
        return allocation.assign(beam=float(scale()) * allocation.beam)

    return method


def assert_true(one, methods, system=None):
    """A sweep must give what `compare` gives now."""
    system = system or one.system
    swept = one.sweep({"a": system}, methods, draws=12).sel(case="a")
    direct = fim.compare(system, fim.draw_channels(system, 12), methods)
    np.testing.assert_allclose(swept.energy_efficiency, direct.energy_efficiency)


@pytest.mark.parametrize("source", ["file", "environment", "import"])
def test_a_change_that_no_key_can_see_recomputes(path, monkeypatch, module, capsys, source):
    weights = path.with_name("weights.txt")
    method = {
        "file": scaled(lambda: weights.read_text()),
        "environment": scaled(lambda: os.getenv("SCALE")),
        "import": lambda *given: __import__("mine").method(*given),
    }[source]
    for scale, note in [("1", "Computing"), ("1", "Reusing"), ("1.01", "Computing")]:
        weights.write_text(scale)
        monkeypatch.setenv("SCALE", scale)
        module(scale)
        assert_true(study(path), {"mine": method})
        assert capsys.readouterr().err.startswith(note)


def test_a_method_that_never_repeats_is_never_reused(path, capsys):
    method = scaled(lambda: 1 + int.from_bytes(os.urandom(4)) / 2**32)
    for _ in range(2):
        study(path).sweep({"a": fim.System()}, {"mine": method})
    assert "Reusing" not in capsys.readouterr().err


def test_a_function_is_reused_only_while_its_probe_agrees(path, monkeypatch, capsys):
    def ramp(size):
        return xr.Dataset({"x": ("i", float(os.getenv("SCALE")) * np.arange(size))})

    for scale, probe in [(1, {"size": 2}), (1, {"size": 2}), (2, {"size": 2}), (3, None)]:
        monkeypatch.setenv("SCALE", str(scale))
        assert study(path).compute(ramp, probe, size=5).x[-1] == 4 * scale
    assert capsys.readouterr().err.count("Reusing") == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_workers_run_the_code_that_is_loaded_or_leave_it_to_this_process(path, module):
    mine, lock = module(1), threading.Lock()
    path.parents[1].joinpath("mine.py").write_text(MODULE % 0.25)
    halves = torch.nn.PReLU(init=0.5).to(torch.bfloat16).requires_grad_(False)
    traced = torch.jit.trace(torch.nn.Sigmoid(), torch.zeros(1))
    cached = functools.lru_cache(lambda: 0.7)
    methods = {
        "edited since its import": mine.method,
        "lock": scaled(lambda: 0.9 + lock.locked()),
        "bfloat16": scaled(lambda: halves.weight),
        "TorchScript": scaled(lambda: traced(torch.ones(1))),
        "cached": scaled(cached),
    }
    assert_true(study(path, workers=2), methods, mine.Cooled())
    assert_true(study(path), {"after a restart": module(0.25).method}, mine.Cooled())


def test_a_cluster_needs_no_copy_of_the_users_files(path, request):
    distributed = pytest.importorskip("distributed")
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, **options) as cluster:
        mine = request.getfixturevalue("module")(0.5)
        remote, here = study(path, cluster=cluster.scheduler_address), os.getpid()
        assert_true(remote, {"mine": mine.method}, mine.Cooled())
        where = remote.compute(lambda f: xr.Dataset({"pid": os.getpid()}), f=mine.method)
        assert where.pid != here
        run = remote.run(system=mine.Cooled(cooling_w=50, **LINK), seeds=[0])
    assert run.history.total_power.min() > 50 and run.system.cooling_w == 50


class Tariff(fim.System):
    def circuit_power(self, height):
        return super().circuit_power(height) + float(os.getenv("TARIFF"))


def test_a_subclass_has_its_own_committed_results_which_are_sampled_too(path, monkeypatch, capsys):
    def power(**options):
        systems = {"plain": fim.System(), "own": Tariff()}
        one = study(path, **options)
        table = one.sweep(systems, {"random": fim.random_allocation})
        return one, table.total_power.sel(case="own") - table.total_power.sel(case="plain")

    with monkeypatch.context() as patch:
        patch.setenv("TARIFF", "5")
        patch.setenv("FIM_MODE", "reproduce")
        power()[0].store.publish()
    for tariff, note in [(5, "Reusing 2"), (7, "Resuming with 1")]:
        monkeypatch.setenv("TARIFF", str(tariff))
        capsys.readouterr()
        np.testing.assert_allclose(
            power(output=path.parent / "clone")[1], tariff, rtol=1e-6
        )  # 7 digits are kept
        assert capsys.readouterr().err.startswith(note)


def test_runs_and_checkpoints_follow_what_a_users_code_reads(path, monkeypatch, capsys):
    monkeypatch.setattr("fim_lib.learning.runs.solve", fim.random_allocation)  # It is quicker.

    def least_power(tariff, **options):
        monkeypatch.setenv("TARIFF", str(tariff))
        run = study(path, **options).run(system=Tariff(**LINK), seeds=[0])
        assert run.history.optimum_total_power > tariff
        return run.history.total_power.min()

    assert least_power(0) == least_power(0) < 100 < least_power(100)
    assert capsys.readouterr().err.count("Training") == 2
    write = scheduling.write_checkpoint
    for before, after in [(200, 300), (400, 400)]:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(scheduling, "write_checkpoint", lambda *call: [write(*call), 1 / 0])
            least_power(before, checkpoint_seconds=0)
        assert least_power(after) > after
        assert ("Resuming" in capsys.readouterr().err) == (before == after)


def test_a_users_parts_train_on_workers_as_they_do_in_train(path, monkeypatch, capsys):
    def actor(observations, outputs):
        layers = torch.nn.Linear(observations, 5), torch.nn.Tanh(), torch.nn.Linear(5, outputs)
        return torch.nn.Sequential(*layers)

    def actor_loss(*arguments):
        return float(os.getenv("SIGN")) * fim.losses.actor_loss(*arguments)

    channels = fim.draw_channels(fim.System(), 3, seed=7)
    parts = {"actor": actor, "actor_loss": actor_loss, "reward": lambda link: link.sum_rate}
    weights = []
    for sign, workers in [("1", 2), ("1", 1), ("-1", 1)]:
        monkeypatch.setenv("SIGN", sign)
        run = study(path, workers=workers).run(agent="sac", channels=channels, **parts)
        plain = fim.train(run.system, seeds=[0, 1], device="cpu", **dict(run.training))
        xr.testing.assert_allclose(run.dataset, plain.dataset, rtol=1e-4, atol=1e-6)
        weights.append(run.dataset.weights)
    notes = capsys.readouterr().err
    assert notes.count("Training") == 2 and "could not" not in notes
    assert not weights[0].equals(weights[2])
    assert fim.compare(run.system, channels, {"mine": run.policy(1)}).error == ""
