"""Trace street.npz, the scene of your_channels: `python trace_street.py`, with sionna-rt 2.2.

The site is the street canyon that Sionna RT ships, at 10 GHz. A base station on a mast looks down
the main street, and a RIS stands at the mouth of a side street. Users 0 to 11 are behind the RIS,
in that side street, and users 12 to 23 are before it. All antennas are isotropic.
"""

from pathlib import Path

import numpy as np
import sionna.rt as rt

import fim_lib as fim

site = rt.load_scene(rt.scene.simple_street_canyon)
site.frequency = 10e9
site.tx_array = rt.PlanarArray(num_rows=1, num_cols=1, pattern="iso", polarization="V")
site.rx_array = site.tx_array
site.add(rt.Transmitter("bs", position=[-45, 0, 12], orientation=[0, 0.2, 0]))
site.add(rt.Transmitter("ris", position=[-23, 9, 4], orientation=[-np.pi / 2, 0, 0]))
site.add(rt.Receiver("ris input", position=[-23, 9, 4]))
rng = np.random.default_rng(0)
behind = rng.uniform([-29, 12, 1.5], [-18, 35, 1.5], (12, 3))
before = rng.uniform([-30, -7, 1.5], [10, 7, 1.5], (12, 3))
for user, position in enumerate([*behind, *before]):
    site.add(rt.Receiver(f"user {user}", position=position.tolist()))

paths = rt.PathSolver()(site, max_depth=3, refraction=False, samples_per_src=200_000, seed=0)
scene = fim.scene_from_sionna(site, paths, ris="ris")

# Each link as (field of Rays, path), filled up with paths of no gain.
links = [np.array(rays) for rays in [scene.bs_ris, *scene.direct, *scene.ris_user]]
most = max(link.shape[1] for link in links)
table = np.array([np.pad(link, [(0, 0), (0, most - link.shape[1])]) for link in links], "complex64")
layout = ["user_position_m", "bs_position_m", "ris_position_m", "bs_axes", "ris_axes"]
np.savez_compressed(
    Path(__file__).with_name("street.npz"),
    links=table,
    **{name: getattr(scene, name) for name in layout},
)
