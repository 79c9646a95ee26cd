"""The intervals cover what they say, at the sample sizes in use."""

import numpy as np
import pytest
import xarray as xr

from fim_lib.analysis.statistics import interval, ratio_interval

TRIALS = 20_000


def covered(estimate, truth):
    return float(((estimate.low <= truth) & (truth <= estimate.high)).mean())


@pytest.mark.parametrize("count", [3, 5, 10, 500])
def test_the_intervals_cover_95_percent(count):
    """The optimum is skewed over channels, as EE is, and an agent reaches 90% ± 5% of it."""
    rng = np.random.default_rng(0)
    shape = (TRIALS // (1 + count // 100), count)
    optimum = xr.DataArray(rng.gamma(25, 0.9, shape), dims=("trial", "draw"))
    score = optimum * rng.normal(0.9, 0.05, shape)
    assert covered(interval(optimum), 22.5) == pytest.approx(0.95, abs=0.01)
    assert covered(interval(score - optimum), -2.25) == pytest.approx(0.95, abs=0.01)
    assert covered(ratio_interval(score, optimum), 0.9) == pytest.approx(0.95, abs=0.01)


@pytest.mark.filterwarnings("error")
def test_a_failure_is_never_skipped_and_one_sample_has_no_interval():
    assert interval(xr.DataArray([1, np.nan, 2], dims="draw")).to_dataarray().isnull().all()
    one = interval(xr.DataArray([3], dims="draw"))
    assert one["mean"] == 3 and one.low.isnull() and one.high.isnull()


def test_a_fixed_reference_only_scales_the_interval():
    values = xr.DataArray([1.0, 4.0, 2.0], dims="draw")
    xr.testing.assert_allclose(ratio_interval(values, xr.DataArray(2)), interval(values) / 2)
