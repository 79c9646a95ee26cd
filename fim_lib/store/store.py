"""Which stored result belongs to a job, and whether it can still be trusted.

A user's own results, in results/local, are keyed on their settings and on all the source that
computed them. Committed ones, in results/<profile>, are keyed on their settings and carry a probe.
"""

import json
import math
import shutil
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from pydantic import BaseModel

from fim_lib.io.files import DamagedFileError, atomic, load, save
from fim_lib.store.jobs import Checkpoint, Job, probe_values, thinned

PROBE_TOLERANCE = {"rel_tol": 2e-3, "abs_tol": 1e-5}
CHECKED = "checked.json"  # For each committed result, the code under which its probe last passed.


class StaleResultError(RuntimeError):
    """The code no longer computes what a committed result holds."""


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump()
    if isinstance(value, np.ndarray | np.generic) and value.size <= 1000:
        return value.tolist()
    return getattr(value, "__name__", type(value).__name__)


class Store:
    """`mode` is "" (stop at a stale committed result), "refresh" (recompute it) or "reproduce"
    (use no earlier result). The last two gather what they use in `staging`, for `publish`."""

    def __init__(
        self, committed: Path, local: Path, mode: str, note: Callable[[str], None]
    ) -> None:
        self.committed, self.mode, self.note = committed, mode, note
        self.staging = local / f"staging-{committed.name}"
        self.local = local / f"reproduce-{committed.name}" if mode == "reproduce" else local
        self._probes: dict[str, dict[str, float]] = {}
        listed = committed / CHECKED
        try:
            self._checked = json.loads(listed.read_bytes()) if listed.exists() else {}
        except ValueError:
            note(f"{listed} is damaged; checking every committed result by its probe.")
            self._checked = {}

    def find(self, job: Job, quiet: bool = False) -> xr.Dataset | None:
        """The job's result, if one is stored and sound."""
        own = self._read(self._path(job), quiet)
        if own is not None:
            return self._stage(job, own)
        path = self.committed / f"{job.name}.nc"
        result = None if self.mode == "reproduce" else self._read(path, quiet)
        if result is None:
            return None
        passed = self.local / "probes" / f"{job.name}-{job.stamp}-{result.attrs['stamp']}"
        if self._checked.get(job.name) != job.stamp and not passed.exists():
            if difference := self._difference(job, result.attrs["probe"]):
                if self.mode:
                    return None
                raise StaleResultError(
                    f"{path} is stale: a short probe of the same computation gives {difference}. "
                    f"`make refresh PROFILE={self.committed.name}` recomputes the stale results, "
                    "and `make reproduce` all of them."
                )
            passed.parent.mkdir(parents=True, exist_ok=True)
            passed.touch()
        return self._stage(job, result, path)

    def put(self, job: Job, result: xr.Dataset) -> xr.Dataset:
        """Keep a result, and return it as it will be read later."""
        settings = json.dumps(job.settings, default=_plain, skipkeys=True)
        save(result.assign_attrs(settings=settings, stamp=job.stamp), self._path(job))
        return self._stage(job, load(self._path(job)))

    def lock_path(self, job: Job) -> Path:
        """Whoever holds this file's lock may compute the job, for any seeds."""
        return self.local / "locks" / f"{job.family}-{job.stamp}"

    def checkpoint_path(self, stack: Sequence[Job]) -> Path:
        """Where a stack of one family's seeds keeps its state."""
        seeds = "_".join(str(job.seed) for job in stack)
        return self.local / "checkpoints" / f"{stack[0].family}-{stack[0].stamp}" / f"{seeds}.npz"

    def interrupted(self, job: Job) -> list[list[int]]:
        """The seeds of each stack of this job's family that has a checkpoint."""
        folder = self.checkpoint_path([job]).parent
        for abandoned in folder.glob(".*.partial.npz"):
            abandoned.unlink()
        return [[int(seed) for seed in path.stem.split("_")] for path in folder.glob("[0-9]*.npz")]

    def read_checkpoint(self, stack: Sequence[Job]) -> Checkpoint | None:
        """A stack's last state. The zip format's checksums show any damage."""
        path = self.checkpoint_path(stack)
        if not path.exists():
            return None
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                return dict(arrays)
        except (zipfile.BadZipFile, ValueError, EOFError, OSError, NotImplementedError) as error:
            self.note(f"{path} is damaged ({error}); training those runs from the start.")
            return None

    def write_checkpoint(self, stack: Sequence[Job], checkpoint: Checkpoint) -> None:
        """Replace a stack's last state."""
        with atomic(self.checkpoint_path(stack)) as scratch:
            np.savez(scratch, allow_pickle=False, **checkpoint)

    def publish(self) -> None:
        """Make the staged results the committed ones. Unused ones move to local/replaced."""
        stamps = {path.stem: path.read_text() for path in sorted(self.staging.glob("*.stamp"))}
        self.committed.mkdir(parents=True, exist_ok=True)
        replaced = self.staging.parent / "replaced"
        for old in self.committed.glob("*.nc"):
            if old.stem not in stamps:
                replaced.mkdir(exist_ok=True)
                shutil.move(old, replaced / old.name)
        for name in stamps:
            with atomic(self.committed / f"{name}.nc") as scratch:
                shutil.copyfile(self.staging / f"{name}.nc", scratch)
        with atomic(self.committed / CHECKED) as scratch:
            scratch.write_text(json.dumps(stamps, indent=0) + "\n")
        shutil.rmtree(self.staging, ignore_errors=True)
        if self.mode == "reproduce":  # Its full results join the user's own.
            for full in self.local.glob("*.nc"):
                full.replace(self.local.parent / full.name)
            shutil.rmtree(self.local, ignore_errors=True)

    def _path(self, job: Job) -> Path:
        return self.local / f"{job.name}-{job.stamp}.nc"

    def _read(self, path: Path, quiet: bool) -> xr.Dataset | None:
        try:
            return load(path)
        except FileNotFoundError:
            return None
        except DamagedFileError as error:
            if not quiet:
                self.note(f"{error}; recomputing it.")
            return None

    def _probe(self, job: Job) -> dict[str, float]:
        if job.stamp not in self._probes:
            self._probes[job.stamp] = probe_values(job)
        return self._probes[job.stamp]

    def _difference(self, job: Job, stored: dict[str, float]) -> str | None:
        now = self._probe(job)
        for name, then in stored.items():
            if not math.isclose(now.get(name, math.nan), then, **PROBE_TOLERANCE):
                return f"{name} = {now.get(name, math.nan):.6g}, not {then:.6g}"
        return None

    def _stage(self, job: Job, result: xr.Dataset, committed: Path | None = None) -> xr.Dataset:
        stamp, staged = self.staging / f"{job.name}.stamp", self.staging / f"{job.name}.nc"
        if not self.mode or (stamp.exists() and stamp.read_text() == job.stamp):
            return result
        if committed:
            with atomic(staged) as scratch:
                shutil.copyfile(committed, scratch)
        else:
            small = result if job.seed is None else thinned(result)
            if job.seed is not None and job.settings["training"].protocol == "fixed":
                small = small.drop_vars("weights")  # A policy for one draw serves no figure.
            save(small.assign_attrs(probe=self._probe(job)), staged)
        with atomic(stamp) as scratch:
            scratch.write_text(job.stamp)
        return result
