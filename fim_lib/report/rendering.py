"""The report: the cells tagged `report` in executed notebooks, as offline HTML and PDF."""

import base64
import json
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import nbformat
import pandocfilters as pandoc
import pypandoc
import typst

from fim_lib.io.files import atomic

TITLE = "FIM, STAR-BD-RIS and NOMA with AIW-Meta-SAC: a replication"

# Text from notebooks is Markdown and mathematics only: raw HTML or Typst in it stays text.
READER = "markdown-raw_html-raw_tex-raw_attribute-citations-implicit_figures-yaml_metadata_block"
# Jupyter takes these environments for mathematics without dollars, except in code.
EQUATION = re.compile(
    r"(`+|\$\$).*?\1|(?<!\\)\\begin\{((?:equation|align|gather|multline|eqnarray)\*?)\}.*?\\end\{\2\}",
    re.DOTALL,
)
TEX = {  # What Jupyter typesets, in the form that pandoc does.
    r"\\label\{.*?\}": "",
    r"\\tag\{(.*?)\}": r"\\qquad\\text{(\1)}",
    r"\\(rm|bf|cal|sf)\b([^{}]*)": r"\\math\1{\2}",
}
PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".pdf")

STYLE = """<style>
body { max-width: 54em; font-family: Georgia, serif; line-height: 1.45; }
table { font-size: 0.85em; display: table; width: 100%; }
td, th { padding: 0.2em 0.5em; text-align: left; vertical-align: top; }
tbody tr:nth-child(even) { background: #f2f2f2; }
img { display: block; margin: auto; zoom: 1.2; }
h2 { margin-top: 2em; border-bottom: 1px solid #ccc; }
</style>"""

PAGE = {"papersize": "a4", "margin": {"x": "1.4cm", "y": "1.8cm"}, "fontsize": "10pt"}
LAYOUT = """#set document(date: none)  // The same results give the same file.
#let sect = sym.inter
#set table(stroke: none, inset: 3.5pt, fill: (_, row) => if calc.odd(row) { luma(243) })
#show table: set text(size: 8pt)
#show table: set par(justify: false)
#show table.cell: set align(left)
#show table.cell.where(y: 0): strong
#show figure: it => layout(page => {
  set block(breakable: measure(it, width: page.width).height > 12cm)
  it
})
#show box: it => if it.body != none and it.body.func() == image {
  block(width: 100%, sticky: true, align(center, it.body))
} else { it }
"""


def sections(notebook: Path, pictures: Path) -> Iterator[str]:
    """A notebook's reported Markdown. Its pictures are written to the folder `pictures`."""

    def stored(content: bytes, suffix: str) -> Path:
        path = pictures / f"{len(list(pictures.iterdir()))}{suffix}"
        path.write_bytes(content)
        return path

    for cell in nbformat.read(notebook, as_version=4).cells:
        if "report" not in cell.metadata.get("tags", []):
            continue
        for name, data in cell.get("attachments", {}).items():
            path = stored(base64.b64decode(*data.values()), Path(name).suffix)
            cell.source = cell.source.replace(f"attachment:{name}", path.as_posix())
        if cell.cell_type == "markdown":
            yield cell.source
        for output in cell.get("outputs", []):
            data = output.get("data", {})
            if "image/png" in data:
                path = stored(base64.b64decode(data["image/png"]), ".png")
                yield f"![](<{path.as_posix()}>){{width={output.metadata.get('inches', 5)}in}}"
            elif "text/markdown" in data:
                yield data["text/markdown"]


def _document(notebook: Path, scratch: Path, prefix: str) -> dict[str, Any]:
    """A notebook's part of the report as pandoc's tree, with its pictures copied to `scratch`.

    Its headings' anchors start with `prefix`. A link to one of them works, and any other is text.
    """
    text = "\n\n".join(sections(notebook, scratch))
    text = EQUATION.sub(lambda found: f"$${found[0]}$$" if found[2] else found[0], text)
    document = json.loads(pypandoc.convert_text(text, "json", READER, verify_format=False))
    run = nbformat.read(notebook, as_version=4).metadata.get("papermill", {})
    home = Path(run.get("input_path", notebook)).parent
    anchors = {}
    for _, about, words in (block["c"] for block in document["blocks"] if block["t"] == "Header"):
        in_jupyter = pandoc.stringify(words).replace(" ", "-")
        anchors[f"#{about[0]}"] = anchors[f"#{in_jupyter}"] = f"#{prefix}{about[0]}"

    def portable(kind: str, value: Any, *_: Any) -> Any:
        if kind == "Header":
            value[1][0] = prefix + value[1][0]
        if kind == "Link" and (target := unquote(value[2][0])).startswith("#"):
            found = anchors.get(target)
            return pandoc.Link(*value[:2], [found, ""]) if found else value[1]
        if kind == "Math":
            for pattern, replacement in TEX.items():
                value[1] = re.sub(pattern, replacement, value[1])
        if kind != "Image" or (target := unquote(value[2][0])).startswith("data:"):
            return None
        if (source := home / target).suffix.lower() not in PICTURES or not source.is_file():
            warnings.warn(f"{notebook.name}: {target} is not a picture on disk", stacklevel=1)
            return pandoc.Link(value[0], value[1] or [pandoc.Str(target)], value[2])
        name = f"{len(list(scratch.iterdir()))}{source.suffix.lower()}"
        shutil.copyfile(source, scratch / name)
        return pandoc.Image(value[0], value[1], [name, value[2][1]])

    return pandoc.walk(document, portable, "", {})


def render(notebooks: Iterable[Path], folder: Path) -> None:
    """Write report.html and report.pdf in `folder`."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        parts = [_document(one, scratch, f"part{i}-") for i, one in enumerate(notebooks)]
        whole = json.dumps(parts[0] | {"blocks": [b for part in parts for b in part["blocks"]]})

        def convert(form: str, header: str, *options: str) -> str:
            common = ["-s", f"--metadata=title:{TITLE}", f"--variable=header-includes:{header}"]
            return pypandoc.convert_text(
                whole, form, "json", [*common, *options], verify_format=False
            )

        page = convert(
            "html5",
            STYLE,
            "--embed-resources",
            f"--resource-path={name}",
            "--mathml",
            "--toc",
            "--toc-depth=2",
        )
        layout = (f"--variable-json={key}:{json.dumps(value)}" for key, value in PAGE.items())
        # pandoc writes symbols under names that Typst has dropped: these, and `sect` in LAYOUT.
        source = re.sub(
            r"\b(dot|times|minus|dash)\.circle\b", r"\1.o", convert("typst", LAYOUT, *layout)
        )
        (scratch / "report.typ").write_text(source, encoding="utf-8")
        with atomic(folder / "report.html") as path:
            path.write_text(page, encoding="utf-8")
        with atomic(folder / "report.pdf") as path:
            typst.compile(scratch / "report.typ", output=path)
