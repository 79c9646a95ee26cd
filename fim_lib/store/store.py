"""Which stored result belongs to a job, and whether it can still be trusted.

A user's own results, in results/local, are keyed on their settings and on the code that computed
them. Committed ones, in results/<profile>, are keyed on their settings, and code.json there lists
the code. Either kind is sampled again before each use if a user's code took part.
"""

import json
import math
import os
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from pydantic import BaseModel

from fim_lib.io.files import DamagedFileError, atomic, load, save
from fim_lib.report.presenting import note
from fim_lib.store.jobs import Checkpoint, Job, Work, comparison, compute, thinned

SAME_MACHINE, ANY_MACHINE = 1e-5, 2e-3  # How closely a sample must agree, as a share.
SAMPLE_DRAWS = 8


class StaleResultError(RuntimeError):
    """The code that computed a committed result has changed."""


def write_json(path: Path, value: Any) -> None:
    """Replace a JSON file."""
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(value, indent=0) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """A JSON file's mapping. A missing or damaged file has no entries."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError:
        note(f"{path} is damaged, and is ignored.")
        return {}


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return dict(value)
    if isinstance(value, np.ndarray | np.generic) and value.size <= 1000:
        return value.tolist()
    return getattr(value, "__name__", type(value).__name__)


def _settings(work: Work) -> str:
    return json.dumps(work.settings, default=_plain, skipkeys=True)


def _differences(now: dict, then: dict, tolerance: float) -> Iterator[str]:
    for name, old in then.items():
        new = now.get(name, math.nan)
        if not math.isclose(new, old, rel_tol=tolerance, abs_tol=tolerance / 200):
            yield f"its probe gives {name} = {new:.6g}, not {old:.6g}"


def _moved_defaults(now: dict, then: dict) -> Iterator[str]:
    for group in now.keys() & then.keys() & {"system", "training"}:
        for name, old in then[group].items():
            if now[group].get(name, old) != old:
                yield f"{name} is {now[group][name]}, not {old}"


def _repeats(work: Work, stored: xr.Dataset, tolerance: float) -> bool:
    """Whether a user's code still gives a stored result's first draws, or else its probes."""
    if not work.foreign:
        return True
    try:
        if work.function is comparison:
            draws = min(SAMPLE_DRAWS, stored.sizes["draw"])
            sample = compute(comparison, work.settings | {"draws": draws})
            names = ["objective" if "objective" in stored else "energy_efficiency", "feasible"]
            if tolerance == SAME_MACHINE:  # Elsewhere these may trade off near an optimum.
                names += ["sum_rate", "total_power"]
            first = stored[names].isel(draw=slice(draws))
            xr.testing.assert_allclose(sample[names], first, rtol=tolerance, atol=1e-12)
            return True
        probes = stored.attrs.get("probes") or [stored.attrs["probe"]]
        return all(one and not any(_differences(work.probed, one, tolerance)) for one in probes)
    except Exception:  # If the code itself fails, computing the result will show where.
        return False


def _small(job: Job, result: xr.Dataset) -> xr.Dataset:
    """A result as it is committed, without what no figure needs or `Study.sweep` derives."""
    if job.seed is not None:
        fixed = job.work.settings["training"].protocol == "fixed"
        result = thinned(result).drop_vars(["weights"] * fixed, errors="ignore")
    elif job.work.function is comparison:
        repeated = ["objective"] * (job.work.settings["system"].goal.label == "EE")
        result = result.drop_vars(["feasible_energy_efficiency", "feasible_objective", *repeated])
        for name in [name for name in result if result[name].dtype == float]:
            result[name] = result[name].astype(np.float32).astype(float)  # This halves the file.
    return result.assign_attrs(probe=job.work.probed)


def read_result(path: Path) -> xr.Dataset | None:
    """A stored result, whole, unless it is missing or damaged."""
    try:
        return load(path)
    except FileNotFoundError:
        return None
    except DamagedFileError as error:
        note(f"{error}; recomputing it.")
        return None


class Store:
    """The results of one profile.

    `make` sets FIM_MODE to "refresh" (recompute stale committed results), "reproduce" (use no
    earlier result) or "accept". Each gathers what it uses in `staging`, for `publish`. FIM_ACCEPT
    lists the kinds of result that the library's edits are said to leave unchanged, or is "all".
    """

    def __init__(self, committed: Path, local: Path, recompute: bool = False) -> None:
        self.mode, self.accept = os.getenv("FIM_MODE"), os.getenv("FIM_ACCEPT", "").split()
        self.committed, self.staging = committed, local / f"staging-{committed.name}"
        self.local = local / f"reproduce-{committed.name}" if self.mode == "reproduce" else local
        self.recompute, self._computed = recompute, set[Path]()
        groups = read_json(committed / "code.json").get("groups", [])
        self._code = {name: group["code"] for group in groups for name in group["results"]}

    def find(self, job: Job) -> xr.Dataset | None:
        """The job's result, if one is stored and sound."""
        work, path = job.work, self.committed / f"{job.name}.nc"
        if not work.storable or (self.recompute and self.path(job) not in self._computed):
            return None
        own = read_result(self.path(job))
        if own is not None and _repeats(work, own, SAME_MACHINE):
            return self._stage(job, own)
        result = None if self.mode == "reproduce" or own is not None else read_result(path)
        if result is None:
            return None
        then = self._code.get(job.name, {})
        if changed := sorted({name for name, _ in then.items() ^ work.code.items()}):
            if {"all", work.kind}.isdisjoint(self.accept):
                if self.mode == "refresh":
                    return None
                raise StaleResultError(
                    f"{path} is stale: {', '.join(changed)} changed in fim_lib. "
                    f"`make refresh PROFILE={self.committed.name}` recomputes it. If the edit "
                    f"changes no result, `make accept PROFILE={self.committed.name}` keeps it."
                )
            self._check_unchanged(work, path, result)
        return self._stage(job, result, new=False) if _repeats(work, result, ANY_MACHINE) else None

    def put(self, job: Job, result: xr.Dataset) -> xr.Dataset:
        """Keep a result, and return it as it will be read later."""
        if not job.work.storable:
            return result
        save(result.assign_attrs(settings=_settings(job.work)), self.path(job))
        self._computed.add(self.path(job))
        return self._stage(job, load(self.path(job)))

    def path(self, job: Job) -> Path:
        """Where the user's own result of a job is kept."""
        return self.local / f"{job.name}-{job.work.stamp}.nc"

    def checkpoint_path(self, stack: Sequence[Job]) -> Path:
        """Where a stack of one family's seeds keeps its state."""
        work, seeds = stack[0].work, "_".join(str(job.seed) for job in stack)
        return self.local / "checkpoints" / f"{work.family}-{work.stamp}" / f"{seeds}.npz"

    def interrupted(self, work: Work) -> Iterator[list[Job]]:
        """The stacks of a curve that have a checkpoint of today's code. Others are deleted."""
        for path in list(self.checkpoint_path([Job(work)]).parent.glob("*.npz")):
            state = None if self.recompute or ".partial" in path.name else read_checkpoint(path)
            probes = xr.Dataset(attrs={"probes": json.loads(str(state["probes"]))} if state else {})
            if state and _repeats(work, probes, SAME_MACHINE):
                yield [Job(work, int(seed)) for seed in path.stem.split("_")]
            else:
                path.unlink()

    def publish(self) -> None:
        """Make the staged results the committed ones. Unused ones move to local/replaced."""
        groups: dict[str, list[str]] = {}
        for entry in sorted(self.staging.glob("*.json")):
            groups.setdefault(entry.read_text(), []).append(entry.stem)
        for old in self.committed.glob("*.nc"):
            if not (self.staging / f"{old.stem}.json").exists():
                (self.staging.parent / "replaced").mkdir(parents=True, exist_ok=True)
                shutil.move(old, self.staging.parent / "replaced" / old.name)
        for new in self.staging.glob("[!.]*.nc"):
            with atomic(self.committed / new.name) as scratch:
                shutil.copyfile(new, scratch)
        listed = [{"code": json.loads(code), "results": names} for code, names in groups.items()]
        write_json(self.committed / "code.json", {"groups": listed})
        shutil.rmtree(self.staging, ignore_errors=True)
        if self.mode == "reproduce":  # Its full results join the user's own.
            for full in self.local.glob("*.nc"):
                full.replace(self.local.parent / full.name)
            shutil.rmtree(self.local, ignore_errors=True)

    def _check_unchanged(self, work: Work, path: Path, result: xr.Dataset) -> None:
        kept = self.local / "probes" / f"{work.family}-{work.stamp}.json"  # for other notebooks
        if work.foreign or not (now := read_json(kept)):
            write_json(kept, now := work.probed)
        settings = json.loads(_settings(work)), json.loads(result.attrs["settings"])
        probed = _differences(now, result.attrs["probe"], ANY_MACHINE)
        for difference in [*_moved_defaults(*settings), *probed]:
            raise StaleResultError(
                f"the edit does change {path}: {difference}. Use `make refresh "
                f"PROFILE={self.committed.name}`, without {work.kind} in ACCEPT."
            )

    def _stage(self, job: Job, result: xr.Dataset, new: bool = True) -> xr.Dataset:
        if self.mode:
            if new:
                result = _small(job, result)  # The figures are those that a clone will draw.
                save(result, self.staging / f"{job.name}.nc")
            write_json(self.staging / f"{job.name}.json", job.work.code)
        return result


def read_checkpoint(path: Path) -> Checkpoint | None:
    """A stack's last state. The zip format's checksums show any damage."""
    if not path.exists():
        return None
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            return dict(arrays)
    except (zipfile.BadZipFile, ValueError, EOFError, OSError, NotImplementedError) as error:
        note(f"{path} is damaged ({error}); training those runs from the start.")
        return None


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Replace a stack's last state."""
    with atomic(path) as scratch:
        np.savez(scratch, **checkpoint)  # type: ignore[arg-type]
