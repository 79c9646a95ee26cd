"""What `make figures` runs: check the parameters, execute the notebooks, render the report."""

import os
import re
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import nbformat
import yaml

from fim_lib.io.files import atomic
from fim_lib.model.settings import Settings, refuse_unknown
from fim_lib.profile import find_profile
from fim_lib.report import rendering
from fim_lib.report.notebooks import Kernel, code_digest, parameters_of, store_outputs
from fim_lib.store.code import digest
from fim_lib.store.progress import on_interrupt
from fim_lib.study import Study

# Or glibc hands freed tensors back to the system, and each update asks for them again.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


class Contents(Settings):
    """notebooks/contents.yaml. Each entry is a notebook or a folder, as a path from there."""

    title: str = "Report"
    order: tuple[str, ...] = ()  # The notebooks that it leaves out come last.
    left_out: tuple[str, ...] = ()
    lessons: tuple[str, ...] = ()  # Their stored outputs stand until they are edited.


def find_notebooks(folder: Path) -> tuple[Contents, list[str]]:
    """The contents, and the notebooks in `folder` in their order."""
    file = folder / "contents.yaml"
    contents = Contents(**yaml.safe_load(file.read_bytes()) if file.exists() else {})
    places = {}
    for path in sorted(path.relative_to(folder) for path in folder.rglob("*.ipynb")):
        if not any(part.startswith(".") or part in contents.left_out for part in path.parts):
            listed = [x for x in (path.as_posix(), path.parts[0]) if x in contents.order]
            places[path.as_posix()] = contents.order.index(listed[0]) if listed else sys.maxsize
    return contents, sorted(places, key=places.__getitem__)


def execute(kernels: dict[str, Kernel], how: dict[str, dict[str, Any]], at_once: int) -> None:
    """Run notebooks side by side. After Ctrl-C or a failure, each saves its work and stops."""
    stopping, busy = threading.Event(), dict[str, Any]()

    def one(name: str) -> None:
        def next_cell(**_: Any) -> None:
            if stopping.is_set():
                raise KeyboardInterrupt
            busy[name] = kernels[name].km.provisioner.pid  # type: ignore[union-attr]

        if not stopping.is_set():
            print(f"{name} ...", flush=True)
            start, kernels[name].on_cell_start = time.monotonic(), next_cell
            kernels[name].on_cell_executed = lambda **_: busy.pop(name)
            kernels[name].execute(**how[name])
            print(f"{name} took {time.monotonic() - start:.0f} s", flush=True)

    def stop(*_: Any) -> None:
        stopping.set()
        for pid in list(busy.values()):
            os.kill(pid, signal.SIGINT)

    with on_interrupt(stop), ThreadPoolExecutor(at_once) as threads:
        futures = {name: threads.submit(one, name) for name in kernels}
        done = wait(futures.values(), return_when=FIRST_EXCEPTION).done
        failed = [name for name in kernels if futures[name] in done and futures[name].exception()]
        if failed := [] if stopping.is_set() else failed:
            stop()
    for name in failed:
        said = re.sub(r"\x1b\[[\d;]*m", "", str(futures[name].exception()))  # No colours.
        raise ValueError(f"{name} failed. {said}")
    if stopping.is_set():
        lines = {name: getattr(futures[name].exception(), "evalue", "") for name in kernels}
        saved = [
            f"{line} ({name})" for name, line in lines.items() if line.startswith("Interrupted")
        ]
        sys.exit(" ".join(saved) or "Interrupted while no result was being computed.")


def run(profile: str, mode: str = "") -> None:
    """Make every figure and the report. `mode` is the store's: accept, refresh or reproduce."""
    start, path, study = time.monotonic(), find_profile(profile), Study(profile)
    folder, given = study.root / "notebooks", study.profile.notebooks
    contents, names = find_notebooks(folder)
    stems = {name: Path(name).stem.lower() for name in names}
    refuse_unknown(given, stems.values(), "notebook")
    kernels = {
        n: Kernel(folder / n, parameters_of(folder / n, path, given.get(stems[n], {})))
        for n in names
    }
    codes = {name: code_digest(folder / name, folder / "common") for name in names}
    stamps = {n: digest([codes[n], given.get(stems[n]), study.profile_digest]) for n in names}
    published = study.name == Study.DEFAULT_PROFILE
    if published and mode in ("", "accept"):
        fresh = [
            n
            for n in contents.lessons
            if n in names and kernels[n].nb.metadata.get("outputs_of") == stamps[n]
        ]
        kernels = {name: kernels[name] for name in names if name not in fresh}
    print(f"Profile {study.name}: {len(kernels)} notebooks. From nothing: {study.profile.cost}.")

    reports = study.output / "reports" if published else study.reports
    shared = {"FIM_MODE": mode, "FIM_FIGURES": str(reports / "figures"), **KEEP_MEMORY}
    shared["FIM_TERMINAL"] = "1" * sys.stderr.isatty()  # A kernel cannot tell where its notes go.
    at_once = min(study.workers, 8 if study.profile.one_core_per_notebook else 2)
    if mode or study.profile.one_core_per_notebook:
        share = 1 if study.profile.one_core_per_notebook else study.workers // at_once
        shared |= dict.fromkeys(["FIM_WORKERS", "OMP_NUM_THREADS"], str(share))
    with tempfile.TemporaryDirectory() as shared["FIM_NAMES"]:
        own = {name: {"FIM_NOTEBOOK": name, "FIM_NOTEBOOK_CODE": codes[name]} for name in names}
        how = {n: {"cwd": (folder / n).parent, "env": os.environ | shared | own[n]} for n in names}
        # A notebook that opens a dataset by its name waits for those that compute.
        last = {n: any(".open(" in cell.source for cell in kernels[n].nb.cells) for n in kernels}
        for turn in (False, True):
            execute({name: kernels[name] for name in kernels if last[name] == turn}, how, at_once)

    for name, kernel in kernels.items():
        with atomic(study.reports / "notebooks" / name) as scratch:
            nbformat.write(kernel.nb, scratch)
        if published and mode:
            store_outputs(kernel.nb, folder / name, stamps[name])
    for result in study.local.glob("reproduce/*.nc") if mode == "reproduce" else ():
        result.replace(study.local / result.name)  # The next `make reproduce` starts from nothing.
    copies = [(study.reports / "notebooks" if n in kernels else folder) / n for n in names]
    rendering.render(copies, reports, contents.title, study.folders[published])
    minutes = (time.monotonic() - start) / 60
    print(f"Wrote report.html, report.pdf and figures/ in {reports}, in {minutes:.1f} min")


if __name__ == "__main__":
    try:
        run(os.environ["PROFILE"], os.environ.get("FIM_MODE", ""))
    except (ValueError, OSError, SyntaxError) as problem:
        sys.exit(f"error: {problem}")
    except KeyboardInterrupt:
        sys.exit("Interrupted while no result was being computed.")
