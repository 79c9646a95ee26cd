"""`save` and `load`."""

import json
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr

import fim_lib as fim
from fim_lib.io.files import DamagedFileError, _commit, write


def sample():
    return xr.Dataset(
        {
            "single": ("draw", np.array([1 + 2j, -3j], np.complex64), {"units": "√W"}),
            "double": (("draw", "scheme"), np.array([[1e-300 + 1j], [np.nan]])),
            "feasible": ("draw", [True, False]),
            "seconds": ((), 2.5, {"units": "s"}),
            "error": ("scheme", [""]),
        },
        {"draw": [4, 7], "scheme": ["Müller's β"]},
        {"flag": True, "nothing": None, "nested": {"a": [1, 2]}},
    )


def test_everything_survives_and_is_stamped(tmp_path):
    fim.save(sample(), tmp_path / "new" / "a.nc")
    loaded = fim.load(tmp_path / "new" / "a.nc")
    xr.testing.assert_identical(loaded, sample().assign_attrs(loaded.attrs))
    assert loaded.attrs.items() >= sample().attrs.items()
    assert [loaded[name].dtype for name in ("single", "double", "feasible")] == ["F", "D", "?"]
    assert loaded.attrs["format_version"] == 2 and loaded.attrs["commit"]
    assert json.loads(loaded.attrs["versions"])["numpy"] == np.__version__


def test_a_file_of_format_1_opens_whole():
    loaded = fim.load(Path(__file__).with_name("format_1.nc"))
    xr.testing.assert_equal(loaded, sample())
    assert loaded.attrs.items() >= sample().attrs.items()


def test_a_comparison_of_format_1_opens_over_scheme():
    path = Path(__file__).with_name("format_1_comparison.nc")
    table, plain = fim.load(path), xr.load_dataset(path, engine="h5netcdf")
    xr.testing.assert_equal(table, plain.rename(method="scheme"))
    assert fim.summarise(table).loc["solver", "share_of_optimum"] == 1


@pytest.fixture(params=[1, 2])
def path(request, tmp_path):
    """`sample()` in each format."""
    fim.save(sample(), path := tmp_path / "a.nc")
    if request.param == 1:
        path.write_bytes(Path(__file__).with_name("format_1.nc").read_bytes())
    return path


def test_a_file_that_xarray_saved_again_opens_whole(path):
    plain = xr.load_dataset(path, engine="h5netcdf")
    assert plain.single.values.tolist() == [[1, 2], [0, -3]]
    plain.assign_attrs(mine="a note").to_netcdf(path, engine="h5netcdf")
    xr.testing.assert_equal(fim.load(path), sample())
    assert fim.load(path).attrs.items() >= (sample().attrs | {"mine": "a note"}).items()


def test_a_file_that_h5py_opened_or_edited_opens_whole(path):
    h5py.File(path, "r+").close()
    xr.testing.assert_equal(fim.load(path), sample())
    with h5py.File(path, "r+") as file:
        file["seconds"][...] = 7
    xr.testing.assert_equal(fim.load(path), sample().assign(seconds=7))


def test_a_failed_save_leaves_the_old_file(tmp_path):
    fim.save(sample(), tmp_path / "a.nc")
    with pytest.raises((TypeError, ValueError)):
        fim.save(xr.Dataset({"code": ("x", np.array([print], object))}), tmp_path / "a.nc")
    xr.testing.assert_equal(fim.load(tmp_path / "a.nc"), sample())
    assert [path.name for path in tmp_path.iterdir()] == ["a.nc"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: b"",
        lambda content: content.replace(np.float64(2.5).tobytes(), np.float64(3.5).tobytes()),
        lambda content: content.replace(b"ller's", b"ller'z"),
        lambda content: content.replace(b'"flag"', b'"flog"'),
        lambda content: content.replace("√W".encode(), "√V".encode()),
    ],
)
def test_damage_is_named(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DamagedFileError, match="a.nc is damaged"):
        fim.load(path)


def test_a_later_format_is_not_mistaken_for_damage(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("fim_lib.io.files.FORMAT_VERSION", 3)
        fim.save(sample(), tmp_path / "a.nc")
    with pytest.raises(ValueError, match="format version 3: upgrade"):
        fim.load(tmp_path / "a.nc")


@pytest.mark.filterwarnings("ignore:Exception ignored in")  # h5netcdf closes what it did not open.
def test_every_flipped_bit_is_named(path):
    """This includes HDF5's heap of dimensions, which has no checksum, and on which it can hang."""
    content = path.read_bytes()
    heap = content.index(b"GCOL")
    for place in [*range(56), *range(heap, heap + 200, 8), *range(56, len(content), 97), -1]:
        damaged = bytearray(content)
        damaged[place] ^= 16
        path.write_bytes(damaged)
        with pytest.raises(DamagedFileError):
            fim.load(path)


@pytest.mark.filterwarnings("ignore:Exception ignored in")
def test_hdf5s_own_checksums_guard_a_file_that_has_lost_its_digest(tmp_path):
    fim.save(sample(), path := tmp_path / "a.nc")
    path.write_bytes(content := path.read_bytes()[:-32])
    xr.testing.assert_equal(fim.load(path), sample())
    for old, new in [
        (np.float64(2.5).tobytes(), bytes(8)),
        (b"ller's", b"ller'z"),
        (b"flag", b"flog"),
    ]:
        path.write_bytes(content.replace(old, new))
        with pytest.raises(DamagedFileError):
            fim.load(path)


def test_write_gives_plain_attributes_and_the_same_small_file_each_time(tmp_path):
    attributes = {"key": "λ" * 100_000, "empty": "", "seconds": 1.5, "draws": 3}
    dataset = sample().assign(zeros=("step", np.zeros(100_000)), note="β", done=True)
    dataset.attrs = attributes
    write(dataset, path := tmp_path / "a.nc")
    content = path.read_bytes()
    assert len(content) < 250_000
    with h5py.File(path) as file:
        assert file.attrs["key"].decode() == attributes["key"]
        assert not any(h5py.h5o.get_info(item.id).ctime for item in [file, *file.values()])
    xr.testing.assert_identical(loaded := fim.load(path), dataset)
    assert loaded.dtypes == dataset.dtypes
    write(dataset, path)
    assert path.read_bytes() == content


def test_a_commit_is_dirty_for_edited_code_but_not_for_what_make_writes(tmp_path):
    def notebook(source, outputs):
        return json.dumps({"cells": [{"source": [source], "outputs": outputs}]})

    def commit_after(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        return _commit(tmp_path)

    clean = {"results/a.nc": "", "reports/a.pdf": "", "a.py": "", "a.ipynb": notebook("1", [])}
    assert commit_after(clean) == "unknown"
    for command in ("init", "add .", "-c user.name=a -c user.email=a@b.c commit -m a"):
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    made = {"results/a.nc": "new", "reports/a.pdf": "new", "a.ipynb": notebook("1", [1])}
    assert len(commit := commit_after(made)) == 12
    for edit in ({"a.py": "new"}, {"a.ipynb": notebook("2", [])}):
        assert commit_after(clean | edit) == f"{commit}-dirty"
