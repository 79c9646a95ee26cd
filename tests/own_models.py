"""Models as follow-up papers state them, written with the documented methods alone."""

import math

import torch

import fim_lib as fim

SMALL = dict(users_transmit=1, users_reflect=2, subcarriers=2)


class Sensing(fim.System):
    """A beam of its own must put `gain_w` on a target, and the users hear it as noise."""

    gain_w: float

    def variables(self):
        return {"sense": fim.Variable(("subcarrier", "antenna"), beam=True)}

    def noise(self, link):
        return 1 + (link.rows * link.allocation.sense[..., None, :, :]).sum(-1).abs() ** 2

    def radiated(self, link):
        return super().radiated(link) + (link.allocation.sense.abs() ** 2).sum(-1)

    def constraints(self, link):
        phase = 1.3 * torch.arange(self.antennas) + 4.9 * link.allocation.height
        on_target = (link.allocation.sense * torch.exp(-1j * phase)[..., None, :]).sum(-1)
        gain = (on_target.abs() ** 2).sum(-1, keepdim=True)
        return super().constraints(link) | {"sensing": 1 - gain / self.gain_w}


class Amplifying(fim.System):
    """A reflecting surface whose elements amplify and add noise, within a power of their own."""

    def variables(self):
        return {"gain_db": fim.Variable(("element",), 0, 70)}

    def _outgoing(self, link):
        chosen = link.allocation
        entries = chosen.scattering[..., 1, :, 0, 0] * 10 ** (chosen.gain_db / 20)
        return link.ris_user.conj() * entries[..., None, None, :]

    def rows(self, link):
        through = torch.einsum("...unk,...knm->...unm", self._outgoing(link), link.bs_ris.conj())
        return link.direct.conj() + through

    def noise(self, link):
        return 1 + (self._outgoing(link).abs() ** 2).sum(-1)

    def constraints(self, link):
        beam = link.allocation.beam * link.allocation.assigned[..., None]
        arriving = torch.einsum("...knm,...unm->...kun", link.bs_ris.conj(), beam).abs() ** 2
        sent = 10 ** (link.allocation.gain_db / 10) * (arriving.sum((-2, -1)) + self.subcarriers)
        excess = self.noise_power_w * sent.sum(-1, keepdim=True) / 1e-4 - 1
        return super().constraints(link) | {"ris_power": excess}


class SlowSurface(fim.System):
    """No antenna is more than 0.05 wavelengths from half a wavelength."""

    def constraints(self, link):
        step = ((link.allocation.height - 0.5) / 0.05) ** 2 - 1
        return super().constraints(link) | {"step": step}


class RootAmplifier(fim.System):
    """The amplifier's draw grows with each stream's amplitude, whose slope at 0 is not finite."""

    def power(self, link):
        sent = link.allocation.assigned * link.allocation.beam.abs().square().sum(-1)
        return self.static_power_w + (10 * sent).sqrt().sum((-2, -1)) / 0.4


class Harvesting(fim.System):
    """The last user decodes nothing, and must fill a logistic rectifier to 60% of its ceiling."""

    def rates(self, link):
        return super().rates(link) * (torch.arange(self.users) < self.users - 1)[:, None]

    def constraints(self, link):
        heard = link.received[..., -1, :].sum((-2, -1))[..., None]
        return super().constraints(link) | {"harvest": 0.6 - (heard / 500 - 4).sigmoid()}


class CoarseConverters(fim.System):
    """Converters of `bits` bits draw power, and distort in proportion to all that is received."""

    def variables(self):
        return {"bits": fim.Variable(low=1, high=12)}

    def noise(self, link):
        return 1 + 2.7 * 4 ** -link.allocation.bits[..., None, None] * link.received.sum(-1).mT

    def power(self, link):
        return super().power(link) + 0.004 * 2**link.allocation.bits


class ProportionallyFair(fim.System):
    """The geometric mean of the users' rates, over the power."""

    def objective_value(self, link):
        return link.user_rate.prod(-1) ** (1 / self.users) / link.total_power


class Deadline(fim.System):
    """The time until the last user has its file, with a limit on the energy spent until then."""

    def _times(self, link):
        return 10 * torch.arange(1, self.users + 1) / (link.user_rate + 1e-9)

    def objective_value(self, link):
        return self._times(link)

    @property
    def goal(self):
        return fim.Goal("Delay", "s", minimise=True, infeasible=100)

    def constraints(self, link):
        energy = self._times(link) * link.transmit_power[..., None]
        return super().constraints(link) | {"energy": energy / 2 - 1}


class TurningMembrane(fim.System):
    """The array turns a pattern with side lobes, and neighbours differ by 0.1 wavelengths at most."""

    def variables(self):
        return {"bearing": fim.Variable(low=-math.pi, high=math.pi, units="rad")}

    def rows(self, link):
        off_axis = link.allocation.bearing[..., None] - 1.7 * (torch.arange(self.users) - 1)
        return super().rows(link) * (0.05 + torch.sinc(1.5 * off_axis) ** 2)[..., None, None]

    def constraints(self, link):
        bend = link.allocation.height.diff().abs() / 0.1 - 1
        return super().constraints(link) | {"bend": bend}


FURTHER = {
    "harvesting": Harvesting(**SMALL, access="sdma"),
    "converters": CoarseConverters(**SMALL, access="sdma", max_users_per_subcarrier=3),
    "fairness": ProportionallyFair(**SMALL),
    "deadline": Deadline(**SMALL, access="sdma", power_budget="total"),
    "membrane": TurningMembrane(**SMALL, access="oma"),
}
