"""A user's code in a Study: computed each time, unless they vouch for it, and on any worker."""

import functools
import importlib
import os
import sys
import threading

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from profiles import project, study

import fim_lib as fim
from fim_lib.learning import losses
from fim_lib.model import metrics
from fim_lib.store.keys import all_ours, described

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


def assert_true(one, methods, system=None, **options):
    """A sweep must give what `compare` gives now."""
    system = system or one.system
    swept = one.sweep({"a": system}, methods, draws=12, **options).sel(case="a")
    direct = fim.compare(system, fim.draw_channels(system, 12), methods)
    np.testing.assert_allclose(swept.energy_efficiency, direct.energy_efficiency, rtol=1e-6)


class Tariff(fim.System):
    prices: list[float] = [1.0]

    def circuit_power(self, height):
        return super().circuit_power(height) + sum(self.prices) * float(os.getenv("TARIFF", "1"))


@pytest.mark.parametrize(
    ("value", "ours"),
    [
        ([fim.System(), fim.Training(), functools.partial(fim.solve, effort=0.2)], True),
        (Tariff(), False),
        (functools.wraps(fim.solve)(lambda *given: None), False),
        (functools.partial(fim.solve, start=xr.Dataset()), False),
        (fim.Training(channels=fim.draw_channels(fim.System())), False),
        (fim.Training(actor=torch.nn.Linear), False),
        (fim.load, False),
    ],
)
def test_only_settings_and_the_librarys_code_are_the_librarys_work(value, ours):
    assert all_ours(value) == ours


@pytest.mark.parametrize("name", [None, "mine"])
def test_without_reuse_a_method_is_computed_each_time(path, capsys, name):
    weights = path.with_name("weights.txt")
    method = scaled(lambda: weights.read_text())
    for scale in ("1", "1", "1.01"):
        weights.write_text(scale)
        assert_true(study(path), {"mine": method}, name=name)
        assert 'To keep it, pass reuse="v1".\nComputing 1' in capsys.readouterr().err
    assert not list(path.parents[1].glob("results/local/*.nc"))


def test_with_reuse_the_text_the_settings_and_the_syntax_decide(path, module, capsys):
    steps = [("1", "v1", 1), ("(1)", "v1", 0), ("1", "v2", 1), ("0.5", "v1", 1), ("1", "v1", 0)]
    for scale, reuse, computed in steps:
        mine = module(scale)
        assert_true(study(path), {"mine": mine.method}, mine.Cooled(), reuse=reuse)
        assert capsys.readouterr().err.count("Computing") == computed
    assert_true(study(path), {"mine": mine.method}, mine.Cooled(cooling_w=2), reuse="v1")
    with pytest.raises(TypeError, match="reuse must be text"):
        assert_true(study(path), {"mine": mine.method}, reuse=False)


def test_code_that_was_edited_after_its_import_is_not_stored_as_the_new_code(path, module):
    old = module(0.125)
    path.parents[1].joinpath("mine.py").write_text(MODULE % 0.75)
    assert_true(study(path), {"mine": old.method}, reuse="v1")
    assert_true(study(path), {"mine": module(0.75).method}, reuse="v1")


def test_the_functions_of_one_factory_are_kept_apart(path):
    methods = {"half": scaled(lambda: 0.5), "whole": scaled(lambda: 1)}
    assert_true(study(path), methods, reuse="v1")
    assert_true(study(path), {"whole": methods["whole"]}, reuse="v1")


@pytest.mark.parametrize(
    "source",
    [
        "def f(): return {}",
        "def f(k={}): return k",
        "def f(*, k={}): return k",
        "class C:\n def __call__(self): return {}\nf = C()",
        "class C:\n def g(self): ...\nf = C().g; f.__self__.k = {}",
        "class C:\n @property\n def g(self): return {}\nf = C()",
        "class C:\n @staticmethod\n def g(): return {}\nf = C()",
        "f = functools.partial(print, {})",
        "f = torch.nn.Linear(1, 1, False); f.weight.data[:] = {}",
        "f = np.zeros(9999); f[5000] = {}",
        "f = pd.DataFrame([{}, 7], index=[0, 0])",
        "f = xr.Dataset(dict(x=('i', [0, {}])))",
        "@functools.cache\ndef f(): return {}",
        "@torch.no_grad()\ndef f(): return {}",
        "f = torch.tensor({}, dtype=torch.bfloat16)",
        "class C(fim.System):\n own: list = [{}]\nf = C()",
        "class C(fim.System):\n paths: int = {}\nf = C()",
        "class B(fim.System):\n def power(self, link): return {}\nclass C(B): ...\nf = C()",
    ],
)
def test_a_key_holds_the_functions_and_the_data_that_a_call_is_given(source):
    def key(number):
        names = {"__name__": "__main__", "np": np, "pd": pd, "xr": xr, "torch": torch}
        exec(source.format(number), names := names | {"fim": fim, "functools": functools})
        return described(names["f"])

    assert key(1) == key(1) != key(2)


@pytest.mark.parametrize(
    "patch",
    [
        (fim.System, "power", lambda system, link: link.transmit_power + 7),
        (fim.System, "static_power_w", property(lambda system: 7.0)),
        (metrics, "TOLERANCE", -1.0),
    ],
)
@pytest.mark.parametrize("reuse", [None, "v1"])
def test_work_on_a_patched_library_is_true_and_never_serves_the_plain_one(
    path, monkeypatch, patch, reuse
):
    def swept(**options):
        systems = {db: fim.System(blockage_db=db) for db in (30, 40)}
        table = study(path, **options).sweep(systems, methods, reuse=reuse, name="figure")
        direct = fim.compare(systems[30], fim.draw_channels(systems[30], 3), methods)
        values = table.feasible_energy_efficiency.sel(case=30)
        np.testing.assert_allclose(values, direct.feasible_energy_efficiency, rtol=1e-6)
        return values

    methods = {"random": fim.random_allocation}
    plain = swept()
    with monkeypatch.context() as patching:
        patching.setattr(*patch, raising=False)
        assert (swept(workers=2) != plain).all()
    xr.testing.assert_equal(swept(), plain)


def test_a_patched_loss_trains_and_is_not_kept(path, monkeypatch):
    plain = study(path).run(seeds=[0]).dataset
    with monkeypatch.context() as patch:
        patch.setattr(losses, "td_target", lambda agent, batch, value: batch.reward + 0.5)
        assert not study(path).run(seeds=[0]).dataset.weights.equals(plain.weights)
    xr.testing.assert_equal(study(path).run(seeds=[0]).dataset, plain)


def test_workers_run_the_code_that_is_loaded_or_leave_it_to_this_process(path, module):
    mine, lock = module(1), threading.Lock()
    path.parents[1].joinpath("mine.py").write_text(MODULE % 0.25)
    halves = torch.nn.PReLU(init=0.5).to(torch.bfloat16).requires_grad_(False)
    cached = functools.lru_cache(lambda: 0.7)
    methods = {
        "edited since its import": mine.method,
        "lock": scaled(lambda: 0.9 + lock.locked()),
        "bfloat16": scaled(lambda: halves.weight),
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


def test_a_subclass_with_a_list_is_trained_each_time_or_kept_on_request(path, monkeypatch, capsys):
    def least_power(tariff, **options):
        monkeypatch.setenv("TARIFF", str(tariff))
        run = study(path).run(system=Tariff(**LINK, prices=[0.5, 0.5]), seeds=[0], **options)
        return run.history.total_power.min()

    assert least_power(0) < 100 < least_power(100) == least_power(100, reuse="v1")
    assert least_power(100, reuse="v1") < 200 < least_power(200, reuse="v2")
    assert capsys.readouterr().err.count("Training") == 4


def test_a_users_parts_train_on_workers_as_they_do_in_train(path, capsys):
    def actor(observations, outputs):
        layers = torch.nn.Linear(observations, 5), torch.nn.Tanh(), torch.nn.Linear(5, outputs)
        return torch.nn.Sequential(*layers)

    def actor_loss(*arguments):
        return -fim.losses.actor_loss(*arguments)

    channels = fim.draw_channels(fim.System(), 3, seed=7)
    parts = {"actor": actor, "actor_loss": actor_loss, "reward": lambda link: link.sum_rate}
    for workers in (2, 1):
        run = study(path, workers=workers).run(agent="sac", channels=channels, reuse="v1", **parts)
        plain = fim.train(run.system, seeds=[0, 1], device="cpu", **dict(run.training))
        xr.testing.assert_allclose(run.dataset, plain.dataset, rtol=1e-4, atol=1e-6)
    notes = capsys.readouterr().err
    assert notes.count("Training") == 1 and "could not" not in notes
    assert fim.compare(run.system, channels, {"mine": run.policy(1)}).error == ""
