"""Telling the user what is going on, and letting them stop it."""

import html
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tqdm
import tqdm.auto


def in_jupyter() -> bool:
    """Whether a person reads this in a notebook. `make` passes standard error to the terminal."""
    return type(sys.stderr).__module__.startswith("ipykernel") and not os.getenv("FIM_NOTEBOOK")


def note(text: str) -> None:
    """Print a line. Jupyter shows standard error as a fault, so there it is grey instead."""
    if not in_jupyter():
        return print(text, file=sys.stderr, flush=True)
    from IPython.display import display

    display({"text/html": f'<small style="opacity: 0.7">{html.escape(text)}</small>'}, raw=True)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during a study's work. Python and Jupyter show its one line, and no traceback."""

    def __init__(self, line: str) -> None:
        super().__init__(line)
        usual = sys.excepthook
        sys.excepthook = lambda kind, *rest: note(line) if rest[0] is self else usual(kind, *rest)

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


@contextmanager
def on_interrupt(handler: Any) -> Iterator[None]:
    """Let `handler` take Ctrl-C, which only the main thread ever gets."""
    main = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGINT, handler) if main else None
    try:
        yield
    finally:
        if main:
            signal.signal(signal.SIGINT, before)


@contextmanager
def progress(tasks: list, total: int) -> Iterator[tuple[dict[Any, Path], Path]]:
    """A bar, with a file for each task whose size is its steps done, and the path of `stop`."""
    hidden = not (in_jupyter() or sys.stderr.isatty() or os.getenv("FIM_TERMINAL"))
    layout = "{percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"
    kind = tqdm.auto.tqdm if in_jupyter() else tqdm.tqdm
    bar = kind(total=total, disable=hidden, bar_format=layout, delay=2, leave=False, smoothing=0)
    with bar, tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:
        counters = {task: Path(folder, str(index)) for index, task in enumerate(tasks)}
        for counter in counters.values():
            counter.touch()
        over = threading.Event()

        def follow() -> None:
            while not over.wait(1):
                bar.update(sum(counter.stat().st_size for counter in counters.values()) - bar.n)

        try:
            thread.submit(follow)
            yield counters, Path(folder, "stop")
        finally:
            over.set()
