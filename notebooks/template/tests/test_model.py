"""The notebook's model, against a formula."""

from pathlib import Path

import nbformat
import numpy as np

import fim_lib as fim


def definitions():
    """What the notebook's cells that are tagged `definition` define."""
    names = {"fim": fim}
    for cell in nbformat.read(Path(__file__).parents[1] / "notebooks/study.ipynb", 4).cells:
        if "definition" in cell.metadata.get("tags", []):
            exec(cell.source, names)
    return names


def test_the_actuators_draw_the_power_of_the_formula():
    plain, mine = fim.System(), definitions()["Actuated"](actuator_power_w=0.3)
    channels = fim.draw_channels(plain, draws=4)
    allocation = fim.random_surfaces(plain, channels)
    before, after = (fim.evaluate(one, channels, allocation).total_power for one in (plain, mine))
    np.testing.assert_allclose(after - before, 0.3 * (allocation.height**2).sum("antenna"))
