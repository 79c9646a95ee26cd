"""Which results belong to which figure or table: those that a notebook read since the last one."""

from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from fim_lib.store.jobs import Job
from fim_lib.store.packing import Row


class Entry(TypedDict):
    """What goes into one dataset: the rows of each call of a `Study`."""

    title: str
    notebook: str
    calls: list[list[Row]]


def row(
    group: str, dim: str, levels: Mapping[str, Any], cells: Iterable[tuple[Job, dict[str, Any]]]
) -> Row:
    """A row that is labelled by its `levels`, as in "blockage_db=40, STAR"."""
    plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in levels.items()}
    plain = {k: v if isinstance(v, int | float) else str(v) for k, v in plain.items()}
    words = [f"{k}={v}" if isinstance(v, Real) and k != dim else str(v) for k, v in plain.items()]
    places: dict[str, list[dict[str, Any]]] = {}
    for job, place in cells:
        if job.work.storable:
            places.setdefault(job.name, []).append(place)
    if len(plain) == 1 and all(isinstance(value, str) for value in plain.values()):
        plain = {}  # The label says it all.
    return Row(group=group, dim=dim, label=", ".join(words) or group, levels=plain, cells=places)


class Ledger:
    """One notebook's datasets so far. All the studies of a notebook share it."""

    def __init__(self, notebook: str) -> None:
        self.notebook, self.pending = notebook, list[list[Row]]()
        self._shown: list[tuple[str, Entry]] = []

    def claim(self, name: str | None, title: str) -> str | None:
        """Give the pending results to a figure or table, and return the name of its dataset.

        If there are none, it shows the same ones as the last. A table without a name then shares
        that dataset, and otherwise takes the notebook's name.
        """
        last, before = self._shown[-1] if self._shown else (None, None)
        if not self.pending and not (name and before):
            return last
        calls, self.pending = before["calls"] if before and not self.pending else self.pending, []
        self._shown.append(self._entry(name, title, calls))
        return self._shown[-1][0]

    def entries(self) -> list[tuple[str, Entry]]:
        """Each dataset's name and content. What nothing has claimed takes the notebook's name."""
        return self._shown + [self._entry(None, "", self.pending)] * bool(self.pending)

    def _entry(self, name: str | None, title: str, calls: list[list[Row]]) -> tuple[str, Entry]:
        entry = Entry(title=title, notebook=self.notebook, calls=calls)
        return name or Path(self.notebook).stem, entry
