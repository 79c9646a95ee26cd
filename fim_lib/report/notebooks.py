"""Notebooks under `make`: their parameters, their kernels, and the outputs that they store."""

import ast
import re
import signal
import sys
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import nbformat
import papermill
from IPython.core.inputtransformer2 import TransformerManager
from nbclient import NotebookClient
from papermill.iorw import load_notebook_node
from papermill.parameterize import parameterize_notebook

from fim_lib.io.files import atomic
from fim_lib.model.settings import refuse_unknown
from fim_lib.store.code import digest, syntax
from fim_lib.store.progress import on_interrupt

WIDGET = "application/vnd.jupyter.widget-view+json"
INTERRUPTED = "Interrupted while no result was being computed."


def _kind(value: Any) -> str:
    kinds = {bool: "yes or no", int: "a number", float: "a number", str: "text", dict: "a mapping"}
    if isinstance(value, list | tuple):
        return "a list, each " + " or ".join(sorted({_kind(item) for item in value}))
    return kinds.get(type(value), "something else")


def parameters_of(notebook: Path, profile: Path, given: dict[str, Any]) -> dict[str, Any]:
    """The parameters to inject. papermill would only warn of a misspelt one, so check them here."""
    declared = papermill.inspect_notebook(str(notebook))
    refuse_unknown(given, declared, f"parameter of {notebook.name}")
    for name, value in given.items():
        try:
            default = ast.literal_eval(declared[name]["default"])
        except (ValueError, SyntaxError):
            continue
        if default not in (None, []) and _kind(value) != _kind(default):
            raise ValueError(f"{name} of {notebook.name} must be {_kind(default)}, not {value!r}")
    return given | ({"profile": str(profile)} if "profile" in declared else {})


class Notebook(NotebookClient):
    """One notebook, with the profile's parameters. Its progress notes go to the terminal."""

    def __init__(self, folder: Path, name: str, profile: Path, given: dict, settings: str) -> None:
        self.name, self.path, self.stopped, self.busy = name, folder / name, False, False
        nb, given = load_notebook_node(str(self.path)), given.get(self.path.stem.lower(), {})
        self.opens_datasets = any(".open(" in cell.source for cell in nb.cells)
        cells = [TransformerManager().transform_cell(c.source) for c in nb.cells if "outputs" in c]
        common = [f for f in sorted(folder.glob("common/*.py")) if f.stem.isidentifier()]
        trees = [ast.parse(cell, name) for cell in cells]
        self.code = digest(syntax(trees + [ast.parse(f.read_bytes(), f) for f in common]))
        self.stamp = digest([self.code, given, settings])
        self.outputs_are_current = nb.metadata.get("outputs_of") == self.stamp
        if parameters := parameters_of(self.path, profile, given):
            nb = parameterize_notebook(nb, parameters, kernel_name="python3")
        # Jupyter interrupts a kernel to close it, which the kernel may log as an error.
        super().__init__(nb, extra_arguments=["--IPKernelApp.log_level=CRITICAL"])
        self.config.KernelManager.transport_encryption = "auto"
        self.kernel_name = "python3"

    def run(self, env: dict[str, str]) -> None:
        """Execute it from its own folder."""
        if not self.stopped:
            print(f"{self.name} ...", flush=True)
            start = time.monotonic()
            own = {"FIM_NOTEBOOK": self.name, "FIM_NOTEBOOK_CODE": self.code}
            self.execute(cwd=self.path.parent, env=env | own)
            print(f"{self.name} took {time.monotonic() - start:.0f} s", flush=True)

    async def async_execute_cell(self, *cell: Any, **options: Any) -> Any:
        self.busy = not self.stopped
        return await super().async_execute_cell(*cell, **options) if self.busy else None

    def stop(self) -> None:
        """Interrupt the cell that is running, and start no other."""
        self.stopped, self.shutdown_kernel = True, "immediate"
        if self.busy and self.km and (kernel := self.km.provisioner.process):  # type: ignore[union-attr]
            kernel.send_signal(signal.SIGINT)

    def output(self, outs: Any, msg: Any, display_id: Any, cell_index: int) -> Any:
        if msg["content"].get("name") == "stderr":
            return print(msg["content"]["text"], end="", file=sys.stderr, flush=True)
        return super().output(outs, msg, display_id, cell_index)

    def store_outputs(self) -> None:
        """Copy the outputs into the notebook's own file, where readers and nbval find them."""
        source = nbformat.read(self.path, as_version=4)
        source.metadata["outputs_of"] = self.stamp
        ran = [cell for cell in self.nb.cells if "injected-parameters" not in cell.metadata["tags"]]
        pairs = [pair for pair in zip(source.cells, ran, strict=True) if "outputs" in pair[0]]
        for count, (cell, result) in enumerate(pairs, 1):
            cell.execution_count, cell.outputs = count, []
            for output in result.outputs:
                output |= {"execution_count": count} if "execution_count" in output else {}
                widget = output.get("data", {}).pop(WIDGET, None)
                if not widget or "image/png" in output.data:  # A progress bar would stay frozen.
                    cell.outputs.append(output)
        with atomic(self.path) as scratch:
            nbformat.write(source, scratch)


def execute(notebooks: list[Notebook], env: dict[str, str], at_once: int) -> None:
    """Run notebooks side by side. After Ctrl-C or a failure, each saves its work and stops."""

    def stop(*_: Any) -> None:
        for notebook in notebooks:
            notebook.stop()

    with on_interrupt(stop), ThreadPoolExecutor(at_once) as threads:
        runs = {threads.submit(notebook.run, env): notebook for notebook in notebooks}
        for run in wait(runs, return_when=FIRST_EXCEPTION).done:
            if (error := run.exception()) and not runs[run].stopped:
                stop()
                plain = re.sub(r"\x1b\[[\d;]*m", "", str(error))  # No colours.
                raise ValueError(f"{runs[run].name} failed. {plain}")
    if any(notebook.stopped for notebook in notebooks):
        said = {runs[run].name: getattr(run.exception(), "evalue", "") for run in runs}
        sys.exit(" ".join(f"{name}: {line}" for name, line in said.items() if line) or INTERRUPTED)
