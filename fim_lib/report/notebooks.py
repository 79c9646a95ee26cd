"""One notebook under `make`: its parameters, its code, its kernel, and the outputs that it stores."""

import ast
import sys
from pathlib import Path
from typing import Any

import nbformat
import papermill
from IPython.core.inputtransformer2 import TransformerManager
from nbclient import NotebookClient
from papermill.iorw import load_notebook_node
from papermill.parameterize import parameterize_notebook
from traitlets.config import Config

from fim_lib.io.files import atomic
from fim_lib.model.settings import refuse_unknown
from fim_lib.store.code import digest, syntax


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


def code_digest(notebook: Path, common: Path) -> str:
    """Of a notebook's code cells, and of the modules that notebooks have in common."""
    cells = [cell for cell in nbformat.read(notebook, 4).cells if cell.cell_type == "code"]
    trees = [ast.parse(TransformerManager().transform_cell(c.source), notebook) for c in cells]
    modules = sorted(file for file in common.glob("*.py") if file.stem.isidentifier())
    return digest(syntax(trees + [ast.parse(file.read_bytes(), file) for file in modules]))


class Kernel(NotebookClient):
    """Runs a notebook with its parameters. Its progress notes go to the terminal, and are not kept."""

    def __init__(self, notebook: Path, parameters: dict[str, Any]) -> None:
        cells = load_notebook_node(str(notebook))
        cells.metadata.papermill["input_path"] = str(notebook)
        super().__init__(
            parameterize_notebook(cells, parameters, kernel_name="python3")
            if parameters
            else cells,
            kernel_name="python3",
            config=Config({"KernelManager": {"transport_encryption": "auto"}}),
            # Jupyter interrupts a kernel to close it, which the kernel may log as an error.
            extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
        )

    def output(self, outs: Any, msg: Any, display_id: Any, cell_index: int) -> Any:
        if msg["content"].get("name") == "stderr":
            return print(msg["content"]["text"], end="", file=sys.stderr, flush=True)
        return super().output(outs, msg, display_id, cell_index)


def store_outputs(executed: Any, notebook: Path, stamp: str) -> None:
    """Copy a run's outputs into the notebook itself, where readers and nbval find them."""
    source = nbformat.read(notebook, as_version=4)
    source.metadata["outputs_of"] = stamp
    ran = [cell for cell in executed.cells if "injected-parameters" not in cell.metadata["tags"]]
    pairs = [pair for pair in zip(source.cells, ran, strict=True) if pair[0].cell_type == "code"]
    for count, (cell, result) in enumerate(pairs, 1):
        cell.execution_count, cell.outputs = count, []
        for output in result.outputs:
            output |= {"execution_count": count} if "execution_count" in output else {}
            widget = output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
            if not widget or "image/png" in output.data:  # A progress bar would stay frozen.
                cell.outputs.append(output)
    with atomic(notebook) as scratch:
        nbformat.write(source, scratch)
