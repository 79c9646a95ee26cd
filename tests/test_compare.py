"""`compare` and `summarise`."""

import sys

import numpy as np
import pytest
import scipy.stats
import xarray as xr

import fim_lib as fim

SYSTEM = fim.System()
CHANNELS = fim.draw_channels(SYSTEM, 30, seed=1)
BEST = fim.solve(SYSTEM, CHANNELS)


def best(system, channels):
    return BEST


def loud_on_odd_draws(system, channels):
    return BEST.assign(beam=BEST.beam * xr.where(BEST.draw % 2, 1e3, 1))


def quiet(system, channels):
    return BEST.assign(beam=BEST.beam / 4)


def overwrites(system, channels):
    channels.direct_gain.values[:] = 0
    return BEST


@pytest.fixture(scope="module")
def table():
    methods = {"quiet": quiet, "solver": fim.solve, "loud": loud_on_odd_draws}
    return fim.compare(SYSTEM, CHANNELS, methods)


def test_the_table_holds_each_methods_metrics(table):
    expected = fim.evaluate(SYSTEM, CHANNELS, loud_on_odd_draws(SYSTEM, CHANNELS))
    loud = table.sel(scheme="loud", drop=True)
    xr.testing.assert_equal(loud[list(expected)], expected)
    assert (loud.energy_efficiency > 0).all()
    assert (loud.feasible_energy_efficiency[1::2] == 0).all()
    assert (loud.feasible_energy_efficiency[::2] == expected.energy_efficiency[::2]).all()


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (lambda s, c: 1 / 0, "ZeroDivisionError"),
        (lambda s, c: sys.exit(1), "SystemExit"),
        (lambda s, c: None, "must be an xarray.Dataset"),
        (lambda s, c: BEST.isel(antenna=[0, 1]), "2 along 'antenna'"),
        (lambda s, c: BEST.isel(draw=[0]), "1 along 'draw'"),
        (lambda s, c: BEST.assign(height=BEST.height * np.nan), "height holds NaN"),
        (overwrites, "changed its input"),
        (lambda s, c: vars(s).update(max_power_w=1) or BEST, "changed its input"),
    ],
)
def test_a_failing_method_is_named_and_spoils_no_other(table, tmp_path, method, message):
    with pytest.warns(UserWarning, match=f"'bad' failed.*{message}"):
        mixed = fim.compare(SYSTEM, CHANNELS, {"bad": method, "quiet": quiet})
    assert message in mixed.error.sel(scheme="bad").item()
    assert not mixed.feasible.sel(scheme="bad").any()
    for name in ("feasible_energy_efficiency", "feasible_objective"):
        assert mixed[name].sel(scheme="bad").isnull().all()
    assert fim.summarise(mixed).loc["bad"].drop(["baseline", "error"]).isna().all()
    alone, beside = (t.sel(scheme="quiet").drop_vars("seconds_per_draw") for t in (table, mixed))
    xr.testing.assert_equal(alone, beside)
    fim.save(mixed, tmp_path / "table.nc")
    loaded = fim.load(tmp_path / "table.nc")
    xr.testing.assert_equal(loaded, mixed)
    assert fim.summarise(loaded).equals(fim.summarise(mixed))


def test_a_table_of_failures_still_has_every_variable(table):
    with pytest.warns(UserWarning):
        failed = fim.compare(SYSTEM, CHANNELS, {"bad": lambda s, c: None})
    assert set(failed) == set(table)
    assert "failed" in fim.to_latex(failed)


def test_bad_arguments_are_the_callers_fault():
    with pytest.raises(ValueError, match="along 'element'"):
        fim.compare(SYSTEM.replace(ris_elements=8), CHANNELS, {"best": best})
    with pytest.raises(TypeError, match="'best' is a Dataset, not a function"):
        fim.compare(SYSTEM, CHANNELS, {"best": BEST})
    with pytest.raises(TypeError, match="evaluate= must return"):
        fim.compare(SYSTEM, CHANNELS, {"best": best}, evaluate=lambda *_: xr.Dataset())


def test_methods_see_the_estimate_and_are_scored_on_the_truth():
    system, seen = SYSTEM.replace(estimation_error=0.3), []
    table = fim.compare(system, CHANNELS, {"spy": lambda s, c: seen.append(c) or BEST})
    assert seen[0].equals(fim.estimate_channels(system, CHANNELS))
    np.testing.assert_array_equal(table.sum_rate[0], fim.evaluate(SYSTEM, CHANNELS, BEST).sum_rate)


def test_a_users_scorer_replaces_ours_and_solve_is_then_no_optimum():
    def capped(system, channels, allocation):
        metrics = fim.evaluate(system, channels, allocation)
        return metrics.assign(feasible=metrics.draw < 3)

    summary = fim.summarise(fim.compare(SYSTEM, CHANNELS, {"solver": fim.solve}, capped))
    assert summary.feasible_share.item() == 0.1
    assert np.isnan(summary.share_of_optimum.item())


def test_the_summary_agrees_with_scipys_t_test(table):
    row = fim.summarise(table).loc["quiet"]
    mine, optimum, _ = table.feasible_energy_efficiency.values
    assert row.baseline == "solver"
    assert row.share_of_optimum == pytest.approx(mine.mean() / optimum.mean())
    for values, ends in [
        (mine, [row.feasible_energy_efficiency, row.low, row.high]),
        (mine - optimum, [row.difference, row.difference_low, row.difference_high]),
    ]:
        peer = scipy.stats.ttest_1samp(values, 0).confidence_interval()
        np.testing.assert_allclose(ends, [values.mean(), *peer])


def test_a_failure_shows_the_line_of_the_users_code():
    def typo(system, channels):
        return fim.solve(system, channels.no_such_variable)

    line = typo.__code__.co_firstlineno + 1
    with pytest.warns(UserWarning, match=rf"(?s)line {line}, in typo.*channels.no_such_variable"):
        fim.compare(SYSTEM, CHANNELS, {"typo": typo})


def test_a_scheme_is_picked_by_keyword(table):
    assert dict(table.sel(scheme="quiet").energy_efficiency.sizes) == {"draw": 30}


def test_any_metric_can_be_summarised(table):
    summary = fim.summarise(table, metric="total_power")
    np.testing.assert_allclose(summary.total_power, table.total_power.mean("draw"))
    assert summary.attrs["units"]["low"] == "W" and summary.attrs["label"] == "Total power"
    assert summary.share_of_optimum.equals(fim.summarise(table).share_of_optimum)
    assert len(fim.summarise(table, metric="rate")) == 4 * 4 * 3
    with pytest.raises(ValueError, match="did you mean 'sum_rate'"):
        fim.summarise(table, metric="sumrate")


def test_least_power_ranks_the_lower_first_and_charges_an_infeasible_draw_the_budget():
    system = SYSTEM.replace(objective="transmit_power", min_rate=(1e-9, 0, 0, 0), access="oma")
    served = BEST.assign(
        assigned=(BEST.user == 0) & (BEST.assigned | True), beam=BEST.beam * 0 + 0.1
    )
    methods = {
        scale: lambda s, c, scale=scale: served.assign(beam=served.beam * float(scale))
        for scale in ("1", "2", "0")
    }
    summary = fim.summarise(fim.compare(system, CHANNELS, methods), optimum="1")
    np.testing.assert_allclose(summary.feasible_objective, [0.16, 0.64, 40])
    np.testing.assert_allclose(summary.share_of_optimum, [1, 0.25, 0.004])
    assert summary.attrs["label"] == "Transmit power"


def test_without_solve_the_baseline_is_the_first_method(table):
    others = table.sel(scheme=["loud", "quiet"])
    summary = fim.summarise(others)
    assert summary.share_of_optimum.isna().all()
    assert summary.loc["loud", ["difference", "feasible_share"]].tolist() == [0, 0.5]
    assert fim.summarise(others, optimum="quiet").share_of_optimum["quiet"] == 1
    with pytest.raises(ValueError, match="did you mean 'quiet'"):
        fim.summarise(others, baseline="quite")


def test_a_sweep_has_a_row_for_each_point_and_method(table):
    sweep = xr.concat([table, table], xr.DataArray([10, 20], dims="blockage_db"), "all")
    assert fim.summarise(sweep).loc[20].round(9).equals(fim.summarise(table).round(9))
    assert "$20$ & loud &" in fim.to_latex(sweep)
