"""What every group of settings shares: frozen, validated, and helpful about a mistyped name."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from os.path import commonprefix
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, model_validator


def refuse_unknown(names: Iterable[Any], known: Iterable[str], kind: str = "setting") -> None:
    """Raise ValueError for the first name that is not known, suggesting the nearest one."""
    known = list(known)
    for name in names:
        if name not in known:
            near = get_close_matches(str(name).lower(), known, n=1)
            hint = f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(known)}"
            raise ValueError(f"unknown {kind} {name!r}: {hint}")


def one_slip_apart(first: str, second: str) -> bool:
    """Whether two names differ at most in case and by one letter added, lost, changed or swapped."""
    common = len(commonprefix([first.lower(), second.lower()]))
    first, second = first[common:].lower(), second[common:].lower()
    swapped = first[:2][::-1] + first[2:]
    return first[1:] == second[1:] or first == second[1:] or second in (first[1:], swapped)


class Settings(BaseModel):
    """An immutable set of checked values."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            refuse_unknown(values, cls.model_fields)
            for name, value in values.items():
                if isinstance(value, bool) and cls.model_fields[name].annotation is not bool:
                    raise ValueError(f"{name} is not a yes/no setting, but was given {value}")
        return values

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, checked like a new one."""
        return type(self)(**{**dict(self), **changes})
