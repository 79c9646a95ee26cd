"""Get each job's result: from the store if it is there, and otherwise from a worker.

Training comes back from a worker as a checkpoint every few minutes, and only this process writes
results. So a lost worker costs those minutes, and a cluster needs no shared disk.
"""

import math
import os
import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import xarray as xr
from filelock import FileLock, Timeout

from fim_lib.io.files import provenance
from fim_lib.learning.algorithm import bytes_per_run, seconds_per_run
from fim_lib.learning.execution import GROUP, choose_device, torch_threads
from fim_lib.model.memory import free_memory
from fim_lib.store.code import digest
from fim_lib.store.keys import Job
from fim_lib.store.progress import Interrupted, note, on_interrupt, progress
from fim_lib.store.store import Stack, Store
from fim_lib.store.workers import here, pool

STACK_BYTES = 4e9  # A larger stack shares more overhead, but its checkpoint is slower to write.


class Machines(NamedTuple):
    """Where work runs, and how long a worker trains before it returns a checkpoint."""

    workers: int
    cluster: str | None
    device: str
    checkpoint_seconds: float


def _compute(function: Any, settings: dict[str, Any]) -> list[xr.Dataset]:
    start = time.process_time()
    with torch_threads(1):  # The order of a sum must not depend on the number of cores.
        result = function(**settings)
    if isinstance(result, xr.DataArray):
        result = result.to_dataset(name=result.name or "value")
    if not isinstance(result, xr.Dataset):
        raise TypeError(f"{function} returned a {type(result).__name__}, not an xarray.Dataset")
    return [result.assign_attrs(seconds=time.process_time() - start)]


def _train(run: partial, seconds: float, counter: Path | None) -> Any:
    """Train for some `seconds`, or until a file `stop` appears beside the `counter` of episodes."""
    end = time.monotonic() + seconds

    def pause(episodes: int) -> bool:
        if counter:
            os.truncate(counter, episodes)
        stopped = counter is not None and counter.with_name("stop").exists()
        return time.monotonic() > end or (stopped and seconds < math.inf)

    return run(pause=pause)


def _stacks(runs: list[Job], store: Store, workers: int) -> list[Stack]:
    """Group each curve's seeds: as they were if interrupted, and else to keep every worker busy."""
    stacks = []
    room = min(STACK_BYTES, free_memory() / (3 * workers))  # A checkpoint is copied twice.
    for work in dict.fromkeys(job.work for job in runs):
        stacks += store.interrupted([job for job in runs if job.work is work])
        left = [job for job in runs if job.work is work and not any(job in one for one in stacks)]
        fitting = max(1, int(room // bytes_per_run(**work.settings)))
        most = min(6 * GROUP, fitting, math.ceil(len(runs) / workers))
        most -= most % GROUP * (most > GROUP)  # Whole groups need no compilation of their own.
        stacks += [tuple(left[start : start + most]) for start in range(0, len(left), most)]
    minutes = sum(seconds_per_run(**job.work.settings) for job in runs) / workers / 60
    note(f"Training {len(runs)} run(s): about {minutes:.1f} min on {workers} core(s).")
    return stacks


def _work_through(jobs: list[Job], store: Store, on: Machines, done: dict[str, xr.Dataset]) -> None:
    """Put the results of jobs that all train, or none, in `done`. Then raise the first failure."""
    training = jobs[0].seed is not None
    gpu = training and not on.cluster and choose_device(on.device).type == "cuda"
    alone = gpu or jobs[0].work.patches  # A worker would import the library without the patches.
    steps = {job: job.work.settings["training"].episodes if training else 1 for job in jobs}
    running: dict[Future, Stack] = {}
    kept_here: set[Stack] = set()
    failures = []

    def start(stack: Stack) -> Future:
        work = stack[0].work
        call = partial(_compute, work.function, work.settings)
        if training:
            given = [job.seed for job in stack], on.device, store.checkpoint(stack)
            run = partial(work.function, *work.settings.values(), *given)
            seconds = on.checkpoint_seconds if work.kept else math.inf
            call = partial(_train, run, seconds, None if on.cluster else counters[stack])
        return (here if stack in kept_here else submit)(call)

    def under_way(stack: Stack) -> bool:
        begun = 0 < counters[stack].stat().st_size < steps[stack[0]]
        return begun and stack[0].work.kept and not on.cluster

    def ask_for_checkpoints(*_: Any) -> None:
        """Leave Ctrl-C to the loop below, unless it is the second or that loop is held up."""
        again = stop.exists()
        stop.touch()
        if again or ((submit is here or kept_here) and not any(map(under_way, counters))):
            raise KeyboardInterrupt

    where = (1, None) if alone else (min(on.workers, len(jobs)), on.cluster)
    with pool(*where) as (submit, capacity):
        waiting: list[Stack] = [(job,) for job in jobs]
        if training:
            waiting = _stacks(jobs, store, capacity())
        else:
            note(f"Computing {len(jobs)} result(s) on {capacity()} core(s).")
        total = sum(steps[stack[0]] for stack in waiting)
        with progress(waiting, total) as (counters, stop), on_interrupt(ask_for_checkpoints):
            while waiting or running:
                while waiting and len(running) < capacity() and not stop.exists():
                    stack = waiting.pop(0)
                    running[start(stack)] = stack
                if stop.exists() and not any(f.done() or under_way(s) for f, s in running.items()):
                    raise KeyboardInterrupt
                if not (finished := wait(running, 0.2, FIRST_COMPLETED).done):
                    continue
                future = finished.pop()
                stack, error = running.pop(future), future.exception()
                if isinstance(error, BrokenExecutor):
                    raise error
                if error and submit is not here and stack not in kept_here:
                    note(f"Running {stack[0].work.label} here, as a worker could not: {error}")
                    kept_here.add(stack)
                    waiting.append(stack)
                elif error:
                    error.add_note(f"This stopped {stack[0].work.label}.")
                    failures.append(error)
                elif isinstance(outcome := future.result(), dict):
                    store.keep_checkpoint(stack, outcome)
                    os.truncate(counters[stack], int(outcome["done"]))
                    # The last few stacks take turns, so that no core idles at the end.
                    waiting.insert(len(waiting) if len(waiting) < capacity() else 0, stack)
                else:
                    done |= store.put(stack, [one.assign_attrs(provenance()) for one in outcome])
                    os.truncate(counters[stack], steps[stack[0]])
            if stop.exists():
                raise KeyboardInterrupt
    if failures:
        raise failures[0]


@contextmanager
def _alone(path: Path) -> Iterator[None]:
    try:
        held = FileLock(path).acquire(timeout=0)
    except Timeout:
        note("Waiting for another command that is computing the same results.")
        held = FileLock(path).acquire()
    with held:
        yield


def results_of(jobs: list[Job], store: Store, on: Machines, policy: bool) -> list[xr.Dataset]:
    """Each job's result, with its `policy` if that is needed. Equal jobs are done once."""
    unique = {job.name: job for job in jobs}
    with _alone(store.local / "locks" / digest(sorted(unique))):
        found = {name: store.find(job, policy) for name, job in unique.items()}
        done = {name: result for name, result in found.items() if result is not None}
        missing = [job for name, job in unique.items() if name not in done]
        if done:
            note(f"Reusing {len(done)} stored result(s).")
        if not all(job.work.kept for job in missing):
            note('Work with your own code is computed each time. To keep it, pass reuse="v1".')
        with suppress(KeyboardInterrupt):  # Its traceback would keep the workers' queues open.
            for training in (True, False):
                if some := [job for job in missing if (job.seed is not None) == training]:
                    _work_through(some, store, on, done)
            return [done[job.name] for job in jobs]
    stored = sum(unique[name].work.kept for name in done)
    paused = sum(map(len, store.paused))
    line = f"{stored} of {len(unique)} results are stored, and {paused} have a checkpoint"
    raise Interrupted(f"Interrupted: {line}.")
