"""A profile: one YAML file in params/ that sizes every notebook."""

import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import Field, ValidationError, field_validator

from fim_lib.learning.runs import check_seeds
from fim_lib.learning.settings import Training
from fim_lib.model.settings import Settings, refuse_unknown
from fim_lib.model.system import System

SHIPPED = Path(__file__).parent / "params"  # Where an installed copy has params/.


class Profile(Settings):
    """The contents of params/<name>.yaml."""

    title: str = ""  # of the report, in place of the one in notebooks/contents.yaml
    authors: tuple[str, ...] = ()
    system: System = System()
    training: Training = Training()
    ablation_episodes: int = Field(default=3000, ge=2)
    seeds: tuple[int, ...] = (0, 1, 2)
    ablation_seeds: int = Field(default=5, ge=1)  # the ablations use the first so many of `seeds`
    draws: int = Field(default=100, ge=2)  # per point of a solver's curve
    cost: str = "not measured"  # of computing everything; shown before the work starts
    one_core_per_notebook: bool = False  # quicker when the work is tiny
    notebooks: dict[str, dict[str, Any]] = {}  # further parameters, by notebook name

    @field_validator("seeds")
    @classmethod
    def _different_seeds(cls, seeds: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(check_seeds(seeds))

    @field_validator("system", "training", mode="before")
    @classmethod
    def _any_letter_case(cls, section: Any) -> Any:
        if not isinstance(section, dict):
            return {} if section is None else section
        return {name: v.lower() if isinstance(v, str) else v for name, v in section.items()}


class _Loader(yaml.SafeLoader):
    """YAML as people mean it: 1e-4 is a number, 010 is ten, keys have no case and no twins."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            key.value = str(key.value).lower()
            if key.value in seen:
                raise ValueError(
                    f"line {key.start_mark.line + 1} gives {key.value!r} a second time"
                )
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def _number(loader: _Loader, node: Any) -> Any:
    if ":" in node.value:  # YAML would read 1:30 in base 60.
        return node.value
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}\.000", node.value):
        raise ValueError(
            f"line {node.start_mark.line + 1}: {node.value} may mean {node.value[:-4]} or "
            f"{node.value.replace('.', '')}; write one of those"
        )
    value = loader.construct_yaml_float(node)
    return int(value) if value.is_integer() and "." not in node.value else value


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"),
    list("-+.0123456789"),
)
_Loader.add_constructor("tag:yaml.org,2002:float", _number)
_Loader.add_constructor("tag:yaml.org,2002:int", _number)


def find_profile(profile: str | Path) -> Path:
    """The file of a profile, given as a path or as a name in the nearest params/ folder."""
    if Path(profile).suffix.lower() in (".yaml", ".yml"):
        return Path(profile).resolve()
    folders = [one / "params" for one in (Path.cwd(), *Path.cwd().parents, SHIPPED.parents[1])]
    found = {path.stem: path for one in [SHIPPED, *folders[::-1]] for path in one.glob("*.yaml")}
    refuse_unknown([str(profile)], sorted(found), "profile")
    return found[str(profile)]


def read_profile(path: Path) -> Profile:
    """Read and check a profile. Every error names the file and the key."""
    try:
        if not (contents := yaml.load(path.read_bytes(), _Loader)):
            raise ValueError("the file sets nothing")
        return Profile.model_validate(contents)
    except ValidationError as error:
        faults = [
            f"{'.'.join(map(str, fault['loc'])) or 'top level'}: "
            + fault["msg"].removeprefix("Value error, ")
            + ("" if isinstance(fault["input"], dict) else f" (got {fault['input']!r})")
            for fault in error.errors()
        ]
        raise ValueError(f"{path}: {'; '.join(faults)}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
