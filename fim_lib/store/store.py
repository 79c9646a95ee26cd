"""Which file holds a result, and whether the code that computed it is still today's.

results/local has a file for each result. results/<profile> has the named datasets, whose attribute
`key` lists their results and their code. A call may take a result from any of them.
"""

import json
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import xarray as xr

from fim_lib.analysis.joining import part
from fim_lib.io.files import DamagedFileError, atomic, load, save, write
from fim_lib.learning.runs import Checkpoint
from fim_lib.store.code import digest
from fim_lib.store.keys import Job
from fim_lib.store.progress import note

PUBLISHED = "paper"  # This profile takes hours, so an edit to the library stops it, and asks.
Stack = tuple[Job, ...]  # One job, or the seeds of a curve that train side by side.


class StaleResultError(RuntimeError):
    """What computed a named dataset has changed."""

    def __init__(self, path: Path, changed: list[str]) -> None:
        super().__init__(
            f"{path} is stale: {', '.join(changed)} changed. `make refresh "
            f"PROFILE={path.parent.name}` or Study(recompute=True) computes it again. If the edit "
            f"changes no result, `make accept PROFILE={path.parent.name}` keeps it."
        )


def read(path: Path) -> xr.Dataset | None:
    """A stored dataset, unless it is missing or damaged."""
    try:
        return load(path) if path.exists() else None
    except DamagedFileError as error:
        note(f"{error}; computing what it held again.")
        return None


def key_of(path: Path) -> dict[str, Any]:
    """A named dataset's key, which lists nothing if the file is missing, damaged or not ours."""
    with suppress(OSError, KeyError, ValueError, RuntimeError), h5py.File(path) as file:
        return json.loads(file.attrs["key"])
    return {"call": None, "code": {}, "results": {}}


def edits(key: dict[str, Any], code: dict[str, str]) -> list[str]:
    """The parts of today's `code` that differ from those in a key."""
    return [name for name in code if code[name] != key["code"].get(name)]


def result_in(dataset: xr.Dataset, job: Job, accepted: Sequence[str] = ()) -> xr.Dataset:
    """A job's part of a named dataset, which records any edits that are `accepted` for it."""
    places = json.loads(dataset.attrs["key"])["results"]
    about = {name: x for name, x in dataset.attrs.items() if name not in ("key", "settings")}
    about["seconds"] /= len(places)
    if accepted:
        about["accepted"] = "; ".join(filter(None, [about.get("accepted"), *accepted]))
    return part(dataset, places[job.name]).drop_attrs(deep=False).assign_attrs(about)


class Store:
    """What one call may reuse. Its `name` is written in the first of the `named` folders.

    `make` sets FIM_MODE, and FIM_ACCEPT to the kinds of result that edits leave unchanged, or "all".
    """

    def __init__(self, named: list[Path], local: Path, name: str | None, recompute: bool) -> None:
        self.mode, self.accept = os.getenv("FIM_MODE"), os.getenv("FIM_ACCEPT", "").split()
        self.local = local / "reproduce" if self.mode == "reproduce" else local
        self.replaced, self.recompute, self.read = local / "replaced", recompute, cache(read)
        self.own = [folder / f"{name}.nc" for folder in named if name]
        others = [file for one in [*named, self.replaced] for file in sorted(one.glob("*.nc"))]
        usable = [] if recompute or self.mode == "reproduce" else self.own + others
        self.keys = {file: key_of(file) for file in usable}
        self.paused: set[Stack] = set()  # Those that have a checkpoint.

    def path(self, job: Job) -> Path:
        """Where a job's own file is."""
        return self.local / f"{job.name}-{digest(job.work.code)}.nc"

    def find(self, job: Job, policy: bool) -> xr.Dataset | None:
        """A job's result. Only a named call takes a run with its `policy` from a named dataset."""
        if self.recompute or not job.work.kept:
            return None
        if (result := read(self.path(job))) is not None:
            return result
        holders = [file for file in self.keys if job.name in self.keys[file]["results"]]
        changed = {file: edits(self.keys[file], job.work.code) for file in holders}
        accepted = "all" in self.accept or job.work.kind in self.accept
        for file in sorted(holders, key=lambda file: bool(changed[file])):
            own, stale = file in self.own, changed[file] not in ([], ["notebook"])
            if not changed[file] or (own and accepted):
                dataset = self.read(file)
                has_policy = dataset is not None and self.own and "parameter" in dataset.dims
                if dataset is not None and (has_policy or not policy):
                    return result_in(dataset, job, changed[file])
            elif own and stale and file.parent.name == PUBLISHED and not self.mode:
                raise StaleResultError(file, changed[file])
        return None

    def put(self, stack: Stack, results: list[xr.Dataset]) -> dict[str, xr.Dataset]:
        """Keep a stack's results in place of its checkpoint. Returns them by name."""
        for job, result in zip(stack, results, strict=True):
            if job.work.kept:
                save(result, self.path(job))
        self._checkpoint_path(stack).unlink(missing_ok=True)
        self.paused.discard(stack)
        return {job.name: result for job, result in zip(stack, results, strict=True)}

    def _checkpoint_path(self, stack: Stack) -> Path:
        curve = self.path(Job(stack[0].work)).stem
        return self.local / "checkpoints" / curve / f"{'_'.join(str(j.seed) for j in stack)}.npz"

    def interrupted(self, runs: list[Job]) -> list[Stack]:
        """The stacks among one curve's runs that have a checkpoint."""
        files = self._checkpoint_path((runs[0],)).parent.glob("[0-9]*.npz")
        stacks = [tuple(Job(runs[0].work, int(s)) for s in file.stem.split("_")) for file in files]
        if stacks := [stack for stack in stacks if set(stack) <= set(runs) and not self.recompute]:
            note(f"Resuming {runs[0].work.label} from its checkpoint.")
        self.paused.update(stacks)
        return stacks

    def checkpoint(self, stack: Stack) -> Checkpoint:
        """A stack's last state, or an empty one. The zip format's checksums show any damage."""
        if stack in self.paused:
            try:
                with (path := self._checkpoint_path(stack)).open("rb") as file:
                    return dict(np.load(file, allow_pickle=False))
            except Exception as error:  # zipfile has no one error for a file that it cannot read.
                note(f"{path} is damaged ({error}); training those runs from the start.")
                self.paused.discard(stack)
        return {}

    def keep_checkpoint(self, stack: Stack, state: Checkpoint) -> None:
        """Replace a stack's last state."""
        with atomic(self._checkpoint_path(stack)) as scratch:
            np.savez(scratch, **state)  # type: ignore[arg-type]
        self.paused.add(stack)

    def current(self, key: dict[str, Any]) -> xr.Dataset | None:
        """The named dataset, if it is that of the call and the code in `key`."""
        file = next(filter(Path.exists, self.own), None)
        if file in self.keys and (dataset := self.read(file)) is not None:
            then = self.keys[file]
            if then["call"] == key["call"] and not edits(then, key["code"]):
                return dataset
        return None

    def keep(self, dataset: xr.Dataset) -> xr.Dataset:
        """Write the named dataset. One that it replaces is set aside, and can still serve."""
        if (path := self.own[0]).exists():
            version = digest([(key := key_of(path))["call"] or path.read_bytes(), key["code"]])
            with atomic(self.replaced / f"{path.stem}-{version}.nc") as scratch:
                shutil.copyfile(path, scratch)
        write(dataset, path)
        return load(path)
