"""What `make figures` runs: check the parameters, execute the notebooks, render the report."""

import os
import sys
import tempfile
import time
from pathlib import Path

import yaml

from fim_lib.model.settings import Settings, refuse_unknown
from fim_lib.profile import find_profile
from fim_lib.report import rendering
from fim_lib.report.notebooks import INTERRUPTED, Notebook, execute
from fim_lib.store.store import PUBLISHED
from fim_lib.study import Study

# Or glibc hands freed tensors back to the system, and each update asks for them again.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**30), "MALLOC_MMAP_THRESHOLD_": str(2**25)}


class Contents(Settings):
    """notebooks/contents.yaml. Each entry is a notebook or a folder, as a path from there."""

    title: str = "Report"
    order: tuple[str, ...] = ()  # The notebooks that it does not list come last.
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


def share_cores(study: Study, mode: str) -> tuple[int, int]:
    """How many notebooks run at once, and the workers of each. Stored work needs few of them."""
    if study.profile.one_core_per_notebook:
        return min(study.workers, 8), 1
    at_once = min(study.workers, 2)
    return at_once, study.workers // at_once if mode else study.workers


def run(profile: str, mode: str = "") -> None:
    """Make every figure and the report. `mode` is the store's: accept, refresh or reproduce."""
    start, study = time.monotonic(), Study(profile)
    folder, given = study.root / "notebooks", study.profile.notebooks
    contents, names = find_notebooks(folder)
    refuse_unknown(given, [Path(name).stem.lower() for name in names], "notebook")
    notebooks = [Notebook(folder, n, find_profile(profile), given, study.digest) for n in names]
    published = study.name == PUBLISHED
    lessons = contents.lessons if published and mode in ("", "accept") else ()
    live = [one for one in notebooks if not (one.name in lessons and one.outputs_are_current)]
    print(f"Profile {study.name}: {len(live)} notebooks. From nothing: {study.profile.cost}.")

    reports = study.output / "reports" if published else study.reports
    at_once, workers = share_cores(study, mode)
    env = dict.fromkeys(["FIM_WORKERS", "OMP_NUM_THREADS"], str(workers)) | KEEP_MEMORY
    env |= {"FIM_MODE": mode, "FIM_FIGURES": str(reports / "figures")}
    env["FIM_TERMINAL"] = "1" * sys.stderr.isatty()  # A kernel cannot tell where its notes go.
    with tempfile.TemporaryDirectory() as claimed:
        env = os.environ | env | {"FIM_NAMES": claimed}
        execute([one for one in live if not one.opens_datasets], env, at_once)
        execute([one for one in live if one.opens_datasets], env, at_once)
    for notebook in live if published and mode else ():
        notebook.store_outputs()
    for result in study.local.glob("reproduce/*.nc") if mode == "reproduce" else ():
        result.replace(study.local / result.name)  # The next `make reproduce` starts from nothing.
    parts = {one.name: one.nb for one in notebooks}
    about = [f"title:{study.profile.title or contents.title}"]
    about += [f"author:{author}" for author in study.profile.authors]
    rendering.render(parts, folder, reports, about, study.folders)
    minutes = (time.monotonic() - start) / 60
    print(f"Wrote report.html, report.pdf and figures/ in {reports}, in {minutes:.1f} min")


if __name__ == "__main__":
    try:
        run(os.environ["PROFILE"], os.environ.get("FIM_MODE", ""))
    except (ValueError, OSError, SyntaxError) as problem:
        sys.exit(f"error: {problem}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
