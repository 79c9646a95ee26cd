"""The report: the cells tagged `report` in executed notebooks, as offline HTML and PDF."""

import base64
import json
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pandocfilters as pandoc
import pypandoc
import typst

from fim_lib.io.files import atomic
from fim_lib.report.presenting import as_text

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

PAGE = {"papersize": "a4", "margin": {"x": "1.4cm", "y": "1.8cm"}, "fontsize": "10pt"}


def sections(name: str, notebook: Any, pictures: Path, results: Sequence[Path]) -> Iterator[str]:
    """A notebook's reported Markdown. Its pictures are written to the folder `pictures`.

    A figure or table names those of its datasets that one of the folders `results` holds.
    """

    def stored(content: bytes, suffix: str) -> Path:
        path = pictures / f"{len(list(pictures.iterdir()))}{suffix}"
        path.write_bytes(content)
        return path

    source = as_text(name)
    for cell in notebook.cells:
        if "report" not in cell.metadata.get("tags", []):
            continue
        for file, data in cell.get("attachments", {}).items():
            path = stored(base64.b64decode(*data.values()), Path(file).suffix)
            cell.source = cell.source.replace(f"attachment:{file}", path.as_posix())
        if cell.cell_type == "markdown":
            yield cell.source
        for output in cell.get("outputs", []):
            data, about = output.get("data", {}), output.get("metadata", {})
            files = [one / f"{data}.nc" for data in about.get("datasets", []) for one in results]
            held = {f"`results/{f.parent.name}/{f.name}`": f for f in files if f.exists()}
            origin = f" *Data: {', '.join(held)}.*" if held else ""
            if "image/png" in data:
                path = stored(base64.b64decode(data["image/png"]), ".png")
                yield (
                    f'::: {{figure="{about.get("name", "")}"}}\n![{as_text(about.get("alt") or source)}]'
                    f"(<{path.as_posix()}>){{width={about.get('inches', 5)}in}}\n\n"
                    f"{about.get('caption', '')} *Drawn by {source}.*{origin}\n\n:::"
                )
            elif "text/markdown" in data and not about.get("repeats_caption"):
                apart = origin and "\n\nTable: " not in data["text/markdown"]  # It has no caption.
                yield data["text/markdown"] + "\n\n" * bool(apart) + origin


def _document(text: str, notebook: Path, scratch: Path, prefix: str) -> dict[str, Any]:
    """A notebook's Markdown as pandoc's tree, with its pictures copied to `scratch`.

    Its headings' anchors start with `prefix`.
    """
    text = EQUATION.sub(lambda found: f"$${found[0]}$$" if found[2] else found[0], text)
    document = json.loads(pypandoc.convert_text(text, "json", READER, verify_format=False))
    anchors = {}
    for _, about, words in (block["c"] for block in document["blocks"] if block["t"] == "Header"):
        in_jupyter = pandoc.stringify(words).replace(" ", "-")
        anchors[f"#{about[0]}"] = anchors[f"#{in_jupyter}"] = f"#{prefix}{about[0]}"

    def portable(kind: str, value: Any, *_: Any) -> Any:
        if kind == "Header":
            value[1][0] = prefix + value[1][0]
        if kind == "Link":
            value[2][0] = anchors.get(unquote(value[2][0]), value[2][0])
        if kind == "Math":
            for pattern, replacement in TEX.items():
                value[1] = re.sub(pattern, replacement, value[1])
        if kind != "Image" or (target := unquote(value[2][0])).startswith("data:"):
            return None
        if (
            source := notebook.parent / target
        ).suffix.lower() not in PICTURES or not source.is_file():
            warnings.warn(f"{notebook.name}: {target} is not a picture on disk", stacklevel=1)
            return pandoc.Link(value[0], value[1] or [pandoc.Str(target)], value[2])
        name = f"{len(list(scratch.iterdir()))}{source.suffix.lower()}"
        shutil.copyfile(source, scratch / name)
        return pandoc.Image(value[0], value[1], [name, value[2][1]])

    return pandoc.walk(document, portable, "", {})


def _numbered(document: dict[str, Any]) -> dict[str, Any]:
    """Number the figures and tables. A table without a caption takes its section's heading.

    A link that ends in #name shows that figure's number. One that would lead nowhere is text.
    """
    figures, tables, heading = count(1), count(1), list[Any]()
    numbers: dict[str, int] = {}
    anchors = set()

    def caption(label: str, blocks: list[Any]) -> list[Any]:
        words = [word for block in blocks for word in block["c"]] or heading
        return [None, [pandoc.Plain([pandoc.Strong([pandoc.Str(label)]), pandoc.Space(), *words])]]

    def number(kind: str, value: Any, *_: Any) -> Any:
        if kind == "Header":
            heading[:] = [*value[2], pandoc.Str(".")]
            anchors.add(f"#{value[1][0]}")
        if kind == "Table":
            value[1] = caption(f"Table {next(tables)}.", value[1][1])
        if kind != "Div" or (name := dict(value[0][2]).get("figure")) is None:
            return None
        numbers.setdefault(name, n := next(figures))
        picture, *text = value[1]
        about = [[f"figure-{n}", [], []], caption(f"Figure {n}.", text)]
        return {"t": "Figure", "c": [*about, [pandoc.Plain(picture["c"])]]}

    def link(kind: str, value: Any, *_: Any) -> Any:
        if kind != "Link" or value[2][0] in anchors or re.match(r"\w+:", value[2][0]):
            return None
        n = numbers.get(value[2][0].partition("#")[2] or "#")
        words = [pandoc.Str(f"Figure\u00a0{n}")]
        return pandoc.Link(value[0], words, [f"#figure-{n}", ""]) if n else value[1]

    return pandoc.walk(pandoc.walk(document, number, "", {}), link, "", {})


def render(notebooks: dict, home: Path, folder: Path, about: list, results: Sequence[Path]) -> None:
    """Write report.html and report.pdf in `folder`, from notebooks by their paths from `home`."""
    with tempfile.TemporaryDirectory() as temporary:
        scratch, parts = Path(temporary), []
        for index, (name, notebook) in enumerate(notebooks.items()):
            text = "\n\n".join(sections(name, notebook, scratch, results))
            parts.append(_document(text, home / name, scratch, f"part{index}-"))
        blocks = [block for part in parts for block in part["blocks"]]
        whole = json.dumps(_numbered(parts[0] | {"blocks": blocks}))

        def convert(form: str, header: str, *options: str) -> str:
            common = ["-s", f"--variable=header-includes:{header}", *(f"-M{x}" for x in about)]
            return pypandoc.convert_text(
                whole, form, "json", [*common, *options], verify_format=False
            )

        style, layout = (
            Path(__file__).with_name(f"report.{x}").read_text() for x in ("css", "typ")
        )
        embedded = "--embed-resources", f"--resource-path={scratch}", "--mathml"
        page = convert("html5", f"<style>\n{style}</style>", *embedded, "--toc", "--toc-depth=2")
        paper = (f"--variable-json={key}:{json.dumps(value)}" for key, value in PAGE.items())
        source = convert("typst", layout, *paper)
        # pandoc writes symbols under names that Typst has dropped: these, and `sect` in report.typ.
        source = re.sub(r"\b(dot|times|minus|dash)\.circle\b", r"\1.o", source)
        (scratch / "report.typ").write_text(source, encoding="utf-8")
        with atomic(folder / "report.html") as path:
            path.write_text(page, encoding="utf-8")
        with atomic(folder / "report.pdf") as path:
            typst.compile(scratch / "report.typ", output=path)
