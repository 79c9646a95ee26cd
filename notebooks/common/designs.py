"""The arrays and surfaces that the studies of surfaces, size and power compare."""

import xarray as xr

import fim_lib as fim

ARRAYS = {"FIM": {}, "rigid": {"morphing_range_wavelengths": 0}}
SURFACES = {"STAR": "star", "split": "split", "D-RIS": "reflect", "no RIS": "none"}


def best_found(study: fim.Study, changes: dict, over: str, name: str) -> xr.DataArray:
    """The best EE found for each of `changes`, with each array and surface, on paired draws."""
    systems = {
        (value, array, surface): study.system.replace(ris=ris, **shape, **change)
        for value, change in changes.items()
        for array, shape in ARRAYS.items()
        for surface, ris in SURFACES.items()
    }
    result = study.sweep(systems, {"solver": fim.solve}, (over, "array", "surface"), name=name)
    return result.feasible_energy_efficiency.sel(scheme="solver", drop=True)
