"""The notebooks that users copy never show an old result as new, and their checks follow edits."""

import ast
import symtable
from collections import Counter
from pathlib import Path

import nbformat
import pytest

import fim_lib as fim

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
PATTERNS = ["00_*.ipynb", "course/*.ipynb", "extend/*.ipynb", "explore/your_*.ipynb"]
TEMPLATES = [path for pattern in PATTERNS for path in sorted(NOTEBOOKS.glob(pattern))]
EXTENSIONS = [path for path in TEMPLATES if path.parent.name == "extend"]
DRAWING = {"_", "figure", "axes", "look", "caption"}  # Each cell that draws makes its own.


def sections(path):
    """A notebook's code cells under each heading. The first heading is ""."""
    found, heading = {}, ""
    for cell in nbformat.read(path, 4).cells:
        if cell.cell_type == "code":
            found.setdefault(heading, []).append(cell.source)
        elif cell.source.startswith("## "):
            heading = cell.source.splitlines()[0].removeprefix("## ")
    return found


def bound(node):
    """The globals that a cell's syntax tree assigns."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return {node.id}
    if isinstance(node, ast.comprehension):
        return set()
    return set().union(*map(bound, ast.iter_child_nodes(node)))


def borrowed(source):
    """The globals that a cell or its functions read, and that it does not assign."""
    names, scopes = set(), [symtable.symtable(source, "cell", "exec")]
    for scope in scopes:
        names |= {one.get_name() for one in scope.get_symbols() if one.is_global()}
        scopes.extend(scope.get_children())
    looped = {one.get_name() for one in scopes[0].get_symbols() if one.is_assigned()}
    return names - bound(ast.parse(source)) - looped  # Python 3.12 lists a comprehension's too.


def run(cells, namespace):
    for source in cells:
        exec(source, namespace)
    return namespace


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs a notebook's opening cells under the smoke profile, and returns their variables."""
    monkeypatch.setenv("FIM_OUTPUT", str(tmp_path))
    monkeypatch.setenv("FIM_WORKERS", "1")

    def opened(notebook):
        parameters, *setup = notebook[""]
        return run([parameters, "profile = 'smoke'", *setup], {"__name__": "__main__"})

    return opened


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_global_means_one_thing(path):
    cells = [source for section in sections(path).values() for source in section]
    counts = Counter(name for source in cells for name in bound(ast.parse(source)))
    assert {name for name, count in counts.items() if count > 1} <= DRAWING
    assert not DRAWING & set().union(*map(borrowed, cells))


@pytest.mark.parametrize("path", EXTENSIONS, ids=lambda path: path.stem)
def test_no_experiment_uses_what_the_check_made(path):
    notebook = sections(path)
    made = bound(ast.parse("\n".join(notebook.pop("An independent check"))))
    assert not made & {name for cells in notebook.values() for c in cells for name in borrowed(c)}


@pytest.mark.parametrize("path", EXTENSIONS, ids=lambda path: path.stem)
def test_the_report_reads_results_alone(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    everything = bound(ast.parse("\n".join(cell.source for cell in cells)))
    reported = [cell.source for cell in cells if "report" in cell.metadata.get("tags", [])]
    read = everything & set().union(*map(borrowed, reported))
    assert {"study"} < read <= {"study", "table", "history", "rate"}


def test_a_failed_sweep_exports_nothing_under_the_new_name(start, tmp_path):
    def unfinished(system, channels):
        raise NotImplementedError("no beams yet")

    notebook = sections(NOTEBOOKS / "explore" / "your_method.ipynb")
    sweep, *later = notebook["The sweep"] + notebook["Into your paper"]
    old = {"figure_name": "old", "methods": lambda: {"old": fim.random_allocation}}
    namespace = run([sweep], start(notebook) | old)
    namespace |= {"figure_name": "new", "methods": lambda: {"new": unfinished}}
    with pytest.raises(Exception, match="no beams yet"):
        run([sweep], namespace)
    run(later, namespace)
    exports = {path.name for path in (tmp_path / "results" / "local" / "exports").iterdir()}
    assert exports == {"old.mat", "old.csv", "old.tex", "old_system.tex"}
    assert [path.name for path in tmp_path.rglob("*.pdf")] == ["old.pdf"]
    assert namespace["axes"].get_legend_handles_labels()[1] == ["old"]


def check_active_ris(start, before, after):
    notebook = sections(NOTEBOOKS / "extend" / "2_active_ris.ipynb")
    (definition,) = notebook["The definition"]
    assert before in definition
    run([definition.replace(before, after), *notebook["An independent check"]], start(notebook))


def test_a_check_follows_a_declared_setting(start):
    check_active_ris(start, "amplifier_noise: float = 1.0", "amplifier_noise: float = 100.0")


def test_a_check_says_what_to_update_after_a_new_formula(start):
    with pytest.raises(AssertionError, match="make the same change in by_formula"):
        check_active_ris(start, "self.ris_elements * self.ris_bias_power_w", "0")
