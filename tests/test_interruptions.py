"""Signals, a full disk, a second command and a lost worker: the same numbers in the end."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from profiles import assert_unbroken, project, study

from fim_lib.learning.runs import training_run
from fim_lib.store.store import Store

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals and limits")

SCRIPT = """
import signal, time, xarray as xr, fim_lib as fim
signal.signal(signal.SIGINT, signal.default_int_handler)
study = fim.Study(r"{path}", output=r"{path.parents[1]}", workers={workers}, device="cpu",
                  checkpoint_seconds={seconds})
{work}
"""


def start(path, workers=1, work="study.run()", seconds=0.05):
    """A command in a process group of its own, as in a terminal."""
    script = SCRIPT.format(path=path, workers=workers, work=work, seconds=seconds)
    env = os.environ | {"TMPDIR": str(path.parent)}
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True, "env": env}
    return subprocess.Popen([sys.executable, "-c", script], **options)


def ctrl_c(process):
    """What a command says to Ctrl-C, which its workers get too."""
    os.killpg(process.pid, signal.SIGINT)
    said = process.communicate(timeout=120)[1]
    assert process.returncode != 0 and "Traceback" not in said and said.count("Interrupted") == 1
    return said.splitlines()[-1]


def training(path):
    """How many stacks have finished an episode, by the files that the progress bar follows."""
    return sum(file.stat().st_size > 0 for file in path.parent.glob("tmp*/[0-9]"))


def checkpoints(path):
    return list(path.parents[1].glob("results/local/checkpoints/*/[0-9]*.npz"))


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def resume(path, monkeypatch):
    """Finish the work in this process, and check that it went on from a checkpoint."""
    episodes, read = [], Store.checkpoint
    with monkeypatch.context() as patch:
        patch.setattr(Store, "checkpoint", lambda *x: episodes.append(state := read(*x)) or state)
        run = study(path).run()
    assert 0 < episodes[0]["done"] < run.training.episodes
    assert not checkpoints(path)
    assert_unbroken(run)


def test_after_kill_9_the_same_command_goes_on(tmp_path, monkeypatch, capsys):
    path = project(tmp_path, episodes=60)
    with start(path, workers=2) as process:
        wait_for(lambda: checkpoints(path))
        children = psutil.Process(process.pid).children()
        process.kill()
        assert "%|" not in process.communicate(timeout=60)[1]
    wait_for(lambda: all(not c.is_running() or c.status() == "zombie" for c in children))
    resume(path, monkeypatch)
    assert "Resuming" in capsys.readouterr().err


@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_c_saves_the_episodes_since_the_last_checkpoint(tmp_path, monkeypatch, workers):
    path = project(tmp_path, episodes=70)
    with start(path, workers, seconds=1000) as process:
        wait_for(lambda: training(path))
        line = ctrl_c(process)
    paused = sum(len(file.stem.split("_")) for file in checkpoints(path))
    assert (
        paused
        and line == f"Interrupted: 0 of 3 results are stored, and {paused} have a checkpoint."
    )
    resume(path, monkeypatch)


def test_ctrl_c_while_workers_start_says_that_nothing_is_saved(tmp_path):
    with start(path := project(tmp_path), workers=2) as process:
        wait_for(lambda: list(path.parent.glob("tmp*/1")))
        line = ctrl_c(process)
    assert line == "Interrupted: 0 of 3 results are stored, and 0 have a checkpoint."
    assert not checkpoints(path)


@pytest.mark.parametrize(("reuse", "stored"), [("v1", 2), (None, 0)])
def test_ctrl_c_counts_the_finished_points_that_are_stored(tmp_path, reuse, stored):
    points = "[{'s': s} for s in (0, 0, 150, 150, 150)]"
    work = f"study.map(lambda s: time.sleep(s) or xr.Dataset(), {points}, reuse={reuse!r})"
    with start(path := project(tmp_path), 2, work) as process:
        wait_for(lambda: training(path) == 2)
        line = ctrl_c(process)
    assert line.startswith(f"Interrupted: {stored} of 5 results are stored")
    assert len(list(tmp_path.glob("results/local/*.nc"))) == stored


def test_after_a_full_disk_the_same_command_goes_on(tmp_path, monkeypatch):
    """A limit on file size makes a real write fail part-way, once the replay has grown."""
    path = project(tmp_path, episodes=60)
    one = study(path)
    first = training_run(one.system, one.training, one.seeds, "cpu", {}, lambda done: True)
    limit = sum(array.nbytes for array in first.values()) + 400_000
    setup = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))"
    with start(path, work=f"{setup}; study.run()") as process:
        assert "OSError" in process.communicate(timeout=180)[1]
    assert not list(tmp_path.rglob("*.partial*"))
    resume(path, monkeypatch)


def test_a_damaged_checkpoint_is_named_and_its_runs_start_again(tmp_path, monkeypatch, capsys):
    path, write = project(tmp_path), Store.keep_checkpoint
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Store, "keep_checkpoint", lambda *call: [write(*call), 1 / 0])
        study(path, checkpoint_seconds=0).run()
    (victim,) = checkpoints(path)
    content = bytearray(victim.read_bytes())
    content[len(content) // 2] ^= 1
    victim.write_bytes(content)
    assert_unbroken(study(path).run())
    assert f"{victim} is damaged" in capsys.readouterr().err


def test_two_commands_at_once_compute_each_run_once(tmp_path, capsys):
    path = project(tmp_path, episodes=60)
    with start(path) as first:
        wait_for(lambda: checkpoints(path))
        run = study(path).run()
        first.communicate(timeout=180)
    notes = capsys.readouterr().err
    assert first.returncode == 0 and "Waiting for another command" in notes
    assert "Training" not in notes
    assert_unbroken(run)


def test_a_cluster_needs_no_shared_disk_and_survives_a_lost_worker(tmp_path):
    distributed = pytest.importorskip("distributed")
    path = project(tmp_path, episodes=60)

    def forbid_the_clients_folder(folder=str(tmp_path)):
        def refuse(event, arguments):
            if event == "open" and str(arguments[0]).startswith(folder):
                raise PermissionError(arguments[0])

        sys.addaudithook(refuse)

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        cluster.get_client() as client,
    ):
        client.run(forbid_the_clients_folder)
        pids = client.run(lambda: psutil.Process().pid)
        remote = study(path, cluster=cluster.scheduler_address, checkpoint_seconds=0.05)
        with ThreadPoolExecutor(1) as thread:
            future = thread.submit(remote.run)
            wait_for(lambda: checkpoints(path) or future.done())
            busy = []
            wait_for(
                lambda: (
                    busy.extend(w for w, t in client.processing().items() if t)
                    or busy
                    or future.done()
                )
            )
            assert not future.done(), future.exception()
            psutil.Process(pids[busy[0]]).kill()
            assert_unbroken(future.result(timeout=180))
