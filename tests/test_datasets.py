"""Named datasets: what a call returns, for readers, for other notebooks and for later calls."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from profiles import edit_library, project, study

import fim_lib as fim
from fim_lib.store.store import StaleResultError

ROOT = Path(__file__).parents[1]
CURVES = {"SAC": {"agent": "sac", "episodes": 6}, "unseen": {"protocol": "fresh", "score_draws": 2}}
SYSTEMS = {(db, "STAR"): fim.System(blockage_db=db) for db in (40, 20)}


def squares(count):
    return xr.Dataset({"square": ("n", np.arange(count) ** 2.0)}, {"n": range(count), "of": count})


def notebook(one):
    return {
        "curves": one.train(CURVES, over="agent", name="curves"),
        "policy": one.run(**CURVES["unseen"], name="policy").dataset,
        "swept": one.sweep(SYSTEMS, {"random": fim.random_allocation}, ("db", "ris"), name="swept"),
        "own": one.compute(squares, count=3, reuse="v1", name="own"),
    }


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    path = project(tmp_path_factory.mktemp("published"))
    return path, notebook(study(path))


@pytest.fixture
def clone(published, tmp_path, capsys):
    """The profile and its named datasets, without results/local."""
    shutil.copytree(published[0].parents[1] / "results/tiny", tmp_path / "results/tiny")
    capsys.readouterr()
    return project(tmp_path)


def contents(path):
    return {file.name: file.read_bytes() for file in path.parents[1].glob("results/tiny/*")}


def test_a_named_file_is_what_the_call_returns_and_plain_xarray_reads_it(published):
    path, returned = published
    assert contents(path).keys() == {f"{name}.nc" for name in returned}
    for name, dataset in returned.items():
        xr.testing.assert_identical(study(path).open(name), dataset)
    data = xr.load_dataset(path.parents[1] / "results/tiny/curves.nc")
    xr.testing.assert_equal(data, returned["curves"])
    assert data.sum_rate.dims == ("agent", "seed", "episode") and data.total_power.units == "W"
    assert json.loads(data.settings)["'SAC'"]["training"][1]["episodes"] == 6
    assert json.loads(data.versions)["numpy"] == np.__version__ and data.commit and data.seconds > 0
    with pytest.raises(FileNotFoundError, match="name='curve'"):
        study(path).open("curve")


def test_a_name_rounds_curves_and_sweeps_within_their_bounds_and_keeps_scores(published):
    path, returned = published
    whole = study(path).train(CURVES, over="agent")
    assert not whole.equals(returned["curves"])
    xr.testing.assert_allclose(returned["curves"], whole, rtol=2.5e-4, atol=0)
    xr.testing.assert_equal(returned["curves"].score, whole.score)
    whole = study(path).sweep(SYSTEMS, {"random": fim.random_allocation}, ("db", "ris"))
    np.testing.assert_allclose(returned["swept"].sum_rate, whole.sum_rate, rtol=1e-7)


def test_a_clone_computes_and_rewrites_nothing(published, clone, capsys):
    before = contents(clone)
    for name, dataset in notebook(study(clone)).items():
        xr.testing.assert_identical(dataset, published[1][name])
    assert contents(clone) == before and not capsys.readouterr().err


def test_any_call_takes_what_it_can_from_the_named_datasets(published, clone, capsys):
    again = study(clone).train({"renamed": CURVES["unseen"]}).isel(curve=0, drop=True)
    stored = published[1]["policy"].drop_vars("weights")
    xr.testing.assert_equal(again, stored)
    assert "Training" not in capsys.readouterr().err
    study(clone).train(CURVES | {"new": {"agent": "ddpg"}}, over="agent", name="curves")
    assert "Training 2 run(s)" in capsys.readouterr().err


def test_a_run_always_comes_with_its_policy(clone):
    for name in (None, "curves"):
        run = study(clone).run(**CURVES["SAC"], name=name)
        assert fim.compare(run.system, run.channels(0), {"a": run.policy(0)}).error == ""


def test_a_replaced_dataset_is_not_lost(published, clone, capsys):
    study(clone).train({"other": {"agent": "ddpg"}}, name="curves")
    assert study(clone).open("curves").curve == "other"
    xr.testing.assert_equal(notebook(study(clone))["curves"], published[1]["curves"])
    assert capsys.readouterr().err.count("Training") == 1


def test_another_output_folder_leaves_the_projects_datasets_alone(clone, tmp_path):
    before, elsewhere = contents(clone), study(clone, output=tmp_path / "elsewhere")
    elsewhere.compute(squares, count=2, name="own")
    assert elsewhere.open("own").of == 2 and elsewhere.open("swept").db.size == 2
    assert contents(clone) == before


def test_a_named_map_gives_each_result_back_in_its_own_shape(clone):
    for _ in range(2):
        results = study(clone).map(squares, [{"count": 2}, {"count": 3}], reuse="v1", name="both")
        for count, result in enumerate(results, 2):
            xr.testing.assert_equal(result, squares(count))


def make(monkeypatch, path, mode, accept=""):
    with monkeypatch.context() as patch:
        patch.setenv("FIM_MODE", mode)
        patch.setenv("FIM_ACCEPT", accept)
        return notebook(study(path))


def test_an_edit_stops_a_named_dataset_until_it_is_accepted(published, clone, monkeypatch, capsys):
    edit_library(monkeypatch)
    monkeypatch.setattr("fim_lib.store.store.PUBLISHED", "tiny")
    for use in (notebook, lambda one: one.open("swept")):
        with pytest.raises(StaleResultError, match="model.system changed.*refresh.*make accept"):
            use(study(clone))
    make(monkeypatch, clone, "accept", "all")
    for name, dataset in notebook(study(clone)).items():
        xr.testing.assert_equal(dataset, published[1][name])
        assert dataset.accepted == "fim_lib.model.system"
        assert dataset.commit == published[1][name].commit
    notes = capsys.readouterr().err
    assert "Training" not in notes and "Computing" not in notes


def test_under_any_other_profile_an_edit_recomputes(clone, monkeypatch, capsys):
    edit_library(monkeypatch)
    assert not any("accepted" in one.attrs for one in notebook(study(clone)).values())
    assert "Training 4 run(s)" in capsys.readouterr().err


def test_runs_can_be_accepted_while_the_rest_is_recomputed(clone, monkeypatch, capsys):
    edit_library(monkeypatch, "solvers.solve")
    results = make(monkeypatch, clone, "refresh", "training_run")
    notes = capsys.readouterr().err
    assert "Training" not in notes and notes.count("Computing") == 3  # Two share an optimum.
    assert [name for name in results if "accepted" in results[name].attrs] == ["curves", "policy"]


def test_reproducing_uses_nothing_that_was_stored(clone, monkeypatch, capsys):
    study(clone).run(**CURVES["SAC"])
    make(monkeypatch, clone, "reproduce")
    assert "Training 4 run(s)" in capsys.readouterr().err


def test_a_dataset_of_other_profile_settings_is_not_opened(clone):
    clone.write_text(clone.read_text().replace("draws: 3", "draws: 4"))
    with pytest.raises(StaleResultError, match="profile changed"):
        study(clone).open("swept")


def test_under_make_a_notebooks_code_counts_for_its_own_work_alone(clone, monkeypatch, capsys):
    for cells, computed in [("first", 1), ("first", 0), ("", 0), ("edited", 1)]:
        monkeypatch.setenv("FIM_NOTEBOOK_CODE", cells)
        notebook(study(clone))
        notes = capsys.readouterr().err
        assert notes.count("Computing") == computed and "Training" not in notes


def test_a_damaged_dataset_is_named_and_made_again(published, clone, capsys):
    victim = clone.parents[1] / "results/tiny/curves.nc"
    victim.write_bytes(victim.read_bytes()[:5000])
    xr.testing.assert_equal(notebook(study(clone))["curves"], published[1]["curves"])
    notes = capsys.readouterr().err
    assert f"{victim} is damaged" in notes and "Training 2 run(s)" in notes


def test_the_papers_datasets_are_current_and_within_30_mb_with_the_report():
    files, paper = list(ROOT.glob("results/paper/*.nc")), fim.Study("paper")
    assert len(files) > 30 and all(paper.open(file.stem).attrs["seconds"] > 0 for file in files)
    files += [*ROOT.glob("reports/report.*"), *ROOT.glob("reports/figures/*")]
    assert sum(file.stat().st_size for file in files) < 30e6
