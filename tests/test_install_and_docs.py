"""The documented examples run, the first of them from an installed copy outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

import fim_lib as fim

ROOT = Path(__file__).parents[1]
REFERENCE = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
CHECKS = """
import sys
assert (0 < metrics.energy_efficiency).all() and (metrics.energy_efficiency <= bound).all()
assert history.sizes["seed"] == 3 and table.error.values.tolist() == ["", ""]
quick = fim.Study("quick", workers=1)
assert quick.sweep({"a": quick.system}, {"solver": fim.solve}, draws=2).feasible.all()
assert quick.draws == 50 and quick.local.samefile("results/local")
ours = [module for name, module in sys.modules.items() if name.startswith("fim_lib")]
print(*(module.__file__ for module in ours), sep="\\n")
"""


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))


def run(*command, cwd, **env):
    done = subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def built_wheel(source):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir=dist", ".", cwd=source)
    return next(source.glob("dist/*.whl"))


def git_url(source):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        run("git", *command, cwd=source, GIT_CONFIG_GLOBAL=os.devnull)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize("package", [built_wheel, git_url])
def test_the_first_example_runs_from_an_installed_copy(package, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "fim_lib", source / "fim_lib", ignore=shutil.ignore_patterns("*.pyc"))
    shutil.copytree(ROOT / "params", source / "params")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, package(source), cwd=tmp_path)
    example = examples(REFERENCE).replace("episodes=500", "episodes=5").replace("=200", "=4")
    loaded = run(
        sys.executable, "-c", example + CHECKS, cwd=tmp_path, PYTHONPATH=str(site), FIM_OUTPUT=""
    )
    assert {Path(file).is_relative_to(site) for file in loaded.splitlines()} == {True}


def test_the_examples_for_your_own_work_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(examples((ROOT / "docs/your-work.md").read_text(encoding="utf-8")), names)
    assert names["table"].feasible.all()


@pytest.mark.parametrize(("page", "made"), [("channels", "mine.npz"), ("exports", "summary.dat")])
def test_the_examples_of_files_in_and_out_run(page, made, tmp_path, monkeypatch):
    """test_tracers.py runs the examples that need a ray tracer."""
    monkeypatch.chdir(tmp_path)
    exec(examples((ROOT / f"docs/{page}.md").read_text("utf-8").split("## Sionna RT")[0]), {})
    assert (tmp_path / made).exists()


def test_the_reference_lists_exactly_the_public_names():
    assert set(re.findall(r"^\| `(\w+)[(`]", REFERENCE, re.MULTILINE)) == {*fim.__all__, "plotting"}


def test_the_citation_names_this_version():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_bytes())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert (citation["title"], citation["version"]) == (project["name"], project["version"])


def test_the_changelogs_recipe_restores_the_policies_of_the_last_layout(tmp_path, monkeypatch):
    command = ["git", "show", "a401634:results/paper/policies.nc"]
    if (released := subprocess.run(command, cwd=ROOT, capture_output=True)).returncode:
        pytest.skip("needs the repository's history")
    monkeypatch.chdir(tmp_path)
    Path("policies.nc").write_bytes(released.stdout)
    exec(examples((ROOT / "CHANGELOG.md").read_text(encoding="utf-8")), names := {})
    system = fim.System()
    methods = {"restored": names["run"].policy(3), "solver": fim.solve}
    table = fim.compare(system, fim.draw_channels(system, 8), methods)
    assert fim.summarise(table).share_of_optimum["restored"] > 0.93  # Untrained, it has 0.84.


def test_a_new_project_makes_its_own_results_figures_and_report(tmp_path):
    home = tmp_path / "my paper's"
    run("make", "new", f"DIR={home}", cwd=ROOT)
    assert subprocess.run(["make", "new", f"DIR={home}"], cwd=ROOT, capture_output=True).returncode
    profile = (home / "params/paper.yaml").read_text().replace("draws: 16", "draws: 2")
    profile = (
        profile.replace("Your name", "A <b>, '#B'")
        + "notebooks: {study: {actuator_powers_w: [0.1]}}"
    )
    (home / "params/paper.yaml").write_text(profile)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    run(
        "make", "figures", "test", cwd=home, PATH=path, FIM_OUTPUT="", MAKEFLAGS="", PROFILE="paper"
    )
    page = (home / "reports/report.html").read_text()
    assert "<title>The title of your paper" in page and "A &lt;b&gt;" in page and "#B" in page
    assert "replication" not in page and "results/paper/actuators.nc" in page
    assert fim.load(home / "results/paper/actuators.nc").feasible.all()
    assert (home / "reports/figures/actuators.pdf").exists()
