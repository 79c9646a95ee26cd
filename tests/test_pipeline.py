"""Parameter files, statistics and the way from a notebook to the report."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pypandoc
import pytest
from profiles import project
from test_interruptions import checkpoints, training, wait_for

import fim_lib as fim
from fim_lib import pipeline
from fim_lib.profile import read_profile
from fim_lib.report import presenting, rendering
from fim_lib.report.notebooks import Notebook
from fim_lib.report.presenting import markdown_table, show_figure

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
CLEAN = "draws: 10\ntraining:\n  actor_learning_rate: 0.001\n  agent: sac\n  episodes: 8000\n"


def read(folder, text, encoding="utf-8"):
    (folder / "a.yaml").write_bytes(text.encode(encoding))
    return read_profile(folder / "a.yaml")


@pytest.mark.parametrize(
    ("old", "new", "encoding"),
    [
        ("0.001", "1e-3", "utf-8"),
        ("0.001", "1E-03", "utf-8-sig"),
        ("\n", "  \r\n\r\n", "utf-16"),
        ("8000", "8e3", "utf-8"),
        ("8000", "8_000", "utf-8"),
        ("10", "010", "utf-8"),
        ("agent: sac", "Agent: SAC", "utf-8"),
        ("draws", "# A title\n---\nsystem:\ndraws", "utf-8"),
    ],
)
def test_a_profile_as_people_type_it(tmp_path, old, new, encoding):
    assert read(tmp_path, CLEAN.replace(old, new), encoding) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("episodes", "episode", "did you mean 'episodes'"),
        ("draws", "drwas", "did you mean 'draws'"),
        ("0.001", "0,001", "training.actor_learning_rate.*'0,001'"),
        ("8000", "8.000", "line 5: 8.000 may mean 8 or 8000"),
        ("8000", "-5", "training.episodes"),
        ("8000", "[1, 2]", "training.episodes"),
        ("agent: sac", "episodes: 1", "line 5 gives 'episodes' a second time"),
        ("  agent", "\tagent", "line 4"),
        (CLEAN, "", "sets nothing"),
        ("draws: 10", "seeds: [1, 1]", "seeds"),
    ],
)
def test_a_faulty_profile_is_refused_by_name(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, CLEAN.replace(old, new))


def test_the_paper_profile_is_table_1():
    study = fim.Study("paper")
    assert (study.system, study.training) == (fim.System(), fim.Training())
    assert study.training.episodes == 8000 and len(study.seeds) >= 5 and study.draws >= 500


def test_a_label_in_a_table_stays_text():
    label = "<script>a|b*c*</script> $x$ ![p](q)"
    table = markdown_table(pd.DataFrame({"EE": [1.2345]}, index=[label]))
    assert label in pypandoc.convert_text(table, "plain", rendering.READER, ["--columns=999"])
    assert "<script>" not in pypandoc.convert_text(table, "html", rendering.READER)


def write_notebook(path, name, *sources):
    """A notebook of the project at `path`, whose `sources` are cells of the report."""
    cells = [
        ('profile = "quick"\nrates = [1.0]', "parameters"),
        ("import fim_lib as fim, matplotlib.pyplot as plt\nstudy = fim.Study(profile)", "other"),
        *((source, "report") for source in sources),
    ]
    code = [nbformat.v4.new_code_cell(source, metadata={"tags": [tag]}) for source, tag in cells]
    kernel = {"name": "python3", "language": "python", "display_name": "Python 3"}
    notebook = nbformat.v4.new_notebook(cells=code, metadata={"kernelspec": kernel})
    (folder := path.parents[1] / "notebooks").mkdir(exist_ok=True)
    nbformat.write(notebook, folder / f"{name}.ipynb")


@pytest.fixture
def path(tmp_path):
    figure = "plt.plot(rates); study.figure(plt.gcf(), 'mine', f'Sum {sum(rates)}.')"
    write_notebook(path := project(tmp_path), "mine", figure)
    return path


def make(path, **env):
    env = os.environ | {"PROFILE": path.stem, "FIM_OUTPUT": "", "TMPDIR": str(path.parent)} | env
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True, "env": env}
    return subprocess.Popen(
        [sys.executable, "-m", pipeline.__name__], cwd=path.parents[1], **options
    )


def test_a_users_notebooks_reach_the_report_and_readers_wait_for_their_data(path, tmp_path):
    path.write_text(path.read_text() + "notebooks: {mine: {rates: [1e-1, 2]}}")
    write_notebook(path, "first", "study.say(f\"Of {study.open('mine').draw.size} draws.\")")
    write_notebook(path, "second", "study.sweep({1: study.system}, {'a': fim.solve}, name='mine');")
    (tmp_path / "notebooks/contents.yaml").write_text("title: My paper")
    with make(path) as process:
        said = process.communicate()[1]
    assert process.returncode == 0, said
    assert [one.name for one in (tmp_path / "reports").iterdir()] == ["local"]
    page = (tmp_path / "reports/local/tiny/report.html").read_text()
    assert "Sum 2.1." in page and "data:image/png" in page
    assert "Figure 1." in page and 'alt="Values against' in page and "mine.ipynb" in page
    assert "<title>My paper" in page and "Of 3 draws." in page and "results/tiny/mine.nc" in page
    assert "plt.plot" not in page and 'src="http' not in page
    for name in ("report.pdf", "figures/mine.pdf"):
        assert (tmp_path / "reports/local/tiny" / name).read_bytes().startswith(b"%PDF")


def test_a_figure_outside_make_goes_to_the_ignored_folder(tmp_path, capsys):
    from matplotlib.figure import Figure

    fim.Study("paper", output=tmp_path).figure(Figure(), "figure_5_comparison", "")
    folder = tmp_path / "reports/local/paper/figures"
    assert {file.parent for file in tmp_path.rglob("*.p*")} == {folder}
    assert str(folder) in capsys.readouterr().err


def test_ctrl_c_under_make_saves_the_training_and_says_so_in_one_line(tmp_path):
    write_notebook(path := project(tmp_path, episodes=70), "mine", "study.run()")
    with make(path, FIM_WORKERS="2") as process:
        wait_for(lambda: training(path))
        os.killpg(process.pid, signal.SIGINT)
        said = process.communicate(timeout=120)[1]
    line = f"0 of 3 results are stored, and {len(checkpoints(path))} have a checkpoint."
    assert checkpoints(path) and said.splitlines()[1:] == [f"mine.ipynb: Interrupted: {line}"]
    assert process.returncode != 0


def test_under_make_a_copy_of_a_notebook_cannot_take_the_originals_names(tmp_path, monkeypatch):
    monkeypatch.setenv("FIM_NAMES", str(tmp_path))
    monkeypatch.setenv("FIM_NOTEBOOK", "ours.ipynb")
    assert presenting.claim("dataset", "a") == presenting.claim("dataset", "a") == "a"
    monkeypatch.setenv("FIM_NOTEBOOK", "copy.ipynb")
    with pytest.raises(ValueError, match="ours.ipynb also has a dataset named 'a'"):
        presenting.claim("dataset", "a")


def test_a_notebooks_code_is_its_code_cells_and_the_common_modules(path):
    def code():
        return Notebook(folder, "mine.ipynb", path, {}, "").code

    (common := (folder := path.parents[1] / "notebooks") / "common").mkdir()
    (common / "mine.py").write_text("x = 1")
    write_notebook(path, "mine", "%time y = 1")
    first = code()
    write_notebook(path, "mine", "%time y = 1\n# A comment.")
    shutil.copytree(common, common / ".ipynb_checkpoints")
    (common / ".#mine.py").write_text("not even Python")
    assert code() == first
    (common / "mine.py").write_text("x = 2")
    second = code()
    write_notebook(path, "mine", "%time y = 2")
    assert len({first, second, code()}) == 3


@pytest.mark.parametrize(("change", "kept"), [(1e-7, True), (0.01, False)])
def test_rounding_does_not_rewrite_a_figure_but_a_new_value_does(tmp_path, change, kept):
    from matplotlib.figure import Figure

    files = []
    for value, folder in [(0.5, "ours"), (0.5 + change, "ours"), (0.5 + change, "new")]:
        (figure := Figure()).add_subplot().plot([0, value, 1])
        show_figure(figure, tmp_path / folder, "a", "", [])
        files.append((tmp_path / folder / "a.pdf").read_bytes())
    first, now, drawn = files
    assert drawn != first and now == (first if kept else drawn)


def test_the_side_studies_follow_the_closing_notebook():
    _, names = pipeline.find_notebooks(NOTEBOOKS)
    body = names[: names.index("paper/departures_and_limits.ipynb")]
    assert body[:2] == ["paper/summary.ipynb", "paper/figure_1_2_layout.ipynb"]
    assert {name.split("/")[0] for name in body} == {"paper", "ablations"}


@pytest.mark.parametrize(("cores", "at_once", "each"), [(1, 1, 1), (2, 2, 1), (17, 2, 8)])
def test_reproducing_never_starts_more_workers_than_cores(cores, at_once, each):
    assert pipeline.share_cores(fim.Study("paper", workers=cores), "reproduce") == (at_once, each)


def test_the_lessons_run_live_and_their_stored_outputs_are_of_their_code():
    contents, _ = pipeline.find_notebooks(NOTEBOOKS)
    paper = fim.Study("paper")
    for name in contents.lessons:
        lesson = Notebook(NOTEBOOKS, name, Path(), paper.profile.notebooks, paper.digest)
        assert lesson.outputs_are_current, f"{name} was edited: run `make accept`"
        assert not any("reuse=" in cell.source for cell in lesson.nb.cells if "outputs" in cell)


def test_a_summarys_headings_are_words_with_units(monkeypatch):
    monkeypatch.setattr(presenting, "say", (shown := []).append)
    system = fim.System()
    table = fim.compare(system, fim.draw_channels(system, 2), {"low": fim.random_allocation})
    summary = fim.summarise(table)
    for frame in (summary, summary.T, summary[["share_of_optimum"]]):
        presenting.show_table(frame)
    assert all("Share of best found" in text and "_" not in text for text in shown)
    assert all("Feasible EE (bit/J/Hz)" in text and "| low |" in text for text in shown[:2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{mine: {rate: [1]}}", "did you mean 'rates'"),
        ("{mien: {}}", "did you mean 'mine'"),
        ("{mine: {rates: 3}}", "rates of mine.ipynb must be a list"),
    ],
)
def test_a_notebooks_parameters_are_checked_before_any_work(path, monkeypatch, text, message):
    monkeypatch.setattr(os, "environ", os.environ | {"FIM_OUTPUT": ""})
    path.write_text(path.read_text() + f"notebooks: {text}")
    with pytest.raises(ValueError, match=message):
        pipeline.run(str(path))
    assert not (path.parents[1] / "reports").exists()


def test_importing_the_library_loads_no_notebook_or_report_stack():
    code = "import sys, fim_lib; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"matplotlib", "IPython", "papermill", "pypandoc", "typst"} & set(loaded)


def test_every_notebook_stores_outputs_for_nbval():
    for name in pipeline.find_notebooks(NOTEBOOKS)[1]:
        assert any(cell.get("outputs") for cell in nbformat.read(NOTEBOOKS / name, 4).cells), name


def test_the_readmes_headline_is_the_summarys():
    """nbval ties the summary's stored output to results/, and this ties the README to that."""
    root = Path(__file__).parents[1]
    summary = nbformat.read(NOTEBOOKS / "paper/summary.ipynb", 4)
    written = " ".join(" ".join(rendering.sections("summary", summary, root, [])).split())
    section = (root / "README.md").read_text().split("## What we found")[1].split("\n## ")[0]
    claims = [block for block in section.split("\n\n") if block.startswith(("- ", "| "))]
    assert len(claims) == 2
    table, headlines = sorted(claims, reverse=True)
    assert " ".join(headlines.split()) in written
    verdicts = table.splitlines()[2:]
    assert f"paper's {len(verdicts)} claims" in written
    assert all(row in written for row in verdicts)


def test_the_readmes_answer_on_morphing_is_the_studys():
    study = nbformat.read(NOTEBOOKS / "studies/6_morphing.ipynb", 4)
    answer = study.cells[-1].outputs[-1].data["text/markdown"]
    assert answer in " ".join((NOTEBOOKS.parent / "README.md").read_text().split())
