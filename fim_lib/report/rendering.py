"""The report: the cells tagged `report` in executed notebooks, as offline HTML and PDF."""

import base64
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import nbformat
import pypandoc
import typst

from fim_lib.io.files import atomic

TITLE = "FIM, STAR-BD-RIS and NOMA with AIW-Meta-SAC: a replication"

# Text from notebooks is Markdown and mathematics only: raw HTML or Typst in it stays text.
READER = "markdown-raw_html-raw_tex-raw_attribute-citations-implicit_figures-yaml_metadata_block"

STYLE = """<style>
body { max-width: 54em; font-family: Georgia, serif; line-height: 1.45; }
table { font-size: 0.85em; display: table; width: 100%; }
td, th { padding: 0.2em 0.5em; text-align: left; vertical-align: top; }
tbody tr:nth-child(even) { background: #f2f2f2; }
img { display: block; margin: auto; zoom: 1.2; }
h2 { margin-top: 2em; border-bottom: 1px solid #ccc; }
</style>"""

LAYOUT = """#set document(date: none)  // The same results give the same file.
#set page(paper: "a4", margin: (x: 1.4cm, y: 1.8cm), numbering: "1")
#set text(size: 10pt)
#set par(justify: true)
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
    for cell in nbformat.read(notebook, as_version=4).cells:
        if "report" not in cell.metadata.get("tags", []):
            continue
        if cell.cell_type == "markdown":
            yield cell.source
        for output in cell.get("outputs", []):
            data = output.get("data", {})
            if "image/png" in data:
                name = f"{len(list(pictures.iterdir()))}.png"
                (pictures / name).write_bytes(base64.b64decode(data["image/png"]))
                yield f"![]({name}){{width={output.metadata.get('inches', 5)}in}}"
            elif "text/markdown" in data:
                yield data["text/markdown"]


def render(notebooks: Iterable[Path], folder: Path) -> None:
    """Write report.html and report.pdf in `folder`."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        text = "\n\n".join(part for notebook in notebooks for part in sections(notebook, scratch))
        (scratch / "style.html").write_text(STYLE)
        options = ["--standalone", "--embed-resources", "--mathml", f"--resource-path={scratch}"]
        options += [f"--metadata=title:{TITLE}", f"--include-in-header={scratch / 'style.html'}"]
        page = pypandoc.convert_text(text, "html5", READER, [*options, "--toc", "--toc-depth=2"])
        body = pypandoc.convert_text(text, "typst", READER)
        heading = f'#align(center, text(16pt, weight: "bold", "{TITLE}"))\n\n'
        (scratch / "report.typ").write_text(LAYOUT + heading + body, encoding="utf-8")
        with atomic(folder / "report.pdf") as path:
            typst.compile(str(scratch / "report.typ"), output=str(path))
    with atomic(folder / "report.html") as path:
        path.write_text(page, encoding="utf-8")
