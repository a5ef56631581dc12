"""What an export's check found, and the words for it."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Check:
    """Distances are root mean square shifts of the next token's log-probabilities."""

    survived: float | None  # the share of the adapter's change; None if there is none to follow
    change: float  # from the base model to the trained one
    drift: float  # from the trained model to the export
    conversations: int
    tokens: int
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        sample = f"{self.tokens} reply tokens of {self.conversations} conversation"
        sample += "s" * (self.conversations != 1)
        if self.survived is None:
            return (
                f"On {sample}, the adapter changes nothing measurable: the trained model, and "
                "so the export, behaves like the base model."
            )
        return (
            f"On {sample}, {self.survived:.1%} of the adapter's change survived. The adapter "
            f"moves log-probabilities by {self.change:.2g}, and the export is {self.drift:.2g} "
            "from the trained model."
        )


@dataclass(frozen=True)
class Exported:
    format: str
    path: Path
    card: Path
    check: Check
    url: str | None = None  # on the hub
