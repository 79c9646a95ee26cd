"""Exports, read back by other programs: the csv module, SciPy and pandoc."""

import csv
import json

import numpy as np
import pypandoc
import pytest
import scipy.io
import xarray as xr

import fim_lib as fim

SYSTEM = fim.System(users_transmit=1, subcarriers=2, ris_element_power_w=2.5e-5)
CHANNELS = fim.draw_channels(SYSTEM, 2)
ALLOCATION = fim.solve(SYSTEM, CHANNELS)
LABELS = ["=1+1", '@β, "x"', "[a]_b & 50% #1 $x^2$ {\\bf ~<|>}", "*"]
TABLE = fim.compare(SYSTEM, CHANNELS, dict.fromkeys(LABELS, lambda s, c: ALLOCATION))


@pytest.fixture(scope="module", params=["channels", "allocation", "one", "sweep", "history"])
def result(request):
    if request.param == "history":
        return fim.train(SYSTEM, seeds=[3, 5], episodes=5, hidden=8).history
    blockage = xr.DataArray([-1.5, 20], dims="blockage_db", attrs={"units": "dB"})
    return {
        "channels": CHANNELS,
        "allocation": ALLOCATION,
        "one": fim.evaluate(SYSTEM, CHANNELS, ALLOCATION).isel(draw=1),
        "sweep": xr.concat([TABLE, TABLE], blockage, "all"),
    }[request.param]


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_csv_holds_every_value_exactly_under_its_labels(result, tmp_path):
    fim.export(result, tmp_path / "r.csv")
    rows = read_csv(tmp_path / "r.csv")
    for name, array in result.reset_coords().items():
        cells = {
            tuple(r[d].lstrip("'") for d in array.dims): r for r in rows if r["variable"] == name
        }
        assert len(cells) == array.size
        labels = [array[dim].values for dim in array.dims]
        for place, value in np.ndenumerate(array.values):
            row = cells[tuple(str(axis[i]) for axis, i in zip(labels, place, strict=True))]
            assert row["units"] == array.attrs.get("units", "")
            if isinstance(value, str):
                assert row["text"] == value
            else:
                read = complex(float(row["value"] or "nan"), float(row["imaginary"] or 0))
                np.testing.assert_equal(
                    type(value)(read if np.iscomplexobj(value) else read.real), value
                )
    (settings,) = (row["text"] for row in rows if row["variable"] == "attribute:system")
    assert fim.System(**json.loads(settings)) == SYSTEM


def test_a_mat_file_holds_every_array_with_its_axes_and_units(result, tmp_path):
    fim.export(result, tmp_path / "r.mat")
    content = scipy.io.loadmat(tmp_path / "r.mat", simplify_cells=True)
    about = content["about"]
    for name, variable in result.variables.items():
        read = np.reshape(content[name], variable.shape)
        if variable.dtype.kind in "UO":
            read = np.reshape(["".join(text) for text in read.flat], read.shape)
        np.testing.assert_array_equal(read, variable.values)
        assert tuple(np.atleast_1d(about["dims"][name])) == variable.dims
        assert "".join(about["units"][name]) == variable.attrs.get("units", "")
    assert fim.System(**json.loads(about["attributes"]["system"])) == SYSTEM


@pytest.mark.parametrize("subject", [TABLE.rename(draw="=draw"), fim.summarise(TABLE)])
def test_no_cell_is_a_formula(subject, tmp_path):
    fim.export(subject, tmp_path / "r.csv")
    cells = {cell for row in read_csv(tmp_path / "r.csv") for cell in (*row, *row.values())}
    assert "'=1+1" in cells
    assert not [cell for cell in cells if cell.startswith(("=", "@"))]


def test_a_summary_keeps_its_shape_and_units(tmp_path):
    summary = fim.summarise(TABLE)
    for name in ("s.csv", "s.mat"):
        fim.export(summary, tmp_path / name)
    column = [float(row["low (bit/J/Hz)"]) for row in read_csv(tmp_path / "s.csv")]
    content = scipy.io.loadmat(tmp_path / "s.mat", simplify_cells=True)
    assert column == content["low"].tolist() == summary["low"].tolist()
    assert content["scheme"].tolist() == LABELS


def test_a_refused_export_leaves_the_old_file(tmp_path):
    (tmp_path / "r.mat").write_text("old")
    with pytest.raises(ValueError, match="'a_b' in MATLAB, which is taken"):
        fim.export(xr.Dataset({"a b": 1, "a-b": 2}), tmp_path / "r.mat")
    with pytest.raises(ValueError, match=".csv or .mat"):
        fim.export(TABLE, tmp_path / "r.xlsx")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_labels_survive_latex_as_text(tmp_path):
    latex = fim.to_latex(TABLE, tmp_path / "t.tex")
    assert (tmp_path / "t.tex").read_text(encoding="utf-8") == latex
    plain = pypandoc.convert_text(latex, "plain", "latex", extra_args=["--columns=999"])
    assert set(LABELS) <= {line.strip().split("  ")[0] for line in plain.splitlines()}, plain
    assert f"${TABLE.energy_efficiency.mean().item():.2f}$" in latex


def test_a_system_table_has_every_setting_with_its_unit():
    lines = fim.to_latex(SYSTEM).splitlines()
    assert sum(line.count("&") == 2 for line in lines) == 1 + len(fim.System.model_fields)
    assert r"RIS element power & $2.5 \times 10^{-5}$ & W \\" in lines
    assert r"Noise density & $-174$ & dBm/Hz \\" in lines
