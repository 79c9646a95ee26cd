"""Signals, a full disk, a second command and a lost worker: the same numbers in the end."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from profiles import assert_unbroken, project, study

from fim_lib.learning.algorithm import Trainer
from fim_lib.store import jobs, scheduling, store

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals and limits")

SCRIPT = """
import signal, fim_lib as fim
signal.signal(signal.SIGINT, signal.default_int_handler)
{setup}
fim.Study(r"{path}", output=r"{path.parents[1]}", workers={workers}, device="cpu",
          checkpoint_seconds=0.05).run()
"""


def start(path, workers=1, setup=""):
    script = SCRIPT.format(path=path, workers=workers, setup=setup)
    return subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True)


def checkpoints(path):
    return list(path.parents[1].glob("results/local/checkpoints/*/[0-9]*.npz"))


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def resume(path, monkeypatch):
    """Finish the work in this process, and check that it went on from a checkpoint."""
    played, episode = [], Trainer.episode
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "episode", lambda t: [played.extend(t.seeds), episode(t)])
        run = study(path).run()
    assert 0 < len(played) < 2 * run.training.episodes
    assert not checkpoints(path)
    assert_unbroken(run)


@pytest.mark.parametrize(("how", "workers"), [("SIGINT", 1), ("SIGKILL", 2)])
def test_after_a_signal_the_same_command_goes_on(tmp_path, monkeypatch, capsys, how, workers):
    path = project(tmp_path, episodes=60)
    with start(path, workers) as process:
        wait_for(lambda: checkpoints(path))
        children = psutil.Process(process.pid).children()
        process.send_signal(getattr(signal, how))
        said = process.communicate(timeout=60)[1]
    assert process.returncode != 0 and "%|" not in said
    assert how != "SIGINT" or said.endswith(f"{scheduling.INTERRUPTED}\n")
    wait_for(lambda: all(not c.is_running() or c.status() == "zombie" for c in children))
    resume(path, monkeypatch)
    assert "Resuming" in capsys.readouterr().err


def test_after_a_full_disk_the_same_command_goes_on(tmp_path, monkeypatch):
    """A limit on file size makes a real write fail part-way, once the replay has grown."""
    path = project(tmp_path, episodes=60)
    one = study(path)
    first, _ = jobs.advance(one.system, one.training, one.seeds, "cpu", None, 0)
    limit = sum(array.nbytes for array in first.values()) + 400_000
    setup = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))"
    with start(path, setup=setup) as process:
        assert "OSError" in process.communicate(timeout=180)[1]
    assert not list(tmp_path.rglob("*.partial*"))
    resume(path, monkeypatch)


def test_a_damaged_checkpoint_is_named_and_its_runs_start_again(tmp_path, monkeypatch, capsys):
    path, write = project(tmp_path), store.write_checkpoint
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(scheduling, "write_checkpoint", lambda *call: [write(*call), 1 / 0])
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
