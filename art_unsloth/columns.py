"""A row's columns, whose names match in any case."""

from collections.abc import Collection, Hashable
from functools import lru_cache
from typing import Any

from art_unsloth.errors import InputError


@lru_cache(maxsize=1024, typed=True)  # it is asked for each row
def name_key(column: Hashable) -> str:
    """Names match in any case, and whether a space, a hyphen or an underscore parts their words."""
    return "_".join(str(column).casefold().split()).replace("-", "_")


def spelling_of(name: str, columns: Collection[Any]) -> str | None:
    """How `columns` write `name`, if they have it. An exact match comes first."""
    if name in columns:
        return name
    key = name_key(name)
    found = [each for each in columns if isinstance(each, str) and name_key(each) == key]
    if len(found) > 1:
        cause = f"the columns {found[0]!r} and {found[1]!r} could both be {name!r}."
        raise InputError(cause, "Rename one of them.")
    return found[0] if found else None


class Columns(dict[str, Any]):
    """A row's cells. It lists them under their own names, and finds them in any case."""

    __slots__ = ()  # no index of spellings: there may be a million of these

    def _own(self, name: object) -> str | None:
        return spelling_of(name, self.keys()) if isinstance(name, str) else None

    def __missing__(self, name: str) -> Any:
        if (own := self._own(name)) is None:
            raise KeyError(name)
        return self[own]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or self._own(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def copy(self) -> "Columns":
        return Columns(self)
