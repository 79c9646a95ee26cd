"""`solve` on subclasses of `System`, against answers that are known for them."""

import math

import numpy as np
import pytest
import torch
import xarray as xr
from scipy.linalg import eigh
from test_objectives import DIMS, utility

import fim_lib as fim
from fim_lib.model.physics import combine
from fim_lib.model.system import Variable
from fim_lib.model.tensors import squared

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
    alone = fim.evaluate(Plain(), channels, fim.solve(Plain(), channels, effort=0.24))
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
