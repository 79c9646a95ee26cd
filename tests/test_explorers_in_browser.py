"""The explorers in JupyterLab with its default settings, driven by a real browser."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

import fim_lib as fim

ROOT = Path(__file__).parents[1]
CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
PATIENCE_S = 180
WIDE, NARROW = {"width": 1400, "height": 900}, {"width": 800, "height": 900}
KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"

# Each notebook imports this: a redraw lasts while the file `hold` exists, however fast the machine is.
SLOW = """
import os, time
from explorers import display

def image(figure, image=display.image):
    while os.path.exists("hold"):
        time.sleep(0.02)
    return image(figure)

display.image = image
"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH, to drive JupyterLab")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A copy of the explorers on the smoke profile."""
    home = tmp_path_factory.mktemp("lab") / "explore"
    shutil.copytree(ROOT / "notebooks/explore/explorers", home / "explorers")
    (home / "slow.py").write_text(SLOW)
    for name in ("fim_morphing", "ris_splitting", "runs"):
        notebook = nbformat.read(ROOT / f"notebooks/explore/{name}.ipynb", 4)
        (cell,) = [c for c in notebook.cells if "parameters" in c.metadata.get("tags", [])]
        cell.source = cell.source.replace('"paper"', '"smoke"; import slow')
        cell.source = cell.source.replace("own_runs = []", 'own_runs = ["mine.nc"]')
        nbformat.write(notebook, home / f"{name}.ipynb")
    return home


@pytest.fixture(scope="module")
def lab(home):
    """The address and token of a private JupyterLab on loopback."""
    token, folders = secrets.token_hex(), ("config", "data", "runtime")
    private = {f"JUPYTER_{name.upper()}_DIR": str(home / f".{name}") for name in folders}
    env = os.environ | private | {"JUPYTER_TOKEN": token, "FIM_OUTPUT": str(home / "output")}
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    settings = home / ".config/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    with (home / "log.txt").open("w") as log:
        command = [sys.executable, "-m", "jupyterlab", *options]
        server = subprocess.Popen(command, cwd=home, env=env, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + PATIENCE_S
        while "is running at" not in (home / "log.txt").read_text():
            assert server.poll() is None and time.monotonic() < deadline, f"see {home}/log.txt"
            time.sleep(0.2)
        yield json.loads(next(home.glob(".runtime/jpserver-*.json")).read_text())["url"], token
    finally:
        server.terminate()
        server.wait(PATIENCE_S)


@pytest.fixture(scope="module")
def page(lab):
    expect.set_options(timeout=1000 * PATIENCE_S)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport=WIDE)
        page.set_default_timeout(1000 * PATIENCE_S)
        page.goto("{}lab?token={}".format(*lab))
        page.wait_for_function("window.jupyterapp")
        page.evaluate("jupyterapp.restored.then(() => null)")
        yield page
        browser.close()


def command(page, name, **arguments):
    script = "([name, args]) => jupyterapp.commands.execute(name, args).then(() => null)"
    page.evaluate(script, [name, arguments])


def wait_for_kernel(page):
    ready = f"{KERNEL}?.connectionStatus == 'connected' && {KERNEL}.status == 'idle'"
    page.wait_for_function(ready)


def run_all(page):
    wait_for_kernel(page)
    command(page, "notebook:run-all-cells")
    expect(page.locator(".explorer img").first).to_be_visible()


def notebook_call(page, call):
    page.evaluate(f"async () => {{ await jupyterapp.shell.currentWidget.{call}; }}")


def close_notebook(page):
    for call in ("context.save()", "sessionContext.shutdown()", "dispose()"):
        notebook_call(page, call)


@contextmanager
def explorer(page, name):
    """A notebook, opened and run as its first line says."""
    command(page, "docmanager:open", path=f"{name}.ipynb")
    try:
        run_all(page)
        yield page.locator(".explorer")
    finally:
        close_notebook(page)


@contextmanager
def held(home):
    (home / "hold").touch()
    try:
        yield
    finally:
        (home / "hold").unlink()


def slide(box, label, share):
    """Click a slider's track at a share of its length, and return the value that it then shows."""
    control = box.locator(".widget-slider", has_text=label)
    track, readout = control.locator(".noUi-base"), control.locator(".widget-readout")
    before = readout.inner_text()
    track.click(position={"x": track.bounding_box()["width"] * share, "y": 2})
    expect(readout).not_to_have_text(before)
    expect(control.locator(".noUi-state-tap")).to_have_count(0)  # Sliding handles ignore clicks.
    return readout.inner_text()


def shown(box, settings):
    """The numbers of the view that names `settings`, once it is drawn."""
    expect(box.locator(".explorer-settings")).to_contain_text(settings)
    expect(box).not_to_contain_class("explorer-busy")
    texts = box.locator(".explorer-number").all_inner_texts()
    return {name.rstrip(":"): float(x) for name, _, x in (t.rpartition(" ") for t in texts)}


def check_reason(control, text):
    """The sentence shows just under the control."""
    reason = control.locator("xpath=following-sibling::*")
    expect(reason).to_have_text(text)
    expect(reason).to_be_visible()
    above, below = control.bounding_box(), reason.bounding_box()
    assert (below["x"], below["y"]) == pytest.approx(
        (above["x"], above["y"] + above["height"]), abs=3
    )


def saved_picture(page, path):
    """The text of the still picture that Save writes."""
    notebook_call(page, "context.save()")
    outputs = [
        output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", [])
    ]
    (still,) = [output.data["text/html"] for output in outputs if "text/html" in output.data]
    return still


def best_found(system, draw=0):
    channels = fim.draw_channels(system, int(draw) + 1).isel(draw=[int(draw)])
    value = fim.evaluate(system, channels, fim.solve(system, channels)).energy_efficiency.item()
    return pytest.approx(value, rel=1e-3)  # Optimise may polish the last digits.


def check_layout(page, box):
    """Controls and picture are on the first screen, and a narrow window shrinks no label."""
    pictures, controls = box.locator("img"), box.locator(".explorer-row > :visible")
    try:
        for size in (WIDE, NARROW):
            page.set_viewport_size(size)
            page.locator(".jp-Notebook h2").first.scroll_into_view_if_needed()
            for control in controls.all():
                expect(control).to_be_in_viewport(ratio=0.99)
            for picture in pictures.all() if size == WIDE else [pictures.first]:
                expect(picture).to_be_in_viewport(ratio=0.99 if size == WIDE else 0.5)
            for picture in pictures.all():
                assert picture.bounding_box()["width"] >= 0.95 * int(picture.get_attribute("width"))
            cut = "all => all.filter(x => x.scrollWidth > x.clientWidth + 1).map(x => x.innerText)"
            assert box.locator(".widget-label, .widget-readout").evaluate_all(cut) == []
    finally:
        page.set_viewport_size(WIDE)


def check_still(page, text):
    """Only the still picture shows: it says that it is one, and what it was drawn for."""
    still = page.locator(".explorer-still")
    expect(still.locator("img").first).to_be_visible()
    assert still.locator("img").first.evaluate("image => image.naturalWidth") > 0
    expect(still).to_contain_text("This is a still picture")
    expect(still).to_contain_text(text)
    expect(page.locator(".explorer")).to_be_hidden()
    expect(page.get_by_text("model not found")).to_be_hidden()


class TestMorphing:
    @pytest.fixture(scope="class")
    @classmethod
    def box(cls, page):
        with explorer(page, "fim_morphing") as box:
            yield box

    def test_layout(self, page, box):
        expect(page.locator(".explorer-still")).to_be_hidden()
        check_layout(page, box)
        shape = box.locator(".widget-dropdown", has_text="Shape")
        check_reason(shape, "A dome needs 3 antennas in a row.")

    def test_a_redraw_is_marked_and_can_be_interrupted(self, page, box, home):
        with held(home):
            slide(box, "Draw", 0.3)
            expect(box.locator(".explorer-status")).to_have_text("Drawing…")
            expect(box.locator(".explorer-view > div")).to_have_css("opacity", "0.25")
            command(page, "kernelmenu:interrupt")
            expect(box.locator(".explorer-problem")).to_contain_text("Interrupted")
            expect(box.locator(".explorer-number, img")).to_have_count(0)
        box.get_by_role("button", name="Redraw").click()
        expect(box.locator("img")).to_have_count(3)
        draw = slide(box, "Draw", 0.6)
        numbers = shown(box, f"draw {draw},")
        rigid = best_found(fim.System(morphing_range_wavelengths=0), draw)
        assert numbers == {
            "yours": rigid,
            "rigid": rigid,
            "best found": best_found(fim.System(), draw),
        }

    def test_optimise_waits_for_the_last_drag(self, box, home):
        with held(home):
            slide(box, "Height 2", 0.3)
            expect(box).to_contain_class("explorer-busy")
            slide(box, "Height 2", 0.8)  # The browser holds this one back.
            box.get_by_role("button", name="Optimise").click()
        shown(box, "shape: best found")
        draw = slide(box, "Draw", 0.1)  # Its answer comes after all that was sent before.
        numbers = shown(box, f"draw {draw},")
        expect(box.locator(".explorer-settings")).to_contain_text("shape: best found")
        assert numbers["yours"] == numbers["best found"] == best_found(fim.System(), draw)

    def test_optimise_never_lowers_a_shape_set_by_hand(self, box):
        def enter(label, value):
            readout = box.locator(".widget-slider", has_text=label).locator(".widget-readout")
            readout.fill(value)
            readout.press("Enter")

        box.get_by_label("Array").select_option(label="3 × 3")
        box.get_by_label("Shape").first.select_option(label="best found")
        enter("Draw", "88")
        shown(box, "3 × 3 array, range 1 λ, channel draw 88, shape: best found")
        before = box.locator(".widget-slider", has_text="Height 7").inner_text()
        enter("Height 7", "0" if "1.00" in before else "1")
        by_hand = shown(box, "shape: by hand")
        box.get_by_role("button", name="Optimise").click()
        after = shown(box, "shape: best found")
        assert after["yours"] == after["best found"] >= max(by_hand.values())

    def test_a_reloaded_page_is_live_and_saves_what_it_shows(self, page, box, home):
        path = home / "fim_morphing.ipynb"
        notebook_call(page, "context.save()")
        unsaved = slide(box, "Draw", 0.2)
        shown(box, f"draw {unsaved},")
        page.reload()
        shown(box, f"draw {unsaved},")
        expect(page.locator(".explorer-still")).to_contain_text(f"draw {unsaved},")
        assert f"draw {unsaved}," in saved_picture(page, path)

        draw = slide(box, "Draw", 0.45)
        shown(box, f"draw {draw},")
        expect(page.locator(".explorer-still")).to_be_hidden()
        saved = saved_picture(page, path)
        assert f"draw {draw}," in saved
        assert all(picture.get_attribute("src") in saved for picture in box.locator("img").all())
        notebook_call(page, "sessionContext.shutdown()")
        check_still(page, f"channel draw {draw},")


def test_a_still_picture_stands_in_whenever_the_kernel_is_gone(page):
    command(page, "docmanager:open", path="ris_splitting.ipynb")
    check_still(page, "channel draw 0")  # as committed, and not yet trusted
    run_all(page)
    box = page.locator(".explorer")
    draw = slide(box, "Draw", 0.2)
    shown(box, f"draw {draw}.")
    notebook_call(page, "sessionContext.restartKernel()")
    check_still(page, f"channel draw {draw}.")

    run_all(page)
    draw = slide(box, "Draw", 0.7)
    yours = shown(box, f"draw {draw}.")["yours"]
    notebook_call(page, "sessionContext.shutdown()")
    check_still(page, f"channel draw {draw}.")

    close_notebook(page)
    command(page, "docmanager:open", path="ris_splitting.ipynb")
    try:
        expect(page.get_by_text("model not found")).to_be_attached()
        check_still(page, f"yours {yours:.3f}")
    finally:
        close_notebook(page)


def test_splitting_shows_what_each_ris_does(page):
    with explorer(page, "ris_splitting") as box:
        check_layout(page, box)
        optimise, kind = box.get_by_role("button", name="Optimise"), box.get_by_label("RIS").first
        splits = box.locator(".widget-slider", has_text="Split").locator(".widget-readout")
        gain = slide(box, "Power gain", 0.8)
        failure = box.locator(".explorer-problem")
        expect(failure).to_contain_text(
            f"(3g) fails by {float(gain) - 1:.0%}: it asks that each RIS"
        )
        expect(failure).to_have_css("background-color", "rgb(179, 38, 30)")
        optimise.click()
        assert shown(box, "power gain 1,")["yours"] == best_found(fim.System())
        expect(failure).to_have_count(0)
        star = splits.all_inner_texts()

        kind.select_option(label="reflect only")
        shown(box, "reflect only, reflected share 1.00")
        expect(splits).to_have_text(["1.00"] * 4)
        check_reason(box.locator(".widget-slider", has_text="Split 3"), "Fixed by “reflect only”.")
        kind.select_option(label="half and half")
        optimise.click()
        expect(splits).to_have_text(["0.00", "0.00", "1.00", "1.00"])
        kind.select_option(label="none")
        assert shown(box, "No RIS")["yours"] == best_found(fim.System(ris="none"))
        expect(optimise).to_be_disabled()
        check_reason(optimise, "Needs a RIS.")
        expect(
            box.locator(".widget-slider", has_text="Power gain").locator("[disabled]")
        ).to_be_attached()
        kind.select_option(label="STAR")
        expect(splits).to_have_text(star)
        expect(optimise).to_be_enabled()


def test_runs_shows_the_figures_curves_and_a_file_as_it_is_now(page, home):
    def ends(history):
        return pytest.approx(fim.statistics.final(history.total_power).mean().item(), rel=5e-3)

    study = fim.Study("smoke", output=home / "output", workers=1)
    curves = {"AIW-Meta-SAC": {}, "Meta-DDPG": {"agent": "meta_ddpg"}}
    history = study.train(curves, name="figure_5_comparison")
    unreported = study.run(seeds=[1000])
    fim.save(unreported, home / "mine.nc")
    stored = {path: path.stat().st_mtime_ns for path in study.output.rglob("*")}
    with explorer(page, "runs") as box:
        box.get_by_label("Dataset").first.select_option(label="figure_5_comparison")
        box.get_by_label("Metric").select_option(label="Total power (W)")
        expected = {name: ends(history.sel(curve=name)) for name in history.curve.values}
        numbers = shown(box, "figure_5_comparison. Total power (W)")
        assert numbers == expected | {"mine.nc (yours)": ends(unreported.history)}
        expect(box.get_by_label("Curves").first.locator("option")).to_have_text(list(numbers))
        check_layout(page, box)

        fim.save(
            unreported.history.assign(total_power=0 * unreported.history.total_power + 7),
            home / "mine.nc",
        )
        box.get_by_label("Weights of").first.select_option(label="Meta-DDPG")
        expect(box).to_contain_text("mine.nc (yours): 7.00")
        expect(box.locator("img").last).to_have_attribute("alt", re.compile("seeds of Meta-DDPG"))
    assert {path: path.stat().st_mtime_ns for path in study.output.rglob("*")} == stored
