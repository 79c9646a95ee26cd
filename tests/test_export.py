"""Exports, read back by other programs: SciPy, pandoc, Octave, pdflatex and pgfplots."""

import csv
import json
import re
import shutil
import subprocess

import numpy as np
import pypandoc
import pytest
import scipy.io
import xarray as xr

import fim_lib as fim

SYSTEM = fim.System(users_transmit=1, subcarriers=2, ris_element_power_w=2.5e-5)
CHANNELS = fim.draw_channels(SYSTEM, 2)
ALLOCATION = fim.solve(SYSTEM, CHANNELS)
LABELS = ["=1+1", '@β, "x"', "[a]_b & 50% #1 $5 {\\bf ~<|>}", "*"]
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
        name = {"error": "error_"}.get(name, name)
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


class Active(fim.System):
    amplifier_noise_dbm: float = -90.0
    note: str = "R&D"


def broken(system, channels):
    raise ValueError('no (2, 3) "block" at 5% of $x^$ #1 {')


@pytest.fixture(scope="module")
def mixed():
    """Labels as people write them, and a method that fails."""
    labels = ["α-fair λ=0.5", r"$\beta_k=10^{-4}$, 50%", r"Müller \$5 or \$6", *LABELS]
    with pytest.warns(match="failed"):
        return fim.compare(
            SYSTEM, CHANNELS, dict.fromkeys(labels, lambda s, c: ALLOCATION) | {"bad": broken}
        )


def test_a_system_table_follows_tuples_and_subclasses():
    lines = fim.to_latex(Active(min_rate=(1, 1, 0.5, 0))).splitlines()
    assert r"Min rate & ($1$, $1$, $0.5$, $0$) & bit/s/Hz \\" in lines
    assert r"RIS position & -- & m \\" in lines
    assert r"Amplifier noise & $-90$ & dBm \\" in lines
    assert r"Note & R\&D &  \\" in lines


def test_a_comparison_table_follows_its_metric_and_marks_a_failure(mixed):
    latex = fim.to_latex(fim.summarise(mixed, metric="total_power"))
    assert "Total power (W)" in latex
    assert f"${mixed.total_power[0].mean().item():.3f}$" in latex
    assert r"bad & -- & -- & -- & -- & failed \\" in latex
    assert r"$\beta_k=10^{-4}$, 50\% &" in latex
    tiny = mixed.assign(total_power=0 * mixed.total_power + 2.5e-9).isel(draw=[0])
    assert r"& $2.500 \times 10^{-9}$ &" in fim.to_latex(fim.summarise(tiny, metric="total_power"))
    rate = SYSTEM.replace(objective="sum_rate")
    assert "(bit/s/Hz)" in fim.to_latex(fim.compare(rate, CHANNELS, {"a": lambda s, c: ALLOCATION}))


@pytest.mark.parametrize("label", [r"$\input{other}$", "$x^$"])
def test_only_mathematics_passes_between_dollars(label):
    with pytest.raises(ValueError, match="bad mathematics in"):
        fim.to_latex(TABLE.isel(scheme=[0]).assign_coords(scheme=[label]))


def test_only_a_dataset_has_a_byte_order_mark(tmp_path):
    for subject, start in [(TABLE, "\ufeffvariable,"), (fim.summarise(TABLE), "scheme,")]:
        fim.export(subject, tmp_path / "r.csv")
        assert (tmp_path / "r.csv").read_text("utf-8").startswith(start)


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {programs}")


def output(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")[-2000:]
    return done.stdout.decode()


def typeset(folder, body, preamble=""):
    """The text of the PDF that pdflatex makes."""
    (folder / "paper.tex").write_text(
        rf"\documentclass{{article}}\pdfpagewidth=60cm {preamble}\begin{{document}}{body}\end{{document}}"
    )
    output(folder, "pdflatex", "-halt-on-error", "paper.tex")
    return output(folder, "pdftotext", "-layout", "paper.pdf", "-")


@needs("pdflatex", "pdftotext")
def test_tables_compile_without_a_package(mixed, tmp_path):
    fim.to_latex(mixed, tmp_path / "a.tex")
    fim.to_latex(Active(user_weights=(1, 1, 2, 2)), tmp_path / "b.tex")
    text = typeset(tmp_path, r"\input{a}\newpage\input{b}")
    for shown in ("α-fair λ=0.5", "βk = 10−4", "$5 or $6", "(1, 1, 2, 2)"):
        assert shown in text


@needs("pdflatex", "pdftotext")
def test_pgfplots_reads_the_first_column_of_a_csv_and_any_label_of_a_dat(mixed, tmp_path):
    blockage = xr.DataArray([10, 20], dims="blockage_db")
    sweep = xr.concat([mixed, mixed], blockage, "all")
    fim.export(fim.summarise(sweep.isel(scheme=[0])), tmp_path / "s.csv")
    fim.export(fim.summarise(sweep), tmp_path / "s.dat")
    body = r"""\begin{tikzpicture}\begin{axis}
    \addplot table[col sep=comma, x=blockage_db, y={low (bit/J/Hz)}] {s.csv};
    \addplot table[x=blockage_db, y=feasible_energy_efficiency] {s.dat};
    \end{axis}\end{tikzpicture}\newpage
    \pgfplotstabletypeset[columns={scheme,feasible_energy_efficiency},
      columns/scheme/.style={string type},
      columns/feasible_energy_efficiency/.style={column name=EE, fixed zerofill}]{s.dat}"""
    text = typeset(tmp_path, body, r"\usepackage{pgfplotstable}")
    mean = f"{mixed.energy_efficiency[0].mean().item():.2f}"
    assert len(re.findall(f"α-fair λ=0.5 +{mean}", text)) == 2
    assert text.count(mean) == 2 * (mixed.sizes["scheme"] - 1)


@needs("octave")
def test_octave_reads_every_name_and_all_text(mixed, tmp_path):
    fim.export(mixed.expand_dims(case=["λ = 1 𝛼"]), tmp_path / "t.mat")
    fim.export(ALLOCATION, tmp_path / "a.mat")
    script = r"""load t.mat; assert(!any(cellfun(@iskeyword, who)) && exist("error") != 1);
    a = load("a.mat"); printf("%s\n", case_{1}, about.dims.error_{1}, scheme{1}, a.about.units.beam);
    printf("%.17g\n", energy_efficiency(1, 1, 2), imag(sum(a.beam(2, :, 1, 2))), size(draw, 1));"""
    *text, efficiency, beam, draws = output(
        tmp_path, "octave", "-qf", "--eval", script
    ).splitlines()
    assert text == ["λ = 1 𝛼", "case_", "α-fair λ=0.5", "√W"]
    assert float(efficiency) == mixed.energy_efficiency[0, 1]
    assert (float(beam), int(draws)) == (
        pytest.approx(ALLOCATION.beam[1, :, 0, 1].values.sum().imag),
        2,
    )
