"""One line of `doctor`'s report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Literal["ok", "note", "problem"]
    detail: str
    fix: str | None = None
