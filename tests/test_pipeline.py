"""Parameter files, statistics and the way from a notebook to the report."""

import json
import os
import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pypandoc
import pytest
from fim_lib.store.profile import read_profile
from profiles import project

import fim_lib as fim
from fim_lib.report import pipeline, presenting, rendering
from fim_lib.report.presenting import markdown_table, show_figure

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


@pytest.fixture
def path(tmp_path):
    path = project(tmp_path)
    cells = [
        ('profile = "quick"\nrates = [1.0]', "parameters"),
        ("import fim_lib as fim, matplotlib.pyplot as plt\nstudy = fim.Study(profile)", "other"),
        ("plt.plot(rates); study.figure(plt.gcf(), 'mine', f'Sum {sum(rates)}.')", "report"),
    ]
    code = [nbformat.v4.new_code_cell(source, metadata={"tags": [tag]}) for source, tag in cells]
    kernel = {"name": "python3", "language": "python", "display_name": "Python 3"}
    (tmp_path / "notebooks").mkdir()
    notebook = nbformat.v4.new_notebook(cells=code, metadata={"kernelspec": kernel})
    nbformat.write(notebook, tmp_path / "notebooks" / "mine.ipynb")
    return path


def test_a_copied_notebook_reaches_the_report(path, tmp_path):
    path.write_text(path.read_text() + "notebooks: {mine: {rates: [1e-1, 2]}}")
    environment = os.environ | {"PROFILE": "tiny", "FIM_OUTPUT": ""}
    command = [sys.executable, "-m", pipeline.__name__]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert [one.name for one in (tmp_path / "reports").iterdir()] == ["local"]
    page = (tmp_path / "reports/local/tiny/report.html").read_text()
    assert "Sum 2.1." in page and "data:image/png" in page
    assert "Figure 1." in page and 'alt="Values against' in page and "mine.ipynb" in page
    assert "plt.plot" not in page and 'src="http' not in page
    for name in ("report.pdf", "figures/mine.pdf"):
        assert (tmp_path / "reports/local/tiny" / name).read_bytes().startswith(b"%PDF")


def test_a_figure_outside_make_goes_to_the_ignored_folder(tmp_path, capsys):
    from matplotlib.figure import Figure

    fim.Study("paper", output=tmp_path).figure(Figure(), "figure_5_comparison", "")
    folder = tmp_path / "reports/local/paper/figures"
    assert {file.parent for file in tmp_path.rglob("*.p*")} == {folder}
    assert str(folder) in capsys.readouterr().err


def test_a_copy_of_a_notebook_never_replaces_the_originals_figure(tmp_path, capsys):
    for name in ("ours", "copy"):
        (tmp_path / f"{name}.figures").mkdir()
        for kind in ("pdf", "png"):
            (tmp_path / f"{name}.figures/a.{kind}").write_text(name)
    for names in (["ours"], ["copy", "ours"]):
        notebooks = [tmp_path / f"{name}.ipynb" for name in names]
        pipeline.gather_figures(notebooks, tmp_path, tmp_path / "figures")
    assert [file.read_text() for file in tmp_path.glob("figures/a.*")] == 2 * ["ours"]
    assert str(tmp_path / "copy.figures/a.pdf") in capsys.readouterr().out


@pytest.mark.parametrize(("change", "kept"), [(1e-7, True), (0.01, False)])
def test_rounding_does_not_rewrite_a_figure_but_a_new_value_does(tmp_path, change, kept):
    from matplotlib.figure import Figure

    files = []
    for value in (0.5, 0.5 + change):
        (figure := Figure()).add_subplot().plot([0, value, 1])
        show_figure(figure, tmp_path / "mine.figures", "a", "", None)
        pipeline.gather_figures([tmp_path / "mine.ipynb"], tmp_path, tmp_path / "figures")
        files.append(
            [(tmp_path / one / "a.pdf").read_bytes() for one in ("mine.figures", "figures")]
        )
    (first_drawn, first_kept), (drawn, now) = files
    assert drawn != first_drawn and (now == first_kept) == kept


def test_the_side_studies_follow_the_closing_notebook():
    root = Path(__file__).parents[1]
    names = [
        one.relative_to(root / "notebooks").as_posix() for one in pipeline.find_notebooks(root)
    ]
    body = names[: names.index(pipeline.CLOSING)]
    assert body[:2] == [pipeline.SUMMARY, "paper/figure_1_2_layout.ipynb"]
    assert {name.split("/")[0] for name in body} == {"paper", "ablations"}


def test_notebooks_that_run_side_by_side_come_from_different_folders():
    paths = [Path(name) for name in ("b/1", "b/2", "b/3", "a/1", "c/1", "c/2")]
    assert list(map(str, pipeline.in_turns(paths))) == ["b/1", "a/1", "c/1", "b/2", "c/2", "b/3"]


@pytest.mark.parametrize(("cores", "at_once", "each"), [(1, 1, "1"), (2, 2, "1"), (17, 2, "8")])
def test_reproducing_never_starts_more_workers_than_cores(monkeypatch, cores, at_once, each):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    assert pipeline.share_cores(fim.Study("paper", workers=cores), "reproduce") == at_once
    assert os.environ["FIM_WORKERS"] == each


def test_only_notebooks_with_no_figure_and_no_part_in_the_report_can_be_left_out():
    root = Path(__file__).parents[1]
    drawn = filter(pipeline.draws_anything, pipeline.find_notebooks(root))
    names = {one.relative_to(root / "notebooks").as_posix() for one in drawn}
    owners = json.loads((root / "reports/figures/sources.json").read_text()).values()
    assert names >= {*owners, pipeline.SUMMARY, pipeline.CLOSING}
    assert not any(name.startswith("course/") for name in names)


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
    for notebook in pipeline.find_notebooks(Path(__file__).parents[1]):
        assert any(cell.get("outputs") for cell in nbformat.read(notebook, 4).cells), notebook


def test_the_readmes_headline_is_the_summarys():
    """nbval ties the summary's stored output to results/, and this ties the README to that."""
    root = Path(__file__).parents[1]
    summary = root / "notebooks" / "paper" / "summary.ipynb"
    written = " ".join(" ".join(rendering.sections(summary, root)).split())
    section = (root / "README.md").read_text().split("## What we found")[1].split("\n## ")[0]
    claims = [block for block in section.split("\n\n") if block.startswith(("- ", "| "))]
    assert len(claims) == 2
    table, headlines = sorted(claims, reverse=True)
    assert " ".join(headlines.split()) in written
    verdicts = table.splitlines()[2:]
    assert f"paper's {len(verdicts)} claims" in written
    assert all(row in written for row in verdicts)
