"""Get the results of many jobs: from the store if they are there, and otherwise from workers.

Training comes back from a worker as a checkpoint every few minutes, and only this process writes
results. So a lost worker costs one slice, and a cluster needs no shared disk.
"""

import math
import os
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import xarray as xr
from filelock import FileLock, Timeout
from tqdm import tqdm

from fim_lib.learning.algorithm import bytes_per_run, seconds_per_run
from fim_lib.learning.execution import GROUP, choose_device, seconds_per_stack
from fim_lib.model.memory import free_memory, require_memory
from fim_lib.report.presenting import GreyLine, in_jupyter, note
from fim_lib.store.jobs import Job, perform
from fim_lib.store.store import Store, read_checkpoint, write_checkpoint
from fim_lib.store.workers import here, pool

STACK_BYTES = 4e9  # A larger stack shares more overhead, but its checkpoint is slower to write.
MOST_LOCKS = 128  # Each is an open file, and macOS allows 256.
INTERRUPTED = "Finished results and checkpoints are saved, and the same command resumes from them."

Stack = tuple[Job, ...]


def _stacks(jobs: list[Job], store: Store, workers: int, gpu: bool) -> list[Stack]:
    """Group each curve's seeds: as they were if interrupted, else to keep every worker busy."""
    stacks: list[Stack] = [(job,) for job in jobs if job.seed is None]
    runs = [job for job in jobs if job.seed is not None]
    for work in dict.fromkeys(job.work for job in runs):
        left = [job for job in runs if job.work is work]
        for stack in store.interrupted(work):
            if set(left) >= set(stack):
                note(f"Resuming {len(stack)} run(s) of {work.label} from their checkpoint.")
                stacks.append(tuple(stack))
                left = [job for job in left if job not in stack]
        room = STACK_BYTES * 2 if gpu else min(STACK_BYTES, free_memory() / (3 * workers))
        fitting = max(1, int(room // bytes_per_run(**work.settings)))
        most = min(30, fitting, math.ceil(len(runs) / workers))
        most -= most % GROUP * (most > GROUP)  # Whole groups need no compilation of their own.
        stacks += [tuple(left[start : start + most]) for start in range(0, len(left), most)]
    return stacks


def _announce(stacks: Sequence[Stack], cores: int, gpu: bool) -> None:
    """Refuse training that cannot fit, and say what is about to be done."""
    if stacks[0][0].seed is None:
        return note(f"Computing {len(stacks)} result(s) on {cores} core(s).")
    each = [(len(stack), stack[0].work.settings) for stack in stacks]
    sizes = sorted(runs * bytes_per_run(**settings) for runs, settings in each)
    require_memory(2 * sum(sizes[-cores:]), "training, with its checkpoints,")
    seconds = sum(
        seconds_per_stack(one["training"]) if gpu else runs * seconds_per_run(**one) / cores
        for runs, one in each
    )
    where = "the GPU" if gpu else f"{cores} core(s)"
    note(f"Training {sum(map(len, stacks))} run(s): about {seconds / 60:.1f} min on {where}.")


@contextmanager
def _progress(steps: dict[Stack, int]) -> Iterator[dict[Stack, Path]]:
    """A bar, for a terminal or a notebook. The size of each stack's file is its steps done."""
    watched = sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
    layout = "{percentage:3.0f}%|{bar:20}| {elapsed} gone, {remaining} left"
    bar = tqdm(
        total=sum(len(stack) * count for stack, count in steps.items()),
        disable=not watched or bool(os.getenv("TQDM_DISABLE")),
        file=GreyLine() if in_jupyter() else sys.stderr, ascii=False if in_jupyter() else None,
        bar_format=layout, delay=2, smoothing=0, miniters=0,
    )  # fmt: skip
    with bar, tempfile.TemporaryDirectory() as folder:
        counters = {stack: Path(folder, str(index)) for index, stack in enumerate(steps)}
        for counter in counters.values():
            counter.touch()
        over = threading.Event()

        def follow() -> None:
            while not over.is_set():
                over.wait(1)
                bar.update(sum(len(s) * c.stat().st_size for s, c in counters.items()) - bar.n)

        (follower := threading.Thread(target=follow)).start()
        try:
            yield counters
        finally:
            over.set()
            follower.join()


def _compute(
    jobs: list[Job], store: Store, workers: int, cluster: str | None, device: str, seconds: float
) -> dict[Job, xr.Dataset]:
    """Compute and store all the jobs that succeed, and then raise the first failure."""
    training = jobs[0].seed is not None
    gpu = training and not cluster and choose_device(device).type == "cuda"
    results: dict[Job, xr.Dataset] = {}
    failures: list[BaseException] = []
    running: dict[Future, Stack] = {}
    kept_here: set[Stack] = set()

    def start(stack: Stack) -> Future:
        work = stack[0].work
        probe = work.probe if work.foreign and work.kind != "comparison" else None
        call = partial(perform, work.function, work.settings, probe)
        if training:
            checkpoint = read_checkpoint(store.checkpoint_path(stack))
            # A cluster reports only between slices, so its first slice is short.
            length = min(seconds, 3) if cluster and not checkpoint else seconds
            report = None if cluster else partial(os.truncate, counters[stack])
            call = partial(call, [job.seed for job in stack], device, checkpoint, length, report)
        return (here if stack in kept_here else submit)(call, work.modules)

    with ExitStack() as scope:
        submit, capacity = scope.enter_context(pool(1 if gpu else min(workers, len(jobs)), cluster))
        waiting = deque(_stacks(jobs, store, capacity(), gpu))
        _announce(waiting, capacity(), gpu)
        steps = {s: s[0].work.settings["training"].episodes if training else 1 for s in waiting}
        counters = scope.enter_context(_progress(steps))
        while waiting or running:
            while waiting and len(running) < capacity():
                running[start(waiting[0])] = waiting[0]
                waiting.popleft()
            future = wait(running, return_when=FIRST_COMPLETED).done.pop()
            stack, error = running.pop(future), future.exception()
            work, path = stack[0].work, store.checkpoint_path(stack)
            if isinstance(error, BrokenExecutor):
                raise error
            if error and submit is not here and stack not in kept_here:
                note(f"Running {work.label} in this process, as a worker could not: {error}")
                kept_here.add(stack)
                waiting.append(stack)
            elif error:
                error.add_note(f"This stopped {work.label}. All finished work is stored.")
                failures.append(error)
            else:
                checkpoint, finished = future.result()
                os.truncate(counters[stack], int(checkpoint.get("done", steps[stack])))
                for job, result in zip(stack, finished, strict=False):
                    results[job] = store.put(job, result)
                if checkpoint:
                    write_checkpoint(path, checkpoint)
                    # The last few stacks take turns, so that no core idles at the end.
                    waiting.insert(len(waiting) if len(waiting) < capacity() else 0, stack)
                else:
                    path.unlink(missing_ok=True)
                del future, checkpoint
    if failures:
        raise failures[0]
    return results


def results_of(jobs: Sequence[Job], store: Store, *where: object) -> list[xr.Dataset]:
    """Each job's result. The jobs are all training runs, or none is. `where` is `_compute`'s."""
    works = {job.work.stamp: job.work for job in reversed(jobs)}
    jobs = [Job(works[job.work.stamp], job.seed) for job in jobs]
    stored = {job for job in jobs if store.path(job).exists()}
    found = {job: one for job in dict.fromkeys(jobs) if (one := store.find(job)) is not None}
    missing = [job for job in dict.fromkeys(jobs) if job not in found]
    if found:
        curves = dict.fromkeys(f" {job.work.label}" for job in found if job.seed is not None)
        verb = "Resuming with" if missing else "Reusing"
        note(f"{verb} {len(found)} stored result(s){' of' * bool(curves)}{','.join(curves)}.")
    # Taking locks in one order means that two commands can never wait for each other.
    stamps = sorted({job.work.stamp for job in missing})
    for first in range(0, len(stamps), MOST_LOCKS):
        with ExitStack() as held:
            for stamp in (batch := stamps[first : first + MOST_LOCKS]):
                lock = FileLock(store.local / "locks" / stamp)
                try:
                    held.enter_context(lock.acquire(timeout=0))
                except Timeout:
                    note(f"Waiting for another command that is computing {works[stamp].label}.")
                    held.enter_context(lock)
            ours = [job for job in missing if job.work.stamp in batch]
            arrived = [job for job in ours if job not in stored and store.path(job).exists()]
            found |= {job: one for job in arrived if (one := store.find(job)) is not None}
            if ours := [job for job in ours if job not in found]:
                try:
                    found |= _compute(ours, store, *where)  # type: ignore[arg-type]
                except KeyboardInterrupt:
                    raise KeyboardInterrupt(INTERRUPTED) from None
    return [found[job] for job in jobs]
