"""What every explorer does with its controls and its picture."""

import atexit
import base64
import io
import textwrap
import time
import traceback
from collections.abc import Mapping, Sequence
from functools import cache
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import ipywidgets as widgets
from anywidget import AnyWidget
from IPython.display import DisplayHandle
from IPython.display import display as show_output
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from traitlets import Dict, Unicode

STYLE = f"<style>{Path(__file__).with_name('style.css').read_text(encoding='utf-8')}</style>"
PIXELS_PER_INCH = 112  # on screen, where it makes the house style's 7 pt labels 11 px tall
HEIGHT = 2.2  # of a panel, in inches
STILL = "This is a still picture. For the controls, choose Run ▸ Run All Cells in JupyterLab."

Reasons = Mapping[widgets.Widget, str]  # controls, and the sentence to show under each


class View(NamedTuple):
    """What an explorer shows. It names its settings, so that it can be read without the controls."""

    settings: str
    numbers: Sequence[str] = ()
    panels: Sequence[Figure] = ()
    problems: Sequence[str] = ()
    note: str = ""
    greyed: Reasons = {}  # the controls that cannot be used, and why
    idle: Reasons = {}  # those that can, but do less than one would expect, and why


class Cell(widgets.VBox):
    """A control, with a line under it for the reason why it is greyed or idle."""

    def __init__(self, control: widgets.Widget) -> None:
        self.control = control
        self.reason = widgets.Label().add_class("explorer-reason")
        super().__init__([control, self.reason])

    def follow(self, view: View) -> None:
        """Grey the control or free it, and say why."""
        self.control.disabled = self.control in view.greyed
        self.reason.value = view.greyed.get(self.control) or view.idle.get(self.control, "")


class StillPicture(AnyWidget):
    """The output that follows a live explorer, and that Save keeps. See still.js."""

    _esm = Path(__file__).with_name("still.js").read_text(encoding="utf-8")
    explorer_id = Unicode().tag(sync=True)
    data = Dict().tag(sync=True)


@cache
def _axes(title: str, width: float, projection: str | None) -> Any:
    figure = Figure((width, HEIGHT), dpi=1.5 * PIXELS_PER_INCH)
    figure.set_layout_engine("none")
    figure.suptitle(title, y=0.985, fontsize=8, fontweight="bold")
    return figure.add_axes((0.62 / width, 0.18, 1 - 0.77 / width, 0.64), projection=projection)


def panel(title: str, width: float = 2.85, projection: str | None = None) -> Any:
    """Empty axes in a figure of their own, so that panels wrap in a narrow window, not shrink.

    The axes of a title are used again, because making new ones takes half of a redraw.
    """
    axes = _axes(title, width, projection)
    drawn = [*axes.lines, *axes.collections, *axes.patches, *axes.images, *axes.texts]
    for artist in filter(None, [*drawn, axes.get_legend()]):
        artist.remove()
    axes.containers.clear()
    axes.relim()
    axes.autoscale()
    return axes


def legend_above(axes: Any) -> None:
    """One row between the title and the axes, where it hides nothing."""
    tight = {"handlelength": 1.4, "handletextpad": 0.3, "columnspacing": 0.8, "borderaxespad": 0}
    axes.legend(ncols=3, loc="lower center", bbox_to_anchor=(0.45, 1), frameon=False, **tight)


def legend_below(axes: Any, title: str = "") -> None:
    """A legend for long names. They wrap, and the panel grows to hold them."""
    handles, labels = axes.get_legend_handles_labels()
    heading, *labels = (textwrap.fill(text, 52).replace("$", r"\$") for text in [title, *labels])
    lines = sum(len(text.splitlines()) for text in [heading, *labels])
    height, left = HEIGHT + 0.15 * lines, 0.7 / axes.figure.get_figwidth()
    axes.figure.set_figheight(height)
    axes.set_position((left, 1 - (HEIGHT - 0.45) / height, 0.96 - left, (HEIGHT - 0.7) / height))
    where = {"loc": "upper left", "bbox_to_anchor": (-0.2, -0.25), "alignment": "left"}
    axes.legend(handles, labels, title=heading, frameon=False, handlelength=3, **where)


def slider(label: str, value: float, low: float, high: float, step: float) -> Any:
    """A slider that reports when it is let go."""
    kind = widgets.IntSlider if isinstance(step, int) else widgets.FloatSlider
    control = kind(value, min=low, max=high, step=step, description=label, continuous_update=False)
    control.readout_format = ".0f" if high >= 10 else ".2f"
    return control


def row(*controls: widgets.Widget, title: str = "") -> widgets.Box:
    """Controls side by side, on as many lines as the window needs."""
    heading = [widgets.Label(title)] if title else []
    return widgets.Box([*heading, *map(Cell, controls)]).add_class("explorer-row")


def image(figure: Figure) -> str:
    """A panel as HTML."""
    png, width = io.BytesIO(), round(PIXELS_PER_INCH * figure.get_figwidth())
    FigureCanvasAgg(figure).print_png(png, pil_kwargs={"compress_level": 2})
    source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    legends = filter(None, (axes.get_legend() for axes in figure.axes))
    entries = [text.get_text() for one in legends for text in (one.get_title(), *one.get_texts())]
    words = " ".join("; ".join(filter(None, [figure.get_suptitle(), *entries])).split())
    return f'<img src="{source}" width="{width}" alt="{escape(words)}">'


def as_html(view: View) -> str:
    """The numbers and the picture in one piece, so that they cannot disagree."""
    parts = [f'<div class="explorer-settings">{escape(view.settings)}</div>']
    parts += [f'<b class="explorer-number">{escape(text)}</b> ' for text in view.numbers]
    parts += [f'<div class="explorer-problem">✗ {escape(text)}</div>' for text in view.problems]
    parts += ["<div>", *map(image, view.panels), "</div>"]
    return "".join(parts) + f'<div class="explorer-note">{escape(view.note)}</div>'


class Explorer:
    """Controls, and the `View` that `update` makes of them."""

    def __init__(self, rows: Sequence[widgets.Box]) -> None:
        self.cells = {c.control: c for box in rows for c in box.children if isinstance(c, Cell)}
        self.picture, self.status = widgets.HTML(), widgets.Label().add_class("explorer-status")
        again = widgets.Button(description="Redraw")
        foot = widgets.HBox([again, self.status]).add_class("explorer-foot")
        parts = [widgets.HTML(STYLE).add_class("explorer-style"), *rows, self.picture, foot]
        self.box = widgets.VBox(parts).add_class("explorer")
        self._drawing = False
        self._still = StillPicture(explorer_id=self.box.model_id)
        self._output: DisplayHandle | None = None
        for control in [*self.cells, again]:
            if isinstance(control, widgets.Button):
                self._on_click(control)
            else:
                control.observe(lambda change: self.redraw(change.owner), "value")
        self.picture.add_class("explorer-view")
        self._present(self.update(None))

    def update(self, changed: widgets.Widget | None) -> View:
        """The view for the controls as they stand. It may move them, which starts no redraw."""
        raise NotImplementedError

    def show(self) -> None:
        """Show the live explorer, and the still picture that replaces it when its kernel is gone."""
        show_output(self.box._repr_mimebundle_() | {"text/plain": ""}, raw=True)
        self._output = show_output(self._still.data, raw=True, display_id=True)
        # JupyterLab tells widgets of a restart, but not of a shutdown.
        atexit.register(self.box.close)

    def redraw(self, changed: widgets.Widget | None) -> None:
        """Show the new view, or else why there is none. The old one never stays."""
        if self._drawing:
            return
        start = time.perf_counter()
        try:
            self._drawing, self.status.value = True, "Drawing…"
            self.box.add_class("explorer-busy")
            self._present(self.update(changed))
            self.status.value = f"Drawn in {time.perf_counter() - start:.2f} s"
        except (Exception, KeyboardInterrupt) as error:
            interrupted = isinstance(error, KeyboardInterrupt)
            cause = "Interrupted" if interrupted else f"{type(error).__name__}: {error}"
            problem = f"{cause.rstrip('.')}. Move a control, or press Redraw."
            self._present(View("", problems=[problem]))
            self.status.value = ""
            for control in self.cells:  # One may have moved without the browser being told.
                control.send_state()
            if not interrupted:
                traceback.print_exc()  # to JupyterLab's log console
        finally:
            self._drawing = False
            self.box.remove_class("explorer-busy")

    def _present(self, view: View) -> None:
        """Put a view in the live explorer and in its still picture."""
        self.picture.value = as_html(view)
        for cell in self.cells.values():
            cell.follow(view)
        still = f'<div class="explorer-still"><p><i>{STILL}</i></p>{self.picture.value}</div>'
        self._still.data = {"text/html": still + STYLE, "text/plain": STILL}
        if self._output:  # for the front ends in which still.js finds no notebook
            self._output.update(self._still.data, raw=True)

    def _on_click(self, button: widgets.Button) -> None:
        """Act on a click only after a round trip to the browser.

        While the kernel is busy the browser holds back a slider's next value, but sends a click
        at once. By the time it has copied `asked` to `answered`, it has sent that value too.
        """
        asked, answered = widgets.IntText(), widgets.IntText()
        widgets.jsdlink((asked, "value"), (answered, "value"))
        button.on_click(lambda _: setattr(asked, "value", asked.value + 1))
        answered.observe(lambda _: self.redraw(button), "value")
