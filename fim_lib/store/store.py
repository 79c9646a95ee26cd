"""Which stored result belongs to a job, and whether it can still be trusted.

A user's own results, in results/local, have a file each, keyed on their settings and on the code
that computed them. Committed ones, in results/<profile>, are packed in one dataset for each figure
or table. They are keyed on their settings, and index.json there lists their files and their code.
Either kind is sampled again before each use if a user's code took part.
"""

import json
import math
import os
import shutil
import zipfile
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from pydantic import BaseModel

from fim_lib.io.files import DamagedFileError, atomic, load, save, write
from fim_lib.model.system import maximises_efficiency
from fim_lib.report.presenting import note
from fim_lib.store.jobs import Checkpoint, Job, Work, comparison, compute, thinned
from fim_lib.store.ledger import Entry, Ledger
from fim_lib.store.packing import Row, pack, unpack

SAME_MACHINE, ANY_MACHINE = 1e-5, 2e-3  # How closely a sample must agree, as a share.
SAMPLE_DRAWS = 8
CURVE_BITS = 11  # of a committed curve's mantissa, which leaves it within 0.025%
POLICIES = "policies"  # The dataset of every committed policy, which figures do not repeat.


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


def rounded(run: xr.Dataset) -> xr.Dataset:
    """A run whose curves keep CURVE_BITS, so that they compress. Its scores stay exact."""
    curves = {}
    for name, curve in run.data_vars.variables.items():
        if "episode" in curve.dims and curve.dtype.kind == "f":
            fraction, exponent = np.frexp(curve.values)
            kept = np.round(np.ldexp(fraction, CURVE_BITS + 1))
            curves[name] = curve.copy(data=np.ldexp(kept, exponent - CURVE_BITS - 1))
    return run.assign(curves)


def _small(job: Job, result: xr.Dataset) -> xr.Dataset:
    """A result as it is committed, without what no figure needs or `Study.sweep` derives."""
    if job.seed is not None:
        fixed = job.work.settings["training"].protocol == "fixed"
        result = rounded(thinned(result)).drop_vars(["weights"] * fixed, errors="ignore")
    elif job.work.function is comparison:
        repeated = ["objective"] * maximises_efficiency(job.work.settings["system"])
        result = result.drop_vars(["feasible_objective", *repeated])
        for name in [name for name in result if result[name].dtype == float]:
            result[name] = result[name].astype(np.float32).astype(float)  # This halves the file.
    return result.assign_attrs(probe=job.work.probed)


@cache
def _ledger(_staging: Path, notebook: str) -> Ledger:
    return Ledger(notebook)


def read_result(path: Path) -> xr.Dataset | None:
    """A stored result, whole, unless it is missing or damaged."""
    try:
        return load(path)
    except FileNotFoundError:
        return None
    except DamagedFileError as error:
        note(f"{error}; recomputing what only it held.")
        return None


def _rows(entries: Sequence[Entry]) -> list[Row]:
    """One dataset's rows, without the calls that only asked for its results again."""
    rows: list[Row] = []
    for call in (call for entry in entries for call in entry["calls"]):
        held = {name for row in rows for name in row["cells"]}
        rows += call if any(row["cells"].keys() - held for row in call) else []
    return rows


class Store:
    """The results of one profile.

    `make` sets FIM_MODE to "refresh" (recompute stale committed results), "reproduce" (use no
    earlier result) or "accept". Each gathers what it uses in `staging`, for `publish`. FIM_ACCEPT
    lists the kinds of result that the library's edits are said to leave unchanged, or is "all".
    FIM_NOTEBOOK is the notebook that `make` is running.
    """

    def __init__(self, committed: Path, local: Path, recompute: bool = False) -> None:
        self.mode, self.accept = os.getenv("FIM_MODE"), os.getenv("FIM_ACCEPT", "").split()
        self.committed, self.staging = committed, local / f"staging-{committed.name}"
        self.local = local / f"reproduce-{committed.name}" if self.mode == "reproduce" else local
        self.recompute, self._computed = recompute, set[Path]()
        self.notebook = os.getenv("FIM_NOTEBOOK")
        self._files: dict[str, xr.Dataset | None] = {}

    @cached_property
    def _index(self) -> dict[str, tuple[dict[str, str], list[str]]]:
        """Each committed result's code, and the datasets that hold it."""
        groups = read_json(self.committed / "index.json").get("groups", [])
        return {
            name: (group["code"], files.split("/"))
            for group in groups
            for name, files in group["results"].items()
        }

    def find(self, job: Job) -> xr.Dataset | None:
        """The job's result, if one is stored and sound."""
        work = job.work
        if not work.storable or (self.recompute and self.path(job) not in self._computed):
            return None
        then, files = self._index.get(job.name, ({}, []))
        usable = self.mode != "reproduce" and not self.recompute
        if self.notebook and usable and then == work.code:  # `make` draws what a clone would.
            result, usable = self._read(job.name), False
            if result is not None and _repeats(work, result, ANY_MACHINE):
                return self._stage(job, result, new=False)
        own = read_result(self.path(job))
        if own is not None and _repeats(work, own, SAME_MACHINE):
            return self._stage(job, own)
        result = self._read(job.name) if usable and own is None else None
        if result is None:
            return None
        if changed := sorted({name for name, _ in then.items() ^ work.code.items()}):
            what = f"{work.label} ({work.kind}) in {self.committed / files[0]}.nc"
            if {"all", work.kind}.isdisjoint(self.accept):
                if self.mode == "refresh":
                    return None
                raise StaleResultError(
                    f"{what} is stale: {', '.join(changed)} changed in fim_lib. "
                    f"`make refresh PROFILE={self.committed.name}` recomputes it. If the edit "
                    f"changes no result, `make accept PROFILE={self.committed.name}` keeps it."
                )
            self._check_unchanged(work, what, result)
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

    def enter(self, rows: list[Row]) -> None:
        """Note the results of one call of a `Study`, for the next figure or table."""
        if (self.mode or self.notebook) and (rows := [row for row in rows if row["cells"]]):
            self._ledger().pending.append(rows)
            self._stage_ledger()

    def claim(self, name: str | None, title: str) -> str | None:
        """Note that a figure or table is shown. Returns the name of its dataset, if it has one."""
        dataset = self._ledger().claim(name, title)
        self._stage_ledger()
        return dataset

    def publish(self) -> None:
        """Make the staged results the committed ones. Unused files move to local/replaced."""
        entries: dict[str, list[Entry]] = {}
        for ledger in sorted(self.staging.glob("notebooks/**/*.json")):
            for name, entry in read_json(ledger)["entries"]:
                entries.setdefault(name, []).append(entry)
        rows = {file: _rows(each) for file, each in sorted(entries.items())}
        results, policies = self._gather(rows)
        if policies:
            rows[POLICIES] = rows.get(POLICIES, []) + policies
        groups: dict[str, dict[str, list[str]]] = {}
        for file in rows:
            about = {
                key: " ".join(dict.fromkeys(one[key] for one in entries.get(file, []) if one[key]))
                for key in ("title", "notebook")
            }
            packed = pack(rows[file], results)
            packed.attrs = {key: text for key, text in about.items() if text} | packed.attrs
            write(packed, self.staging / "datasets" / f"{file}.nc")
            for name in packed["result"].values.tolist():
                code = (self.staging / f"{name.removesuffix('-policy')}.json").read_text()
                groups.setdefault(code, {}).setdefault(name, []).append(file)
        for old in self.committed.glob("*.nc"):
            if old.stem not in rows:
                (self.staging.parent / "replaced").mkdir(parents=True, exist_ok=True)
                shutil.move(old, self.staging.parent / "replaced" / old.name)
        for file in rows:
            with atomic(self.committed / f"{file}.nc") as scratch:
                shutil.copyfile(self.staging / "datasets" / f"{file}.nc", scratch)
        listed = [
            {"code": json.loads(code), "results": {k: "/".join(held[k]) for k in sorted(held)}}
            for code, held in sorted(groups.items())
        ]
        write_json(self.committed / "index.json", {"groups": listed})
        _ledger.cache_clear()
        shutil.rmtree(self.staging, ignore_errors=True)
        if self.mode == "reproduce":  # Its full results join the user's own.
            for full in self.local.glob("*.nc"):
                full.replace(self.local.parent / full.name)
            shutil.rmtree(self.local, ignore_errors=True)

    def _gather(self, rows: dict[str, list[Row]]) -> tuple[dict[str, xr.Dataset], list[Row]]:
        """Each result of these datasets by name, and rows for the policies, which are set apart."""
        results: dict[str, xr.Dataset] = {}
        policies = []
        for file, row in ((file, row) for file, each in rows.items() for row in each):
            for name in [name for name in row["cells"] if name not in results]:
                staged = self.staging / f"{name}.nc"
                if (result := load(staged) if staged.exists() else self._read(name)) is None:
                    raise DamagedFileError(f"{self.committed} has lost {name}; run this again")
                if row["group"] == "run" and "weights" in result:
                    results[f"{name}-policy"] = result[["weights"]]
                    result = result.drop_vars("weights")
                    label, cells = f"{file}: {row['label']}", {f"{name}-policy": row["cells"][name]}
                    policies.append(row | {"group": "policy", "label": label, "cells": cells})
                results[name] = result
        return results, policies

    def _read(self, name: str) -> xr.Dataset | None:
        """A committed result, with its policy. Any sound copy serves, and all are checked."""
        files = self._index[name][1] if name in self._index else []
        for file in files:
            if file not in self._files:
                self._files[file] = read_result(self.committed / f"{file}.nc")
        copies = (unpack(one, name) for one in map(self._files.get, files) if one is not None)
        result = next((copy for copy in copies if copy is not None), None)
        if result is None or f"{name}-policy" not in self._index:
            return result
        policy = self._read(f"{name}-policy")
        return None if policy is None else result.assign(weights=policy.variables["weights"])

    def _ledger(self) -> Ledger:
        return _ledger(self.staging, self.notebook or "results")

    def _stage_ledger(self) -> None:
        if self.mode:
            path = self.staging / "notebooks" / f"{self._ledger().notebook}.json"
            write_json(path, {"entries": self._ledger().entries()})

    def _check_unchanged(self, work: Work, what: str, result: xr.Dataset) -> None:
        kept = self.local / "probes" / f"{work.family}-{work.stamp}.json"  # for other notebooks
        if work.foreign or not (now := read_json(kept)):
            write_json(kept, now := work.probed)
        settings = json.loads(_settings(work)), json.loads(result.attrs["settings"])
        probed = _differences(now, result.attrs["probe"], ANY_MACHINE)
        for difference in [*_moved_defaults(*settings), *probed]:
            raise StaleResultError(
                f"the edit does change {what}: {difference}. Use `make refresh "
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
