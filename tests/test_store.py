"""The library's own work is computed once, and again when its settings or its code change."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from profiles import assert_unbroken, edit_library, project, study

import fim_lib as fim
from fim_lib.learning.history import thinned
from fim_lib.model import memory
from fim_lib.store import code, progress
from fim_lib.store.keys import described

PACKAGE = Path(fim.__file__).parent


@pytest.fixture
def path(tmp_path):
    return project(tmp_path)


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
    edit_library(monkeypatch)
    study(path).run()
    assert capsys.readouterr().err.count("Training 2 run(s)") == 3


def test_an_edit_to_the_agents_leaves_a_solvers_result(path, monkeypatch, capsys):
    study(path).sweep({"b": fim.System()}, {"solver": fim.solve})
    edit_library(monkeypatch, "learning.runs")
    study(path).sweep({"b": fim.System()}, {"solver": fim.solve})
    assert capsys.readouterr().err.count("Computing") == 1


def test_recomputing_can_be_forced(path, capsys):
    for recompute in (False, True, False):
        study(path, recompute=recompute).run()
    assert capsys.readouterr().err.count("Training 2 run(s)") == 2


def digest(source):
    return code.digest(code.syntax(ast.parse(source)))


def test_a_digest_ignores_only_comments_docstrings_and_layout():
    assert digest("def f(): return [0]") == digest('def f():  # a\n "b"\n return [\n0,\n]')
    assert len({digest(f"x = [{text}]") for text in ("", "0", "None", "0.0", "''")}) == 5
    assert digest("if a:\n b()\n c()") != digest("if a:\n b()\nc()")


def test_every_module_that_can_compute_counts():
    folders = [PACKAGE / name for name in ("model", "solvers", "learning", "analysis", "io")]
    files = [file.relative_to(PACKAGE.parent) for one in folders for file in one.rglob("*.py")]
    tracked = [file for file in files if all(map(str.isidentifier, file.with_suffix("").parts))]
    names = {".".join(file.with_suffix("").parts) for file in tracked if file.stem != "__init__"}
    assert names <= code.library().keys()


def test_no_editors_file_counts_and_a_key_is_the_same_in_another_process(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "fim_lib") / "model"
    (copy / ".ipynb_checkpoints").mkdir(exist_ok=True)
    sides = [".ipynb_checkpoints/system-checkpoint.py", ".#system.py", "._system.py"]
    for name in [*sides, "system (copy).py", "system_old.py", "Untitled.py"]:
        (copy / name).write_text("not even Python")
    with (copy / "system.py").open("a") as file:
        file.write("# A comment.\n")
    value = "[code.library(), described([fim.System(paths=3), fim.Training(), fim.solve])]"
    script = "import fim_lib as fim; from fim_lib.store.keys import code, described\n"
    script += f"print(fim.__file__, code.digest({value}))"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.split() == [str(tmp_path / "fim_lib/__init__.py"), code.digest(eval(value))]


def test_a_settings_last_bits_move_no_key():
    one, near, other = (fim.System(max_power_w=w) for w in (0.1, np.nextafter(0.1, 1), 0.10001))
    assert described(one) == described(near) != described(other)


def test_a_sweep_is_compare_on_paired_draws_and_stops_at_a_failure(path, capsys):
    def broken(system, channels):
        return channels.no_such_thing

    systems = {(db, "star"): fim.System(blockage_db=db) for db in (40, 20)}
    methods = {"broken": broken, "solver": fim.solve}
    with pytest.raises(RuntimeError, match=r"(?s)return channels.no_such_thing.*'broken' at \(40"):
        study(path).sweep(systems, methods, over=("db", "ris"))
    assert len(list(path.parents[1].glob("results/local/*.nc"))) == 2
    table = study(path).sweep(systems, {"solver": fim.solve}, over=("db", "ris"))
    assert capsys.readouterr().err.endswith("Reusing 2 stored result(s).\n")
    system = systems[20, "star"]
    direct = fim.compare(system, fim.draw_channels(system, 3), {"solver": fim.solve})
    assert list(table.db) == [40, 20]
    for name in ("feasible_energy_efficiency", "feasible_objective", "transmit_power"):
        np.testing.assert_allclose(table[name].sel(db=20, ris="star"), direct[name])


def test_a_sweep_with_gaps_and_odd_labels_can_be_named(path):
    systems = {(None, "a"): fim.System(), (2, "b"): fim.System(phase_bits=2)}
    methods, over = {"random": fim.random_allocation}, ("bits", "case")
    plain = study(path).sweep(systems, methods, over).energy_efficiency
    named = study(path).sweep(systems, methods, over, name="gaps").energy_efficiency
    assert plain.isnull().all(["scheme", "draw"]).values.tolist() == [[False, True], [True, False]]
    np.testing.assert_allclose(named, plain, rtol=1e-7)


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
    thin = thinned(run)
    assert list(thin.episode[[0, -1]]) == [3, 401] and list(thin.x[[0, -1]]) == [1, 399.5]
    xr.testing.assert_equal(thinned(thin), thin)


def test_a_long_call_needs_few_open_files(path):
    resource = pytest.importorskip("resource")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 30, hard))
    try:
        each = [{"x": x} for x in range(60)]
        results = study(path).map(lambda x: xr.Dataset({"x": x}), each, reuse="v1")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert [one.x.item() for one in results] == list(range(60))


def test_progress_is_counted_in_episodes_and_only_for_a_terminal(path, monkeypatch):
    bars, tqdm = [], progress.tqdm.tqdm
    monkeypatch.setattr(progress.tqdm, "tqdm", lambda **how: bars.append(how) or tqdm(**how))
    for terminal in (False, True):
        monkeypatch.setattr(sys.stderr, "isatty", lambda terminal=terminal: terminal)
        study(path, recompute=True).run()
    assert [(bar["total"], bar["disable"]) for bar in bars[::2]] == [(4, True), (4, False)]


@pytest.mark.parametrize(("line", "version"), [("0::/job/step", 0), ("4:memory:/job/step", 1)])
def test_free_memory_respects_a_control_group_and_slurm(tmp_path, monkeypatch, line, version):
    folder, limit, used, cache = memory.CONTROL_GROUPS[version]
    files = {limit: "5000", used: "3000", "memory.stat": f"anon 1\n{cache} 700\n"}
    files = {f"sys/fs/cgroup/{folder}/job/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.free_memory(tmp_path) == 2700
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    with pytest.raises(MemoryError):
        memory.require_memory(2e8, "this")
