"""What people write in a cell tagged `report` reaches both reports."""

import base64
import io
import re
import shutil
import subprocess

import nbformat
import pytest
from matplotlib._mathtext_data import tex2uni
from PIL import Image

from fim_lib.report import rendering

CELL = r"""
## My Rate, again

---

$a \odot b \otimes c \cap d$ and ${\rm tr}(\mathbf{H}^{\rm H})$

\begin{equation}
R = \log_2(1 + \gamma) \label{rate} \tag{7}
\end{equation}

\begin{align*} x &= 1 \\ y &= 2 \nonumber \end{align*}

$$\begin{equation} z = 3 \end{equation}$$

`\begin{equation} code \end{equation}` and <b>raw</b> #panic()

![beside](my%20sketch.png) ![pasted](attachment:image.png) ![lost](lost.png)

[up](#My-Rate,-again), [also up](#my-rate-again), [nowhere](#missing) and [next](other.ipynb#top).
"""


def report(folder, *sources):
    picture = io.BytesIO()
    Image.new("RGB", (40, 20), "teal").save(picture, "png")
    (folder / "source").mkdir()
    (folder / "source/my sketch.png").write_bytes(picture.getvalue())
    pasted = {"image.png": {"image/png": base64.b64encode(picture.getvalue()).decode()}}
    about = {"metadata": {"tags": ["report"]}, "attachments": pasted}
    cells = [nbformat.v4.new_markdown_cell(source, **about) for source in sources]
    notebooks = {f"{i}.ipynb": nbformat.v4.new_notebook(cells=[c]) for i, c in enumerate(cells)}
    rendering.render(notebooks, folder / "source", folder, ["title:A title"], [])
    return (folder / "report.html").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def rendered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    with pytest.warns(match="lost.png is not a picture on disk"):
        return folder, report(folder, CELL, "", CELL)


def test_the_page_has_the_equations_pictures_and_links(rendered):
    _, page = rendered
    assert page.count('<math display="block"') == 6
    assert page.count("data:image/png") == 4
    assert "<b>" not in page
    links = re.findall(r'href="#([^"]*)">(?:also\s+)?up', page)
    assert links == 2 * ["part0-my-rate-again"] + 2 * ["part2-my-rate-again"]
    assert all(f'id="{anchor}"' in page for anchor in links)


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext")
def test_the_pdf_shows_tex_only_in_code(rendered):
    text = subprocess.check_output(["pdftotext", rendered[0] / "report.pdf", "-"], encoding="utf-8")
    assert re.findall(r"\\\w+", text) == 2 * [r"\begin", r"\end"]
    assert all(shown in text for shown in ("⊙", "⊗", "∩", "(7)", "nowhere", "#panic()"))


def test_every_symbol_that_matplotlib_knows_is_typeset(tmp_path):
    page = report(tmp_path, " ".join(f"$\\{name}$" for name in tex2uni if name.isalpha()))
    assert page.count("<math") > 400
    assert (tmp_path / "report.pdf").read_bytes().startswith(b"%PDF")


def test_figures_and_tables_are_numbered_linked_and_repeatable(tmp_path):
    picture = io.BytesIO()
    Image.new("RGB", (40, 20), "teal").save(picture, "png")
    data = {"image/png": base64.b64encode(picture.getvalue()).decode()}
    table = "| a |\n|---|\n| 1 |"
    tables = {"one": {"text/markdown": table}, "two": {"text/markdown": f"{table}\n\nTable: Last."}}
    (results := tmp_path / "results" / "mine").mkdir(parents=True)
    (results / "two.nc").touch()
    notebooks = {}
    for name in ("one", "two"):
        about = {"name": name, "caption": "In [0, π).", "alt": 'y "against" x', "datasets": [name]}
        shown = [nbformat.v4.new_output("display_data", data, metadata=about)]
        shown += [
            nbformat.v4.new_output("display_data", tables[name], metadata={"datasets": ["two"]})
        ]
        text = f"## Part {name}\n\n[see](b.ipynb#two)\n\n{table}\n\n" + "Table: Mine." * (
            name == "two"
        )
        cells = [nbformat.v4.new_markdown_cell(text), nbformat.v4.new_code_cell(outputs=shown)]
        for cell in cells:
            cell.metadata["tags"] = ["report"]
        notebooks[f"{name}.ipynb"] = nbformat.v4.new_notebook(cells=cells)
    files = []
    for _ in range(2):
        rendering.render(notebooks, tmp_path, tmp_path, ["title:A title"], [results, results])
        files.append((tmp_path / "report.pdf").read_bytes())
    assert files[0] == files[1]
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    text = " ".join(re.sub(r"<.*?>", "", page, flags=re.DOTALL).split())
    assert "Table 1. Part one." in text and "Table 3. Mine." in text
    origin = "Data: results/mine/two.nc."
    assert f"Figure 2. In [0, π). Drawn by two.ipynb. {origin}" in text and "one.nc" not in text
    assert f"Table 2. Part one. a 1 {origin}" in text and f"Table 4. Last. {origin}" in text
    assert page.count('href="#figure-2">Figure\u00a02<') == 2 and 'id="figure-2"' in page
    assert len(re.findall(r'alt="y\s.against.\sx"', page)) == 2
