"""What `make figures` runs: check the parameters, execute the notebooks, render the report."""

import ast
import logging
import os
import re
import shutil
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import nbformat
import papermill
from filelock import FileLock
from traitlets.config import Config

from fim_lib.io.files import atomic
from fim_lib.model.settings import refuse_unknown
from fim_lib.report import rendering
from fim_lib.store.profile import find_profile
from fim_lib.store.scheduling import INTERRUPTED
from fim_lib.store.store import read_json, write_json
from fim_lib.store.study import Study

# The report's order. CLOSING ends its body and opens the appendix; a user's notebooks come last.
SUMMARY, CLOSING = "paper/summary.ipynb", "paper/departures_and_limits.ipynb"
ORDER = [SUMMARY, "paper", "ablations", CLOSING, "studies", "extend", "explore"]
READERS = SUMMARY, "explore/runs.ipynb"  # They draw on the others' runs, and so are executed last.
# Or glibc hands freed tensors back to the system, and each update asks for them again.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


def find_notebooks(root: Path) -> list[Path]:
    """Every notebook under notebooks/ but the benchmark, in the report's order."""
    folder = root / "notebooks"

    def place(path: Path) -> tuple[int, Path]:
        name = path.relative_to(folder)
        keys = [key for key in (name.as_posix(), name.parts[0]) if key in ORDER]
        return ORDER.index(keys[0]) if keys else len(ORDER), path

    found = [
        path
        for path in folder.rglob("*.ipynb")
        if not any(p.startswith(".") or p == "benchmark" for p in path.relative_to(folder).parts)
    ]
    return sorted(found, key=place)


def in_turns(notebooks: Sequence[Path]) -> list[Path]:
    """One from each folder in turn. Neighbours share results, and would wait for each other."""
    folders = [notebook.parent for notebook in notebooks]
    turns = {one: folders[:index].count(one.parent) for index, one in enumerate(notebooks)}
    return sorted(notebooks, key=turns.__getitem__)


def draws_anything(notebook: Path) -> bool:
    """Whether a notebook has a part in the report or saves a figure."""
    return any(
        "report" in cell.metadata.get("tags", []) or re.search(r"(?<!plt)\.figure\(", cell.source)
        for cell in nbformat.read(notebook, as_version=4).cells
    )


def _kind(value: Any) -> str:
    kinds = {bool: "yes or no", int: "a number", float: "a number", str: "text", dict: "a mapping"}
    if isinstance(value, list | tuple):
        return "a list, each " + " or ".join(sorted({_kind(item) for item in value}))
    return kinds.get(type(value), "something else")


def parameters_of(notebook: Path, profile: Path, given: dict[str, Any]) -> dict[str, Any]:
    """The parameters to inject. papermill would only warn of a misspelt one, so check them here."""
    declared = papermill.inspect_notebook(str(notebook))
    refuse_unknown(given, declared, f"parameter of {notebook.name}")
    for name, value in given.items():
        try:
            default = ast.literal_eval(declared[name]["default"])
        except (ValueError, SyntaxError):
            continue
        if default not in (None, []) and _kind(value) != _kind(default):
            raise ValueError(f"{name} of {notebook.name} must be {_kind(default)}, not {value!r}")
    return given | ({"profile": str(profile)} if "profile" in declared else {})


def execute(notebook: Path, parameters: dict[str, Any], root: Path, folder: Path) -> Path:
    """Run one notebook from its own folder, into a copy under `folder`."""
    start, name = time.monotonic(), notebook.relative_to(root / "notebooks")
    print(f"{name} ...", flush=True)
    os.environ["FIM_FIGURES"] = str(figures := (folder / name).with_suffix(".figures"))
    os.environ["FIM_NOTEBOOK"] = name.as_posix()
    shutil.rmtree(figures, ignore_errors=True)
    with atomic(folder / name) as scratch:
        try:
            papermill.execute_notebook(
                notebook, scratch, parameters, kernel_name="python3", cwd=notebook.parent,
                progress_bar=False, stderr_file=sys.stderr, request_save_on_cell_execute=False,
                config=Config({"KernelManager": {"transport_encryption": "auto"}}),
                # Jupyter interrupts a kernel to close it, which the kernel may log as an error.
                extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
            )  # fmt: skip
        except papermill.PapermillExecutionError as error:
            trace = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(error.traceback[-2:]))  # No colours.
            raise ValueError(f"{name} failed in cell {error.exec_count}:\n{trace}") from None
    print(f"{name} took {time.monotonic() - start:.0f} s", flush=True)
    return folder / name


def store_outputs(executed: Path, notebook: Path) -> None:
    """Copy a run's outputs into the notebook itself, where readers and nbval find them."""
    ran, source = (nbformat.read(path, as_version=4) for path in (executed, notebook))
    cells = [cell for cell in ran.cells if "injected-parameters" not in cell.metadata["tags"]]
    count = 0
    for cell, result in zip(source.cells, cells, strict=True):
        if cell.cell_type == "code":
            cell.execution_count = count = count + 1
            # Standard error holds progress notes, which depend on what was stored at the time.
            cell.outputs = [out for out in result.outputs if out.get("name") != "stderr"]
            for output in list(cell.outputs):
                data = output.get("data", {})
                widget = data.pop("application/vnd.jupyter.widget-view+json", None)
                if widget and "image/png" not in data:  # A progress bar, frozen as it first showed.
                    cell.outputs.remove(output)
                if "execution_count" in output:
                    output.execution_count = count
    with atomic(notebook) as scratch:
        nbformat.write(source, scratch)


def gather_figures(executed: Iterable[Path], folder: Path, figures: Path) -> None:
    """Copy the notebooks' figures to `figures`, where sources.json says whose each name is.

    A name stays with its notebook, so that a copy of one cannot replace the original's figure.
    """
    made: dict[str, dict[str, Path]] = {}
    for notebook in executed:
        for figure in sorted(notebook.with_suffix(".figures").glob("*.pdf")):
            made.setdefault(figure.stem, {})[notebook.relative_to(folder).as_posix()] = figure
    owners = read_json(figures / "sources.json")
    for name, makers in made.items():
        owners[name] = owners[name] if owners.get(name) in makers else next(iter(makers))
        new, old = makers[owners[name]], figures / f"{name}.pdf"
        same = old.exists() and rendering.alike(new.with_suffix(".png"), old.with_suffix(".png"))
        for suffix in [] if same else [".pdf", ".png"]:
            with atomic(old.with_suffix(suffix)) as scratch:
                shutil.copyfile(new.with_suffix(suffix), scratch)
        for other in makers.keys() - {owners[name]}:
            print(f"{owners[name]} has the figure name {name!r}, so see {makers[other]}")
    write_json(figures / "sources.json", dict(sorted(owners.items())))


def share_cores(study: Study, mode: str) -> int:
    """How many notebooks run at once. Their kernels' shares of the cores go in the environment."""
    if study.profile.one_core_per_notebook:
        os.environ.update(FIM_WORKERS="1", OMP_NUM_THREADS="1")
        return min(study.workers, 8)
    at_once = min(study.workers, 2)
    if mode == "reproduce":  # One computes while the other starts up, draws or ends a long job.
        share = str(max(1, study.workers // 2))
        os.environ.update(FIM_WORKERS=share, OMP_NUM_THREADS=share)
        return at_once
    # With stored results the work is mostly start-up. Otherwise one notebook may have all of it.
    return at_once if study.store.committed.exists() and mode != "refresh" else 1


def run(profile: str, mode: str = "") -> None:
    """Make every figure and the report. `mode` is the store's; with one, results are published."""
    os.environ.update(FIM_MODE=mode, JUPYTER_PREFER_ENV_PATH="1", **KEEP_MEMORY)
    if not sys.stderr.isatty():
        os.environ["TQDM_DISABLE"] = "1"  # A kernel cannot tell where its output ends up.
    start, path, study = time.monotonic(), find_profile(profile), Study(profile)
    notebooks, given = find_notebooks(study.root), study.profile.notebooks
    refuse_unknown(given, [notebook.stem.lower() for notebook in notebooks], "notebook")
    parameters = {
        one: parameters_of(one, path, given.get(one.stem.lower(), {})) for one in notebooks
    }
    published = study.name == Study.DEFAULT_PROFILE
    if published and not mode:  # The others only teach, and their outputs are stored in them.
        notebooks = list(filter(draws_anything, notebooks))
    print(f"Profile {study.name}: {len(notebooks)} notebooks. From nothing: {study.profile.cost}.")
    at_once = share_cores(study, mode)

    reports = study.output / "reports" if published else study.reports
    folder = study.reports / "notebooks"
    order = sorted(in_turns(notebooks), key=lambda one: any(map(one.match, READERS)))
    work = joblib.delayed(partial(execute, root=study.root, folder=folder))
    with FileLock(f"{study.store.staging}.lock") if mode else nullcontext():
        if mode:
            shutil.rmtree(study.store.staging, ignore_errors=True)
        parallel = joblib.Parallel(at_once, batch_size=1)
        executed = dict(zip(order, parallel(work(n, parameters[n]) for n in order), strict=True))
        if mode:
            study.store.publish()
            if published:
                for notebook, copy in executed.items():
                    store_outputs(copy, notebook)
    gather_figures(map(executed.__getitem__, notebooks), folder, reports / "figures")
    rendering.render([executed[notebook] for notebook in notebooks], reports, study.store.committed)
    minutes = (time.monotonic() - start) / 60
    print(f"Wrote report.html, report.pdf and figures/ in {reports}, in {minutes:.1f} min")


if __name__ == "__main__":
    try:
        run(os.environ["PROFILE"], os.environ.get("FIM_MODE", ""))
    except (ValueError, OSError) as problem:
        sys.exit(f"error: {problem}")
    except KeyboardInterrupt:
        logging.disable()  # asyncio would print the interrupted cell's whole traceback.
        sys.exit(f"Interrupted. {INTERRUPTED}")
