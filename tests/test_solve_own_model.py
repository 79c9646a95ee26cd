"""`solve` on subclasses of `System`, against answers that are known for them."""

import math
from functools import partial

import numpy as np
import pytest
import torch
import xarray as xr
from oracles import multistart_slsqp
from own_models import FURTHER, Amplifying, RootAmplifier, Sensing, SlowSurface
from scipy.linalg import eigh
from scipy.optimize import minimize_scalar
from test_objectives import DIMS, utility

import fim_lib as fim
from fim_lib.model.physics import combine
from fim_lib.model.system import Variable
from fim_lib.model.tensors import squared
from fim_lib.solvers.general.variables import Variables

BARE = dict(users_transmit=0, subcarriers=1, ris="none", morphing_range_wavelengths=0)


class Plain(fim.System):
    pass


class RateSplitting(fim.System):
    def variables(self):
        common = Variable(("subcarrier", "antenna"), beam=True)
        return {"common": common, "share": Variable(("user", "subcarrier"))}

    def rates(self, link):
        common, share = link.allocation.common, link.allocation.share
        signal = squared((link.rows * common[..., None, :, :]).sum(-1))
        sinr = signal / (link.received.sum(-1).mT + link.noise)
        split = share / (share.sum(-2, keepdim=True) + 1e-12)
        return super().rates(link) + split * (1 + sinr.amin(-2, keepdim=True)).log2()

    def radiated(self, link):
        return super().radiated(link) + squared(link.allocation.common).sum(-1)


class Secrecy(fim.System):
    def rates(self, link):  # The last user is the eavesdropper.
        return (super().rates(link) - (1 + link.cross_sinr[..., -1, :].mT).log2()).clamp(min=0)


class ShortPackets(fim.System):
    def rates(self, link):
        penalty = 0.6 * (1 - (1 + link.sinr) ** -2 + 1e-12).sqrt()
        return (super().rates(link) - penalty).clamp(min=0)


class ActiveElement(fim.System):
    """One amplifying element that may send 0.1 W, and adds noise of power σ²."""

    def variables(self):
        return {"gain": Variable(high=1e3)}

    def rows(self, link):
        bs_ris = link.bs_ris * link.allocation.gain[..., None, None, None]
        return combine(self, link.direct, bs_ris, link.ris_user, link.allocation.scattering)

    def noise(self, link):
        return 1 + squared(link.ris_user)[..., 0] * link.allocation.gain[..., None, None] ** 2

    def constraints(self, link):
        heard = 1 + squared(link.bs_ris * link.allocation.beam)[..., 0, 0]
        sent = heard * link.allocation.gain[..., None] ** 2 * self.noise_power_w
        return super().constraints(link) | {"ris_power": sent / 0.1 - 1}


def test_with_no_shortcuts_it_reaches_the_closed_form_search():
    channels = fim.draw_channels(Plain(), 8, seed=3)
    alone = fim.evaluate(Plain(), channels, fim.solve(Plain(), channels, effort=0.25))
    share = alone.objective * alone.feasible / utility(fim.System(), channels)
    assert share.mean() > 0.99


def test_rate_splitting_is_never_below_sdma_or_noma_and_sometimes_well_above():
    settings = BARE | dict(
        antennas_z=1, objective="sum_rate", user_weights=(1, 1.3), blockage_db=35
    )
    channels = fim.draw_channels(fim.System(**settings), 12)
    rivals = [utility(fim.System(access=name, **settings), channels) for name in ("sdma", "noma")]
    share = utility(RateSplitting(access="sdma", **settings), channels) / np.max(rivals, axis=0)
    assert share.min() > 0.9999 and share.max() > 1.03


def test_the_secrecy_beam_is_the_generalised_eigenvector():
    system = Secrecy(**BARE, access="oma", objective="sum_rate")
    direct = np.random.default_rng(0).normal(size=(8, 2, 4, 2)) @ [1, 1j] * [[0.3], [1]]
    channels = xr.Dataset({"direct": (DIMS, direct[:, :, None] * system.noise_power_w**0.5)})
    pencils = [[np.eye(4) + 10 * np.outer(h, h.conj()) for h in pair] for pair in direct]
    capacity = np.log2([eigh(*pencil)[0][-1] for pencil in pencils])
    np.testing.assert_allclose(utility(system, channels), capacity, rtol=1e-4)


def test_short_packets_switch_off_a_link_that_water_filling_would_use():
    system = ShortPackets(**BARE | dict(subcarriers=2, users_reflect=1, antennas_x=1, antennas_z=1))
    direct = np.sqrt(np.array([30, 4.5]) * system.noise_power_w).reshape(1, 1, 2, 1)
    channels = xr.Dataset({"direct": (DIMS, direct)})
    power = np.stack(np.meshgrid(*[np.linspace(0, 1, 1001)] * 2), -1)
    sinr = power * [30, 4.5]
    rate = (np.log2(1 + sinr) - 0.6 * np.sqrt(1 - (1 + sinr) ** -2)).clip(0).sum(-1)
    efficiency = rate / (1 + power.sum(-1) / 0.4)
    assert power.reshape(-1, 2)[efficiency.argmax()][1] == 0
    assert utility(system, channels).item() == pytest.approx(efficiency.max(), rel=1e-4)


@pytest.mark.parametrize("incoming", [0.03, 1.0, 30.0])
def test_an_active_element_gets_the_best_gain_within_its_power(incoming):
    one = dict(users_reflect=1, antennas_x=1, antennas_z=1, ris_elements=1, ris="reflect")
    system = ActiveElement(**BARE | one, objective="sum_rate", noise_density_dbm_hz=-50)
    direct, outgoing, unit = 0.4, 0.05, system.noise_power_w**0.5
    channels = xr.Dataset(
        {
            "direct": (DIMS, np.full((1, 1, 1, 1), 1j * direct * unit)),
            "bs_ris": (("draw", "subcarrier", "element", "antenna"), [[[[incoming * unit]]]]),
            "ris_user": (("draw", "user", "subcarrier", "element"), [[[[outgoing]]]]),
        }
    )
    most = math.sqrt(0.1 / (system.noise_power_w * (1 + 10 * incoming**2)))
    gain = min(most, incoming / (outgoing * direct))
    snr = 10 * (direct + gain * incoming * outgoing) ** 2 / (1 + (gain * outgoing) ** 2)
    assert utility(system, channels).item() == pytest.approx(math.log2(1 + snr), rel=1e-3)


def test_a_variable_without_limits_is_refused():
    class Unbounded(fim.System):
        def variables(self):
            return {"gain": Variable(high=torch.inf)}

    with pytest.raises(ValueError, match="finite limits for the variable 'gain'"):
        fim.solve(Unbounded(), fim.draw_channels(Unbounded()))


@pytest.mark.parametrize("gain_w", [8, 30])
def test_a_strong_sensing_beam_is_feasible_and_as_good_as_slsqp(gain_w):
    system = Sensing(gain_w=gain_w, access="oma", subcarriers=2)
    channels = fim.draw_channels(system, 3)
    found = utility(system, channels)
    assert found[0] > 0.99 * utility(system, channels.isel(draw=[0]), multistart_slsqp)


def test_an_active_surface_serves_every_user_and_is_as_good_as_slsqp():
    settings = dict(users_reflect=4, max_users_per_subcarrier=4, ris="reflect", ris_elements=8)
    settings |= dict(subcarrier_bandwidth_hz=1, noise_density_dbm_hz=-100, max_power_w=0.01)
    system = Amplifying(**BARE | settings, access="sdma", objective="sum_rate")
    rng = np.random.default_rng(0)

    def fading(loss_db, *shape):
        return 10 ** (-loss_db / 20) * (rng.normal(size=(1, *shape, 2)) @ [1, 1j]) / 2**0.5

    channels = xr.Dataset(
        {
            "direct": (DIMS, fading(111, 4, 1, 4)),
            "bs_ris": (("draw", "subcarrier", "element", "antenna"), fading(86, 1, 8, 4)),
            "ris_user": (("draw", "user", "subcarrier", "element"), fading(54, 4, 1, 8)),
        }
    )
    metrics = fim.evaluate(system, channels, fim.solve(system, channels))
    assert metrics.feasible.all() and (metrics.rate > 1).all()
    assert metrics.objective > 0.99 * utility(system, channels, partial(multistart_slsqp, starts=2))


def test_heights_held_in_a_narrow_band_reach_the_closed_form_on_that_band():
    system = SlowSurface(access="oma")
    channels = fim.draw_channels(system, 4)
    shifted = channels.copy()  # To an array whose flat shape lies at 0.45 wavelengths.
    for link in ("direct", "bs_ris"):
        along_y = np.sin(channels[f"{link}_elevation"]) * np.sin(channels[f"{link}_azimuth"])
        shifted[f"{link}_gain"] = channels[f"{link}_gain"] * np.exp(0.9j * np.pi * along_y)
    exact = utility(fim.System(morphing_range_wavelengths=0.1), shifted.drop_attrs())
    np.testing.assert_allclose(utility(system, channels), exact, rtol=5e-3)


def test_a_slope_that_is_not_finite_at_an_unserved_user_spoils_nothing():
    system = RootAmplifier(**BARE, access="oma")
    channels = fim.draw_channels(system, 3)
    rows = fim.channel_matrices(system, channels).rows[:, :, 0]
    gains = (abs(rows) ** 2).sum("antenna").max("user").values / system.noise_power_w

    def best(gain):
        def loss(log_power):
            power = np.exp(log_power)
            return -np.log2(1 + gain * power) / (1 + np.sqrt(10 * power) / 0.4)

        return -minimize_scalar(loss, bounds=(-12, 2), method="bounded").fun

    np.testing.assert_allclose(utility(system, channels), [*map(best, gains)], rtol=1e-4)


@pytest.mark.parametrize("name", FURTHER)
def test_models_of_other_kinds_are_feasible_and_near_or_above_slsqp(name):
    system = FURTHER[name]
    channels = fim.draw_channels(system, 1)
    peer = partial(multistart_slsqp, starts=2)
    assert utility(system, channels) > 0.95 * utility(system, channels, peer)


@pytest.mark.parametrize("drift", [0, 0.1])  # With a drift, only stage 5 finds the feasible set.
def test_the_answer_does_not_depend_on_how_a_constraint_is_scaled(drift):
    class Saturating(Sensing):
        def constraints(self, link):
            excess = super().constraints(link)
            scale = 0.3 + drift * link.allocation.height[..., :1]
            return excess | {"sensing": scale * excess["sensing"].tanh()}

    settings = dict(gain_w=30, access="oma", subcarriers=2)
    channels = fim.draw_channels(Sensing(**settings), 3)
    share = utility(Saturating(**settings), channels) / utility(Sensing(**settings), channels)
    assert share.min() > 0.95


def test_a_constraint_that_cannot_hold_is_named():
    system = Sensing(**BARE, gain_w=41, access="oma")  # Four antennas put at most 4 × 10 W there.
    with pytest.warns(UserWarning, match="nothing feasible on 2 of 2 draws.*'sensing' fails on 2"):
        fim.solve(system, fim.draw_channels(system, 2), effort=0.1)


@pytest.mark.parametrize("system", [RateSplitting(access="sdma"), Plain(group_size=2)])
def test_any_numbers_keep_the_limits_and_encoding_recovers_their_allocation(system):
    channels = fim.channel_tensors(system, fim.draw_channels(system, 3)).map(lambda x: x[:, None])
    variables, generator = Variables(system), torch.Generator().manual_seed(0)
    x = 0.5 * torch.randn(3, 5, variables.count, generator=generator, dtype=torch.float64)
    user = torch.tensor([0, 3]).expand(3, 5, system.subcarriers, 2)
    link = variables.decode(channels, user, variables.split(x))
    for name in link.excess.keys() - {"sic", "power"}:
        assert link.excess[name].max() < 1e-9, name

    user, x = variables.encode(link)
    again = variables.decode(channels, user, variables.split(x))
    np.testing.assert_allclose(again.sum_rate, link.sum_rate, rtol=0.02)
