"""The closed form on labelled datasets, for methods that choose only the surfaces."""

import xarray as xr

from fim_lib.model import datasets
from fim_lib.model.channels import estimate_channels
from fim_lib.model.evaluation import downlinks
from fim_lib.model.system import System
from fim_lib.solvers import closed_form as on_tensors


def closed_form(system: System, channels: xr.Dataset, surfaces: xr.Dataset) -> xr.Dataset:
    """The allocation with the optimal users, beams and powers for the given surfaces.

    `surfaces` holds `scattering`, unless there is no RIS, and `height`, which is otherwise flat.
    Like every method, this sees only the estimate under `estimation_error`.
    """
    channels = estimate_channels(system, channels)
    if obstacle := on_tensors.closed_form_obstacle(system):
        raise ValueError(f"the closed form is not proven for {obstacle}; use solve")
    given = datasets.completed(system, channels, surfaces)
    if system.has_ris and "scattering" not in surfaces:
        raise ValueError("surfaces: the variable 'scattering' is missing")
    parts = (
        on_tensors.closed_form(
            system, link.rows, link.allocation.height, link.allocation.scattering
        )
        for link in downlinks(system, channels, given)
    )
    return datasets.allocation_dataset(system, channels, parts)
