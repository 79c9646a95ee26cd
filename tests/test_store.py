"""Nothing is computed twice, and nothing stale comes back."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import xarray as xr
from profiles import assert_unbroken, project, study

import fim_lib as fim
from fim_lib.learning import losses
from fim_lib.store import fingerprint as fingerprints
from fim_lib.store import jobs
from fim_lib.store.fingerprint import fingerprint
from fim_lib.store.store import StaleResultError


@pytest.fixture
def path(tmp_path):
    return project(tmp_path)


def edit_library(monkeypatch, digest):
    monkeypatch.setattr("fim_lib.store.study.library_on_disk", lambda: digest)


def test_a_run_that_two_callers_need_is_computed_once_and_new_seeds_alone_are_added(path, capsys):
    study(path).train({"a": {}, "same": {"agent": "meta_sac"}})
    assert "Training 2 run(s)" in capsys.readouterr().err
    study(path).train({"other name": {}})
    assert "Training" not in capsys.readouterr().err
    assert_unbroken(study(path).run(seeds=[0, 1, 2]))
    assert "Training 1 run(s)" in capsys.readouterr().err


def test_an_edit_to_the_settings_or_the_library_recomputes(path, capsys, monkeypatch):
    study(path).run()
    path.write_text(path.read_text() + "system: {blockage_db: 30}")
    assert study(path).run().system.blockage_db == 30
    edit_library(monkeypatch, "edited")
    study(path).run()
    assert capsys.readouterr().err.count("Training 2 run(s)") == 3


def test_the_library_digest_follows_every_source_file(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "PACKAGE", tmp_path)
    (tmp_path / "model").mkdir()
    digests = set()
    for text in ("x = 1", "x = 2"):
        (tmp_path / "model" / "a.py").write_text(text)
        digests.add(fingerprints.library_on_disk())
    assert len(digests) == 2


@pytest.mark.parametrize(
    "source",
    [
        "def f(): return {}",
        "K = {}\ndef f(): return K",
        "def g(): return {}\ndef f(): return [g() for _ in 'a']",
        "def f(k={}): return k",
        "f = (lambda k: lambda: k)({})",
        "class C:\n def __call__(self): return {}\nf = C()",
        "import functools\nf = functools.partial(print, {})",
        "import torch\nN = torch.nn.Linear(1, 1, False); N.weight.data[:] = {}\ndef f(): return N",
        "import numpy\nA = numpy.zeros(9999); A[5000] = {}\ndef f(): return A",
        "import torch\n@torch.no_grad()\ndef f(): return {}",
    ],
)
@pytest.mark.parametrize("exact", [True, False])
def test_a_users_function_is_keyed_on_all_that_it_uses(source, exact):
    def digest(number):
        names = {"__name__": "__main__"}
        exec(source.format(number), names)
        return fingerprint(names["f"], exact)

    assert digest(1) == digest(1) != digest(2)


def test_a_key_is_the_same_in_another_process():
    value = "[fim.System(), fim.Training(), fim.solve, {'a', 'b', 'c'}]"
    code = (
        f"import fim_lib as fim, {fingerprints.__name__} as f; print(f.fingerprint({value}, True))"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.strip() == fingerprint(eval(value), True)


def test_a_sweep_is_compare_on_paired_draws_and_keeps_no_failure(path):
    def broken(system, channels):
        raise RuntimeError("no")

    systems = {
        (db, ris): fim.System(blockage_db=db, ris=ris) for db in (40, 20) for ris in ["star"]
    }
    methods = {"solver": fim.solve, "broken": broken}
    with pytest.warns(UserWarning, match="'broken' failed"):
        table = study(path).sweep(systems, methods, over=("db", "ris"))
    system = systems[20, "star"]
    direct = fim.compare(system, fim.draw_channels(system, 3), {"solver": fim.solve})
    assert list(table.db) == [40, 20]
    chosen = table.sel(db=20, ris="star").feasible_energy_efficiency
    np.testing.assert_allclose(chosen, [direct.energy_efficiency[0], [0, 0, 0]])
    assert len(list(path.parents[1].glob("results/local/*.nc"))) == 2


def use(path, **options):
    one = study(path, **options)
    return one, one.train({"a": {}}), one.sweep({"b": one.system}, {"solver": fim.solve})


@pytest.fixture
def published(path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setenv("FIM_MODE", "reproduce")
        one, *results = use(path)
        one.store.publish()
    capsys.readouterr()
    return results


def test_committed_results_outlive_a_refactoring(path, published, monkeypatch, capsys):
    edit_library(monkeypatch, "refactored")
    _, *again = use(path, output=path.parent / "clone")
    for before, after in zip(published, again, strict=True):
        xr.testing.assert_equal(before, after)
    notes = capsys.readouterr().err
    assert "Training" not in notes and "Computing" not in notes
    stored = fim.load(next(path.parents[1].glob("results/tiny/training_run-*-seed1.nc")))
    assert stored.attrs.keys() >= {"settings", "versions", "commit", "format_version", "probe"}
    assert json.loads(stored.attrs["settings"])["training"]["episodes"] == 4 and stored.seed == 1
    assert all("units" in variable.attrs for variable in stored.values())


@pytest.mark.parametrize(
    ("module", "name", "edited"),
    [
        (fim.System, "circuit_power", lambda system, height: 1.15 + 0 * height.sum(-1)),
        (losses, "td_target", lambda agent, reward, value: reward + 0.99 * value),
    ],
)
def test_an_edit_that_changes_the_numbers_stops_until_refreshed(
    path, published, monkeypatch, module, name, edited
):
    edit_library(monkeypatch, "edited")
    monkeypatch.setattr(module, name, edited)
    with pytest.raises(StaleResultError, match="make refresh PROFILE=tiny"):
        use(path)
    monkeypatch.setenv("FIM_MODE", "refresh")
    one, fresh, _ = use(path)
    one.store.publish()
    monkeypatch.delenv("FIM_MODE")
    assert not fresh.equals(published[0])
    xr.testing.assert_equal(use(path, output=path.parent / "clone")[1], fresh)


def test_a_damaged_result_is_named_and_recomputed(path, capsys):
    study(path).run()
    victim = next(path.parents[1].glob("results/local/*seed1*.nc"))
    victim.write_bytes(victim.read_bytes()[:5000])
    capsys.readouterr()
    assert_unbroken(study(path).run())
    notes = capsys.readouterr().err
    assert f"{victim} is damaged" in notes and "Training 1 run(s)" in notes


def test_thinning_averages_blocks():
    run = xr.Dataset({"x": ("episode", torch.arange(401.0).numpy())}, {"episode": range(1, 402)})
    thin = jobs.thinned(run)
    assert list(thin.episode[[0, -1]]) == [3, 401] and list(thin.x[[0, -1]]) == [1, 399.5]
    xr.testing.assert_equal(jobs.thinned(thin), thin)


def test_a_package_installed_outside_the_environment_is_keyed_by_name(tmp_path):
    (tmp_path / "extra.py").write_text(
        "import threading\nLOCK = threading.Lock()\ndef f(): return LOCK\n"
    )
    (tmp_path / "extra-1.0.dist-info").mkdir()
    code = f"import extra, re, {fingerprints.__name__} as f\n"
    code += "for x in 'aab': print(f.fingerprint([extra.f, re.compile(x), int | None], True))"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    keys = subprocess.check_output([sys.executable, "-c", code], env=environment).split()
    assert keys[0] == keys[1] != keys[2]
