"""Independent solvers in NumPy and SciPy, for problems that are small or have an exact answer."""

import itertools

import numpy as np
import torch
from scipy.optimize import minimize

import fim_lib as fim


def least_power(direct, sinr, limit):
    """The uplink's fixed point (Rashid-Farrokhi et al., 1998), for channels (U, M) over the noise.

    It rises to the least total power, so it may stop once that is past `limit`.
    """
    power = np.zeros(len(direct))
    while True:
        heard = np.eye(direct.shape[1]) + (direct.T * power) @ direct.conj()
        gain = np.einsum("um,mu->u", direct.conj(), np.linalg.solve(heard, direct.T)).real
        last, power = power, sinr / (1 + sinr) / gain
        if power.sum() > limit or np.allclose(power, last, rtol=1e-9, atol=0):
            return power.sum()


def _slsqp(system, draw, assigned, rng):
    """One run of SLSQP on a diagonal surface, with all finite differences in one batch."""
    (direct, bs_ris), ris_user = ([x.numpy() for x in p] for p in draw[:2]), draw.ris_user.numpy()
    antennas, elements, users = system.antennas, system.ris_elements, system.users
    side, on = (np.arange(users) >= system.users_transmit).astype(int), assigned.T
    cuts = np.cumsum([1, antennas, elements, 2 * elements])
    others, weight = ~np.eye(users, dtype=bool), np.array(system.user_weights or [1] * users)
    sharing = on[:, :, None] & on[:, None] & others & (system.access == "noma")
    reflects = {"reflect": np.ones(elements), "split": np.arange(elements) >= elements // 2}
    amplitude_scale = 1.0 if system.objective in ("sum_rate", "max_min_rate") else 0.1

    def decode(x):
        _, height, split, phases, entries = np.split(x, cuts, axis=1)
        if system.ris in reflects:
            split = 0 * split + reflects[system.ris] * np.pi / 2
        amplitude = np.stack([np.cos(split), np.sin(split)], 1)
        beam = np.zeros((len(x), *assigned.shape, antennas), complex)
        beam[:, assigned] = entries.copy().view(complex).reshape(len(x), -1, antennas)
        phi = amplitude * np.exp(1j * phases.reshape(amplitude.shape))
        return height, amplitude_scale * beam, phi

    def values(x):
        height, beam, phi = decode(x)
        g, big_h = (
            gain @ (steering * np.exp(1j * slope[..., None] * height[:, None, None]))
            for gain, steering, slope, _ in (direct, bs_ris)
        )
        through = ris_user * phi[:, side, None].conj()
        rows = (g.swapaxes(1, 2) + through.swapaxes(1, 2) @ big_h.swapaxes(1, 2)).conj()
        heard = np.abs(rows @ beam.transpose(0, 2, 3, 1)) ** 2
        norm = np.linalg.norm(rows, axis=-1)
        later = norm[..., :, None] > norm[..., None, :] if system.access == "noma" else others
        sinr = heard / (1 + heard @ later)
        own = np.diagonal(sinr, axis1=-2, axis2=-1)
        rate, power = np.log2(1 + own).sum(1), (np.abs(beam) ** 2).sum((1, 3))
        total = system.static_power_w + power.sum(1) / system.amplifier_efficiency
        loss = {
            "energy_efficiency": -rate @ weight / total,
            "sum_rate": -rate @ weight,
            "transmit_power": np.log(power.sum(1)),
            "max_min_rate": -x[:, 0],  # x[0] is a level that every weighted rate must reach.
        }[system.objective]
        sic = np.where(later, np.log1p(sinr) - np.log1p(own)[:, :, None] - 1e-6, 1)[:, sharing]
        slacks = rate - system.min_rate, 1 - power / system.max_power_w, sic
        return np.column_stack([loss, rate - weight * x[:, :1], *slacks])

    last = {}

    def linearised(x):
        if not np.array_equal(x, last.get("x", [])):
            each = values(np.vstack([x, x + 1e-7 * np.eye(len(x))]))
            last.update(x=x.copy(), result=(each[0], ((each[1:] - each[0]) / 1e-7).T.copy()))
        return last["result"]

    span, free = system.morphing_range_wavelengths, 2 * assigned.sum() * antennas
    angles = rng.uniform(0, 2 * np.pi, 3 * elements)
    x = np.concatenate([[-1], rng.uniform(0, span, antennas), angles, rng.normal(size=free)])
    x = minimize(
        lambda x: linearised(x)[0][0],
        x,
        jac=lambda x: linearised(x)[1][0],
        method="SLSQP",
        bounds=[(None, None)] + [(0, span)] * antennas + [(None, None)] * (len(x) - antennas - 1),
        constraints={
            "type": "ineq",
            "fun": lambda x: linearised(x)[0][1:],
            "jac": lambda x: linearised(x)[1][1:],
        },
        options={"maxiter": 200, "ftol": 1e-6},
    ).x
    height, beam, phi = (torch.from_numpy(part[0]) for part in decode(x[None]))
    return fim.Allocation(height, beam, torch.from_numpy(assigned * 1.0), phi[..., None, None])


def enumerate_slsqp(system, channels, starts=2):
    """The best of SLSQP on every assignment that leaves out no subcarrier, and no user in need."""
    masks = np.array(list(itertools.product([False, True], repeat=system.users)))
    masks = masks[(masks.sum(1) >= 1) & (masks.sum(1) <= system.users_per_subcarrier)]
    choices = [np.stack(each, 1) for each in itertools.product(masks, repeat=system.subcarriers)]
    needs = (np.array(system.min_rate) > 0) | (system.objective == "max_min_rate")
    choices = [assigned for assigned in choices if (assigned.any(1) >= needs).all()]
    tensors, rng = fim.channel_tensors(system, channels), np.random.default_rng(0)

    def best(index):
        draw = tensors.map(lambda values: values[index])
        runs = [_slsqp(system, draw, assigned, rng) for assigned in choices * starts]
        stacked = fim.Allocation(*map(torch.stack, zip(*runs, strict=True)))
        winner = fim.score(system, draw, stacked).feasible_utility.nan_to_num().argmax()
        return fim.Allocation(*(part[winner, None] for part in stacked))

    return fim.allocation_dataset(system, channels, map(best, range(channels.sizes["draw"])))


def _slsqp_on_model(system, draw, assigned, rng):
    """One run of SLSQP on a diagonal surface and raw beams, reading nothing but the model."""
    own = system.variables()
    sizes = {"level": (), "height": (system.antennas,), "angles": (3, system.ris_elements)}
    sizes["beam"] = (int(assigned.sum()), system.antennas, 2)
    for name, variable in own.items():
        sizes[name] = (*(system.sizes[dim] for dim in variable.dims), *[2] * variable.beam)
    counts = [int(np.prod(shape)) for shape in sizes.values()]
    amplitude = 10 ** rng.uniform(-1.5, -0.5) * system.max_power_w**0.5

    def link(x):
        parts = zip(sizes.items(), torch.from_numpy(x).split(counts, 1), strict=True)
        x = {name: part.reshape(len(x), *shape).contiguous() for (name, shape), part in parts}
        beam = torch.zeros(len(x["level"]), *assigned.shape, system.antennas, dtype=torch.cdouble)
        beam[:, assigned] = amplitude * torch.complex(*x["beam"].unbind(-1))
        split = x["angles"][:, 0] if system.splits_energy else 0 * x["angles"][:, 0] + np.pi / 2
        phi = torch.stack([split.cos(), split.sin()], 1) * torch.exp(1j * x["angles"][:, 1:])
        height = system.morphing_range_wavelengths * x["height"].sin() ** 2
        values = {
            name: amplitude * torch.complex(*x[name].unbind(-1))
            if one.beam
            else one.low + (one.high - one.low) * x[name].sin() ** 2
            for name, one in own.items()
        }
        alpha = assigned.double().expand(beam.shape[:-1])
        chosen = system.allocation(height, beam, alpha, phi[..., None, None], **values)
        return fim.Downlink(system, draw, chosen)

    def slacks(x):  # x[0] is a level that every log utility must reach.
        at = link(x)
        kept = ("users_per_subcarrier", "height", "binary", "scattering")
        excess = [e for name, e in at.excess.items() if name not in kept and "_range" not in name]
        above = at.utilities.clamp(min=1e-12).log() - torch.from_numpy(x[:, :1])
        return torch.cat([above, -torch.cat(excess, 1).asinh() - 1e-6], 1).numpy()

    def jacobian(x):
        each = slacks(np.vstack([x, x + 1e-7 * np.eye(len(x))]))
        return ((each[1:] - each[0]) / 1e-7).T.copy()

    x = rng.normal(size=sum(counts))
    limits = {"type": "ineq", "fun": lambda x: slacks(x[None])[0], "jac": jacobian}
    slope = -np.eye(len(x))[0]
    options = {"maxiter": 150, "ftol": 1e-6}
    found = minimize(
        lambda x: -x[0], x, jac=lambda x: slope, method="SLSQP", constraints=limits, options=options
    )
    return link(found.x[None])


def multistart_slsqp(system, channels, starts=4):
    """For any model, the best of SLSQP from random points, with every slot given to a random user."""
    tensors, rng = fim.channel_tensors(system, channels), np.random.default_rng(0)

    def assignment():
        order = torch.from_numpy(rng.random((system.users, system.subcarriers))).argsort(0)
        return order < system.users_per_subcarrier

    def best(index):
        draw = tensors.map(lambda values: values[index : index + 1])
        runs = [_slsqp_on_model(system, draw, assignment(), rng) for _ in range(starts)]
        return max(runs, key=lambda run: run.metrics().feasible_utility.nan_to_num()).allocation

    return fim.allocation_dataset(system, channels, map(best, range(channels.sizes["draw"])))
