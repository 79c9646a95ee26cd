"""The committed results: one dataset for each figure or table, for readers and for `Study`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fim_lib.store.packing import Row, pack, unpack
from matplotlib.figure import Figure
from profiles import project, study

import fim_lib as fim
from fim_lib.io.files import write
from fim_lib.store.store import rounded

ROOT = Path(__file__).parents[1]
CURVES = {"SAC": {"agent": "sac"}, "unseen": {"protocol": "fresh", "score_draws": 2}}


def squares(count):
    return xr.Dataset({"square": ("n", np.arange(count) ** 2)})


def notebook(path, **options):
    one, other = study(path, **options), study(path, **options)
    history = one.train(CURVES, over="agent")
    other.train({"SAC": {"agent": "sac", "episodes": 6}}, seeds=[5])
    one.run(**CURVES["unseen"])
    systems = {(db, "STAR"): fim.System(blockage_db=db) for db in (40, 20)}
    table = one.sweep(systems, {"random": fim.random_allocation}, over=("db", "ris"))
    one.figure(Figure(), "first", "A caption.")
    one.table(pd.DataFrame({"a": [1]}))
    one.figure(Figure(), "again", "")
    one.train({"SAC": CURVES["SAC"]})
    one.table(pd.DataFrame({"a": [1]}), name="named")
    one.map(squares, [{"count": 2}, {"count": 3}], {"count": 1})
    return one, history, table


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    path = project(tmp_path_factory.mktemp("published"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FIM_MODE", "reproduce")
        patch.setenv("FIM_NOTEBOOK", "folder/mine.ipynb")
        one, history, table = notebook(path)
        one.store.publish()
    return path, one.store.committed, history, table


def test_results_take_the_name_of_the_next_figure_or_table_or_else_the_notebooks(published):
    folder = published[1]
    names = {"first.nc", "again.nc", "named.nc", "mine.nc", "policies.nc", "index.json"}
    assert {file.name for file in folder.iterdir()} == names
    first, again, named, rest = (
        xr.load_dataset(folder / f"{name}.nc") for name in ("first", "again", "named", "mine")
    )
    xr.testing.assert_equal(first, again)
    xr.testing.assert_equal(named.score.sel(curve="SAC").dropna("seed"), first.score[0, :2, [0, 2]])
    np.testing.assert_equal(rest.square.sel(call="count=2").values, [0, 1, np.nan])


def test_plain_xarray_reads_labels_units_and_where_the_numbers_came_from(published):
    _, folder, history, table = published
    data = xr.load_dataset(folder / "first.nc")
    assert list(data.curve) == ["SAC", "unseen", "SAC (2)"] and list(data.seed) == [0, 1, 5]
    assert data.sum_rate.dims == ("curve", "seed", "episode") and data.total_power.units == "W"
    for name in ("sum_rate", "optimum", "diverged"):
        ours = data.sel(curve=list(CURVES), seed=[0, 1], episode=history.episode)[name]
        np.testing.assert_array_equal(ours, history[name])
    swept = data.sweep_feasible_energy_efficiency
    assert swept.dims == ("case", "scheme", "draw") and list(data.case_db) == [40, 20]
    np.testing.assert_array_equal(
        swept.sel(case="db=20, STAR"), table.feasible_energy_efficiency.sel(db=20, ris="STAR")
    )
    settings = json.loads(data.settings)
    assert settings["run"]["shared"]["training.steps_per_episode"] == 2
    assert settings["run"]["by_label"]["SAC (2)"]["training.episodes"] == 6
    assert settings["sweep"]["by_label"]["db=20, STAR / random"] == {"system.blockage_db": 20}
    assert (data.title, data.notebook, data.seeds) == (
        "A caption.",
        "folder/mine.ipynb",
        "[0, 1, 5]",
    )
    assert json.loads(data.versions)[0]["numpy"] == np.__version__ and data.commit
    assert data.processor_seconds > history.seconds / 2 > 0


def test_a_clone_reuses_every_result_and_policy_under_any_label(published, tmp_path, capsys):
    path, _, history, table = published
    clone, *again = notebook(path, output=tmp_path)
    xr.testing.assert_identical(again[0], history)
    xr.testing.assert_identical(again[1], table)
    assert not (tmp_path / "results").exists()
    ours, whole = (one.run(seeds=[1], **CURVES["unseen"]).dataset for one in (clone, study(path)))
    xr.testing.assert_equal(ours[["weights", "score"]], whole[["weights", "score"]])
    xr.testing.assert_allclose(ours, whole, rtol=2.5e-4, atol=0)
    assert "Training" not in capsys.readouterr().err


def test_make_draws_the_committed_numbers_and_a_user_gets_their_own(published, monkeypatch):
    path, _, history, _ = published
    assert not study(path).train(CURVES, over="agent").equals(history)
    monkeypatch.setenv("FIM_NOTEBOOK", "any.ipynb")
    xr.testing.assert_equal(study(path).train(CURVES, over="agent"), history)


@pytest.mark.parametrize(
    ("damaged", "trained"), [(["again"], 0), (["again", "first"], 1), (["policies"], 1)]
)
def test_damage_is_named_and_only_what_has_no_copy_is_recomputed(
    published, tmp_path, capsys, damaged, trained
):
    _, committed, history, _ = published
    (folder := tmp_path / "results" / "tiny").mkdir(parents=True)
    for file in committed.iterdir():
        content = file.read_bytes()
        (folder / file.name).write_bytes(content[:5000] if file.stem in damaged else content)
    again = study(project(tmp_path)).train(CURVES, over="agent")
    xr.testing.assert_equal(again.score, history.score)
    notes = capsys.readouterr().err
    assert all(notes.count(f"{folder / name}.nc is damaged") == 1 for name in damaged)
    assert notes.count("Training") == notes.count("Training 2 run(s)") == trained


def test_results_of_any_shape_come_back_as_they_went_in(tmp_path):
    about = {"settings": "{}", "versions": "{}", "commit": "a", "seconds": 1, "own": {"a": None}}
    day = np.array(["2025-01-02", "2025-01-01"], "M8[ns]")
    each = [
        xr.Dataset({"x": ("i", [1, 2], {"units": "W"}), "ok": True}, {"i": [7, 3]}),
        xr.Dataset({"x": ("i", [4, 5], {"units": "W"}), "z": ("i", [1j, 2])}, {"i": [3, 9]}),
        xr.Dataset({"x": ("i", [0.5, np.nan], {"units": "dB"})}, {"i": ["b", "ä"]}),
        xr.Dataset(
            {"x": (("i", "j"), np.eye(2, 3, dtype="f"))}, {"i": [1, 1], "k": ("j", [4, 5, 6])}
        ),
        xr.Dataset({"record": "text", "result": ("day", [True, False])}, {"day": day}),
        xr.Dataset({"none": ("empty", [])}),
    ]
    results = {str(index): one.assign_attrs(about) for index, one in enumerate(each)}
    rows = [Row(group="f", dim="call", label="f", levels={}, cells={k: [{}]}) for k in results]
    write(pack(rows, results), tmp_path / "a.nc")
    packed = fim.load(tmp_path / "a.nc")
    for name, result in results.items():
        xr.testing.assert_identical(back := unpack(packed, name), result)
        assert dict(back.dtypes) == dict(result.dtypes)
    assert packed.x.sel(call="f (2)", i=9) == 5 and packed.x_2.units == "dB"
    assert unpack(packed, "absent") is None


def test_rounding_moves_a_curve_by_less_than_its_bound_and_only_once():
    values = np.append(np.geomspace(-1e-9, -1e9, 999), [0, 1, np.nan, np.inf]).astype(np.float32)
    run = xr.Dataset({"curve": ("episode", values), "score": ("scored_episode", values)})
    small = rounded(run)
    np.testing.assert_allclose(small.curve, values, rtol=2.5e-4)
    assert small.curve.dtype == np.float32 and not (small.curve.values.view("u4") % 2**12).any()
    xr.testing.assert_identical(small.score, run.score)
    xr.testing.assert_identical(rounded(small), small)


def test_the_papers_datasets_are_named_whole_and_within_30_mb_with_the_report():
    groups = json.loads((ROOT / "results/paper/index.json").read_text())["groups"]
    listed = {
        file for one in groups for held in one["results"].values() for file in held.split("/")
    }
    files = list(ROOT.glob("results/paper/*.nc"))
    assert listed == {file.stem for file in files} >= {"figure_3_learning_rate", "figure_6_power"}
    assert all(fim.load(file).attrs["processor_seconds"] > 0 for file in files)
    files += [*ROOT.glob("reports/report.*"), *ROOT.glob("reports/figures/*")]
    assert sum(file.stat().st_size for file in files) < 30e6
