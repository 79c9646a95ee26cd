"""Get the results of many jobs: from the store if they are there, and otherwise from workers.

Training comes back from a worker as a checkpoint every few minutes, and only this process writes
files. So a lost worker costs one slice, and a cluster needs no shared disk.
"""

import math
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack

import xarray as xr
from filelock import FileLock, Timeout
from tqdm import tqdm

from fim_lib.learning.algorithm import bytes_per_run, seconds_per_run
from fim_lib.learning.execution import choose_device, seconds_per_stack
from fim_lib.model.memory import require_memory
from fim_lib.store.jobs import Checkpoint, Job, advance, compute
from fim_lib.store.store import Store
from fim_lib.store.workers import Submit, pool

STACK_BYTES = 1.2e9  # Keeps a checkpoint quick to write and to send.

Stack = list[Job]


def _stacks(jobs: list[Job], store: Store, workers: int, gpu: bool) -> list[Stack]:
    """Group each family's seeds: as they were if interrupted, else to keep every worker busy."""
    stacks = [[job] for job in jobs if job.seed is None]
    runs = [job for job in jobs if job.seed is not None]
    for stamp in dict.fromkeys(job.stamp for job in runs):
        left = {job.seed: job for job in runs if job.stamp == stamp}
        first = next(iter(left.values()))
        for seeds in store.interrupted(first):
            if left.keys() >= set(seeds):
                stacks.append([left.pop(seed) for seed in seeds])
        fitting = max(1, int(STACK_BYTES * (8 if gpu else 1) // bytes_per_run(**first.settings)))
        most = min(32 if gpu else 8, fitting, math.ceil(len(runs) / workers))
        rest, count = list(left.values()), math.ceil(len(left) / most)
        stacks += [rest[start::count] for start in range(count)]
    return stacks


def _submit(submit: Submit, stack: Stack, store: Store, device: str, seconds: float) -> Future:
    job = stack[0]
    if job.seed is None:
        return submit(compute, job.function, job.settings)
    seeds, checkpoint = [one.seed for one in stack], store.read_checkpoint(stack)
    return submit(advance, *job.settings.values(), seeds, device, checkpoint, seconds)


def _compute(
    jobs: list[Job], store: Store, workers: int, cluster: str | None, device: str, seconds: float
) -> dict[Job, xr.Dataset]:
    runs = [job for job in jobs if job.seed is not None]
    gpu = bool(runs) and not cluster and choose_device(device).type == "cuda"
    workers = 1 if gpu else min(workers, len(jobs))
    results: dict[Job, xr.Dataset] = {}
    with pool(workers, cluster) as (submit, capacity):
        waiting = deque(_stacks(jobs, store, capacity(), gpu))
        if runs:
            sizes = [len(s) * bytes_per_run(**s[0].settings) for s in waiting if s[0] in runs]
            require_memory(2 * sum(sorted(sizes)[-capacity() :]), "training, with its checkpoints,")
            if gpu:
                minutes = sum(seconds_per_stack(s[0].settings["training"]) for s in waiting) / 60
                where = "the GPU"
            else:
                minutes = sum(seconds_per_run(**job.settings) for job in runs) / capacity() / 60
                where = f"{capacity()} core(s)"
            store.note(f"Training {len(runs)} run(s): about {minutes:.1f} min on {where}.")
        else:
            store.note(f"Computing {len(jobs)} result(s) on {capacity()} core(s).")
        running: dict[Future, Stack] = {}
        shares = dict.fromkeys(jobs, 0.0)
        layout = "{percentage:3.0f}%|{bar:20}| {elapsed} gone, {remaining} left"
        with tqdm(total=len(jobs), bar_format=layout, delay=5, smoothing=0, miniters=0) as bar:
            while waiting or running:
                while waiting and len(running) < capacity():
                    stack = waiting.popleft()
                    running[_submit(submit, stack, store, device, seconds)] = stack
                future = wait(running, return_when=FIRST_COMPLETED).done.pop()
                stack, outcome = running.pop(future), future.result()
                checkpoint: Checkpoint = {}
                finished = [outcome]
                if stack[0].seed is not None:
                    checkpoint, finished = outcome
                share = 1.0
                if checkpoint:
                    store.write_checkpoint(stack, checkpoint)
                    share = int(checkpoint["done"]) / stack[0].settings["training"].episodes
                    # The last few stacks take turns, so that no core idles at the end.
                    waiting.insert(len(waiting) if len(waiting) < capacity() else 0, stack)
                for job, result in zip(stack, finished, strict=False):
                    failed = "error" in result and bool(result["error"].astype(bool).any())
                    results[job] = result if failed else store.put(job, result)
                if finished and stack[0].seed is not None:
                    store.checkpoint_path(stack).unlink(missing_ok=True)
                shares |= dict.fromkeys(stack, share)
                bar.update(sum(shares.values()) - bar.n)
                del future, outcome, checkpoint
    return results


def results_of(
    jobs: Sequence[Job],
    store: Store,
    workers: int,
    cluster: str | None,
    device: str,
    checkpoint_seconds: float,
) -> tuple[list[xr.Dataset], set[str]]:
    """Each job's result, and the stamps of those that had to be computed."""
    unique = {(job.name, job.stamp): job for job in jobs}
    found = {job: store.find(job) for job in unique.values()}
    missing = [job for job, result in found.items() if result is None]
    with ExitStack() as held:
        # Taking locks in one order means that two commands can never wait for each other.
        for path in sorted({store.lock_path(job) for job in missing}):
            try:
                held.enter_context(FileLock(path).acquire(timeout=0))
            except Timeout:
                store.note(f"Waiting for another command that is computing {path.name}.")
                held.enter_context(FileLock(path))
        found |= {job: store.find(job, quiet=True) for job in missing}
        missing = [job for job in missing if found[job] is None]
        if missing:
            found |= _compute(missing, store, workers, cluster, device, checkpoint_seconds)
    results = [found[unique[job.name, job.stamp]] for job in jobs]
    return [one for one in results if one is not None], {job.stamp for job in missing}
