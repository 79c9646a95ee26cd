"""Nothing is computed twice, and nothing stale comes back."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import xarray as xr
from fim_lib.store.fingerprint import Fingerprint
from profiles import assert_unbroken, project, study

import fim_lib as fim
from fim_lib.io.files import write
from fim_lib.learning import losses
from fim_lib.model import memory
from fim_lib.store import fingerprint as fingerprints
from fim_lib.store import jobs, scheduling
from fim_lib.store.store import StaleResultError


@pytest.fixture
def path(tmp_path):
    return project(tmp_path)


def edit_library(monkeypatch, file="model/system.py", line=b"EDITED = 1"):
    """As if the file had been edited before Python started."""
    sources = fingerprints.sources()
    sources[file] += b"\n" + line
    monkeypatch.setattr(fingerprints, "sources", lambda: sources)
    monkeypatch.setattr(fingerprints, "AS_IMPORTED", sources)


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


def test_recomputing_can_be_forced_and_is_done_once(path, capsys):
    study(path).run()
    forced = study(path, recompute=True)
    forced.run()
    forced.train({"a": {}})
    assert capsys.readouterr().err.count("Training 2 run(s)") == 2


def test_a_files_digest_ignores_only_comments_docstrings_and_layout():
    digest = fingerprints.code_digest
    assert digest(b"def f(): return [0]") == digest(b'def f():  # a\n "b"\n return [\n0,\n]')
    assert len({digest(b"x = [%s]" % text) for text in (b"", b"0", b"None", b"0.0", b"''")}) == 5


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
        "import functools\n@functools.cache\ndef g(): return {}\ndef f(): return g()",
        "import torch\nf = torch.tensor({}, dtype=torch.bfloat16)",
        "import fim_lib\nclass C(fim_lib.System):\n own: int = {}\nf = C()",
        "import fim_lib\nclass C(fim_lib.System):\n def power(self, link): return {}\nf = C()",
        "import torch\n@torch.no_grad()\ndef f(): return {}",
    ],
)
def test_a_users_function_is_keyed_on_all_that_it_uses(source):
    def digest(number):
        names = {"__name__": "__main__"}
        exec(source.format(number), names)
        return Fingerprint(names["f"]).exact

    assert digest(1) == digest(1) != digest(2)


def test_a_key_is_the_same_in_another_process():
    value = "[fim.System(), fim.Training(), fim.solve, {'a', 'b', 'c'}]"
    code = (
        f"import fim_lib as fim, {fingerprints.__name__} as f; print(f.Fingerprint({value}).exact)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.strip() == Fingerprint(eval(value)).exact


def test_an_added_field_moves_no_key():
    class Wider(fim.System):
        __module__ = fim.System.__module__
        unused: int = 3

    keys = [Fingerprint(one).portable for one in (fim.System(), Wider(), Wider(unused=4))]
    assert keys[0] == keys[1] != keys[2]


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


def make(monkeypatch, path, mode, accept=""):
    with monkeypatch.context() as patch:
        patch.setenv("FIM_MODE", mode)
        patch.setenv("FIM_ACCEPT", accept)
        one, *results = use(path)
        one.store.publish()
    return results


def test_any_edit_stops_committed_results_until_accepted(path, published, monkeypatch, capsys):
    files = {file: file.read_bytes() for file in path.parents[1].glob("results/tiny/*.nc")}
    edit_library(monkeypatch, line=b"# A comment")
    use(path, output=path.parent / "clone")
    edit_library(monkeypatch)
    with pytest.raises(
        StaleResultError, match="model/system.py changed.*make refresh.*make accept"
    ):
        use(path)
    make(monkeypatch, path, "accept", "all")
    _, *again = use(path, output=path.parent / "clone")
    for before, after in zip(published, again, strict=True):
        xr.testing.assert_equal(before, after)
    notes = capsys.readouterr().err
    assert "Training" not in notes and "Computing" not in notes
    assert all(file.read_bytes() == content for file, content in files.items())


@pytest.mark.parametrize(
    "edit",
    [
        (fim.System, "static_power_w", property(lambda system: 1.15)),
        (losses, "td_target", lambda agent, batch, value: batch.reward + 0.5),
    ],
)
def test_an_edit_that_changes_the_numbers_cannot_be_accepted(path, published, monkeypatch, edit):
    edit_library(monkeypatch)
    monkeypatch.setattr(*edit)
    with pytest.raises(StaleResultError, match="does change.*make refresh PROFILE=tiny"):
        make(monkeypatch, path, "accept", "all")
    fresh, _ = make(monkeypatch, path, "refresh")
    assert not fresh.equals(published[0])
    xr.testing.assert_equal(use(path, output=path.parent / "clone")[1], fresh)


def test_a_moved_default_that_no_probe_sees_cannot_be_accepted(path, published, monkeypatch):
    packed = fim.load(file := path.parents[1] / "results/tiny/results.nc")
    packed["record"] = packed.record.str.replace(
        'capacity\\": 1000000', 'capacity\\": 999', regex=False
    )
    write(packed, file)
    edit_library(monkeypatch)
    with pytest.raises(StaleResultError, match="replay_capacity is 1000000, not 999"):
        make(monkeypatch, path, "accept", "all")


def test_runs_can_be_accepted_while_the_rest_is_recomputed(path, published, monkeypatch, capsys):
    edit_library(monkeypatch, "solvers/solve.py")
    make(monkeypatch, path, "refresh", "training_run")
    notes = capsys.readouterr().err
    assert "Training" not in notes and notes.count("Computing 1 result") == 2


def test_an_edit_to_the_agents_leaves_a_solvers_result(path, published, monkeypatch, capsys):
    edit_library(monkeypatch, "learning/runs.py")
    study(path).sweep({"b": fim.System()}, {"solver": fim.solve})
    assert "Computing" not in capsys.readouterr().err


def test_a_committed_run_without_its_policy_says_how_to_get_it(path, published):
    clone = {"output": path.parent / "clone"}
    with pytest.raises(ValueError, match="recompute=True"):
        study(path, **clone).run().policy(0)
    study(path, recompute=True, **clone).run(seeds=[0])
    run = study(path, **clone).run()
    assert fim.compare(run.system, run.channels(0), {"a": run.policy(0)}).error == ""
    with pytest.raises(ValueError, match="recompute=True"):
        run.policy(1)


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
    code += "for x in 'aab': print(f.Fingerprint([extra.f, re.compile(x), int | None]).exact)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    keys = subprocess.check_output([sys.executable, "-c", code], env=environment).split()
    assert keys[0] == keys[1] != keys[2]


def test_a_long_sweep_needs_few_open_files(path):
    resource = pytest.importorskip("resource")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        results = study(path).map(lambda x: xr.Dataset({"x": x}), [{"x": x} for x in range(260)])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert [one.x.item() for one in results] == list(range(260))


def test_progress_is_counted_in_episodes_and_only_for_a_terminal(path, monkeypatch):
    bars, tqdm = [], scheduling.tqdm
    monkeypatch.delenv("TQDM_DISABLE", raising=False)
    monkeypatch.setattr(scheduling, "tqdm", lambda **how: bars.append(how) or tqdm(**how))
    for terminal in (False, True):
        monkeypatch.setattr(sys.stderr, "isatty", lambda terminal=terminal: terminal)
        study(path, recompute=True).run()
    assert [(bar["total"], bar["disable"]) for bar in bars[::2]] == [(8, True), (8, False)]
    one, done = study(path), []
    jobs.advance(one.system, one.training, [0], "cpu", None, 120, done.append)
    assert done == [1, 2, 3, 4]


def test_progress_in_jupyter_is_one_grey_line_and_not_standard_error(path, monkeypatch, capsys):
    shown, tqdm = [], scheduling.tqdm
    handle = SimpleNamespace(update=lambda line, raw: shown.append(line))
    monkeypatch.setattr("IPython.display.display", lambda line, **_: shown.append(line) or handle)
    monkeypatch.setattr(scheduling, "in_jupyter", lambda: True)
    monkeypatch.setattr(
        scheduling, "tqdm", lambda **how: tqdm(**how | {"delay": 0, "disable": False})
    )
    study(path).compute(lambda: xr.Dataset())
    assert "100%|████" in shown[-1]["text/html"] and "%|" not in capsys.readouterr().err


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
