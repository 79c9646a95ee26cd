"""The explorers in JupyterLab, driven by a real browser."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import numpy as np
import pytest
import reference
import torch
from playwright.sync_api import expect, sync_playwright

import fim_lib as fim
from fim_lib.solvers.closed_form import closed_form

NOTEBOOK = Path(__file__).parents[1] / "notebooks/explore/explorers.ipynb"
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
PATIENCE_S = 180

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH, to drive JupyterLab")


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return tmp_path_factory.mktemp("output")


@pytest.fixture(scope="module")
def histories(output):
    curves = {"default": {}, "ddpg": {"agent": "ddpg"}}
    return fim.Study("smoke", output=output, workers=1).train(curves)


@pytest.fixture(scope="module")
def lab(tmp_path_factory, output, histories):
    """The address of a private JupyterLab on loopback that holds a copy of the notebook."""
    home, token = tmp_path_factory.mktemp("lab"), secrets.token_hex()
    notebook = nbformat.read(NOTEBOOK, 4)
    for cell in notebook.cells:
        if "parameters" in cell.metadata.get("tags", []):
            cell.source += '\nprofile = "smoke"'
        if cell.cell_type == "code":
            cell.outputs = []
    nbformat.write(notebook, home / NOTEBOOK.name)
    settings = home / "config/lab/user-settings/@jupyterlab/notebook-extension"
    settings.mkdir(parents=True)
    (settings / "tracker.jupyterlab-settings").write_text('{"windowingMode": "none"}')
    private = {
        f"JUPYTER_{name.upper()}_DIR": str(home / name) for name in ("config", "data", "runtime")
    }
    env = os.environ | private | {"JUPYTER_TOKEN": token, "FIM_OUTPUT": str(output)}
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with (home / "log.txt").open("w") as log:
        command = [sys.executable, "-m", "jupyterlab", *options]
        server = subprocess.Popen(command, cwd=home, env=env, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + PATIENCE_S
        while "is running at" not in (home / "log.txt").read_text():
            assert server.poll() is None and time.monotonic() < deadline, f"see {home}/log.txt"
            time.sleep(0.2)
        url = json.loads(next(home.glob("runtime/jpserver-*.json")).read_text())["url"]
        yield f"{url}lab/tree/{NOTEBOOK.name}?token={token}"
    finally:
        server.terminate()
        server.wait(PATIENCE_S)


@pytest.fixture(scope="module")
def page(lab, output):
    stored = {path: path.stat().st_mtime_ns for path in output.rglob("*")}
    expect.set_options(timeout=1000 * PATIENCE_S)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.set_default_timeout(1000 * PATIENCE_S)
        page.goto(lab)
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        page.wait_for_function(
            f"{kernel}?.connectionStatus == 'connected' && {kernel}.status == 'idle'"
        )
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
        yield page
        browser.close()
    assert {path: path.stat().st_mtime_ns for path in output.rglob("*")} == stored


def after(box, action):
    """The numbers in an explorer's readout, once `action` has changed them and the picture."""
    readout, picture = box.locator(".widget-html-content"), box.locator("img")
    expect(readout).to_contain_text("drawn in")
    text, source = readout.inner_text().partition(" · drawn")[0], picture.get_attribute("src")
    action()
    expect(readout).not_to_contain_text(f"{text} · drawn")
    expect(picture).not_to_have_attribute("src", source)
    return {name: float(x) for name, x in re.findall(r"(\w+) (\d+\.\d+)", readout.inner_text())}


def slide(box, label, share):
    """Click a slider's track at a share of its length, and return the value that it then shows."""
    control = box.locator(".widget-slider", has_text=label)
    track = control.locator(".noUi-base")
    position = {"x": track.bounding_box()["width"] * share, "y": 2}
    numbers = after(box, lambda: track.click(position=position))
    return float(control.locator(".widget-readout").inner_text()), numbers


def efficiency_at(system, draw, height):
    """The closed form at `height`, shown to two decimals, with the better of the two known Φ."""
    channels = fim.draw_channels(system, draw + 1).isel(draw=[draw])
    arrays, values = {name: array.values[0] for name, array in channels.items()}, []
    for solved in (system, system.replace(morphing_range_wavelengths=0)):
        blocks = fim.solve(solved, channels).scattering.values[0]
        rows = reference.rows(system, arrays, height, blocks) / system.noise_power_w**0.5
        allocation = closed_form(system, *(torch.tensor(x[None]) for x in (rows, height, blocks)))
        allocation = fim.allocation_dataset(system, channels, allocation)
        values.append(fim.evaluate(system, channels, allocation).energy_efficiency.item())
    return pytest.approx(max(values), rel=1e-3)


def efficiency(system, draw=0):
    channels = fim.draw_channels(system, draw + 1).isel(draw=[draw])
    value = fim.evaluate(system, channels, fim.solve(system, channels)).energy_efficiency.item()
    return pytest.approx(value, abs=2e-3)


def test_morphing_follows_its_sliders_and_optimises(page):
    box, system = page.locator(".explorer-morphing"), fim.System()
    draw, flat = slide(box, "Draw", 0.3)
    rigid = efficiency(system.replace(morphing_range_wavelengths=0), int(draw))
    assert flat["yours"] == rigid and flat["rigid"] == rigid
    height, bent = slide(box, "Height 1 (λ)", 0.4)
    assert bent["yours"] != rigid
    assert bent["yours"] == efficiency_at(system, int(draw), np.array([0, height, 0, 0]))
    best = after(box, box.get_by_role("button", name="Optimise").click)
    assert best["yours"] == best["optimum"] == efficiency(system, int(draw))
    large = after(box, lambda: box.get_by_label("Array").select_option(label="8 × 8"))
    assert large["yours"] == efficiency(system.replace(antennas_x=8, antennas_z=8), int(draw))


def test_splitting_follows_its_sliders_and_optimises(page):
    box = page.locator(".explorer-splitting")
    optimise = box.get_by_role("button", name="Optimise").click
    blockage, start = slide(box, "Blockage", 0.7)
    system = fim.System(blockage_db=blockage)
    assert start["yours"] < start["optimum"] == efficiency(system)
    assert slide(box, "Split 2", 0.9)[1]["yours"] != start["yours"]
    slide(box, "Gain", 0.8)
    expect(box).to_contain_text("(3g) FAILS")
    assert after(box, optimise)["yours"] == efficiency(system)
    expect(box).to_contain_text("(3g) holds")
    after(box, lambda: box.get_by_label("RIS").select_option(label="none"))
    expect(box.locator(".widget-html-content")).to_contain_text("holds")
    after(box, lambda: box.get_by_label("RIS").select_option(label="half and half"))
    assert after(box, optimise)["yours"] == efficiency(system.replace(ris="split"))


def test_runs_shows_the_stored_curves(page, histories):
    box = page.locator(".explorer-runs")
    after(box, lambda: box.get_by_label("Runs").select_option(index=[0, 1]))
    after(box, lambda: box.get_by_label("Metric").select_option(label="Total power (W)"))
    default, ddpg = histories.total_power.isel(episode=-1).mean("seed").values
    expect(box).to_contain_text(f"default (local): {default:.3g} over 2 seed")
    expect(box).to_contain_text(f"agent=ddpg (local): {ddpg:.3g} over 2 seed")
