"""A run's rollouts, a step at a time. Nothing here reads more of the file than it returns."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from art_unsloth.dashboard.services.tails import last_rows
from art_unsloth.rewards.scoring import DEAD_SPREAD
from art_unsloth.runs.folder import RunFolder
from art_unsloth.runs.step_log import Row, offset_of_first, parse_row

Filter = Literal["all", "best", "worst", "dead", "cut off"]

SEARCH_STEPS = 500  # so that a search with no match ends soon


def step_range(run_folder: Path) -> tuple[int, int] | None:
    """The first and last step that have rollouts; None if no step has."""
    path = RunFolder(run_folder).rollouts
    first, last = next(_rows_from(path, 0), None), last_rows(path, 1)
    return (first["step"], last[0]["step"]) if first and last else None


def read_groups(run_folder: Path, step: int) -> list[list[Row]]:
    rows = _rows_from(RunFolder(run_folder).rollouts, step)
    of_step = itertools.takewhile(lambda row: row["step"] == step, rows)
    return [list(group) for _, group in itertools.groupby(of_step, lambda row: row.get("group"))]


def is_dead(group: list[Row]) -> bool:
    totals = [_total(row) for row in group]
    return max(totals) - min(totals) <= DEAD_SPREAD


def matching(group: list[Row], wanted: Filter) -> list[Row]:
    """The group's rollouts that pass the filter, best first. A dead group has no best or worst."""
    ranked = sorted(group, key=_total, reverse=True)
    if wanted == "dead":
        return ranked if is_dead(group) else []
    if wanted == "cut off":
        return [row for row in ranked if row.get("stop_reason") in ("token_limit", "turn_limit")]
    if wanted in ("best", "worst"):
        extreme = _total(ranked[0 if wanted == "best" else -1])
        tied = [row for row in ranked if abs(_total(row) - extreme) <= DEAD_SPREAD]
        return [] if is_dead(group) else tied
    return ranked


def find_step(run_folder: Path, start: int, direction: int, wanted: Filter = "all") -> int | None:
    """The nearest step with a match, from `start` forwards (1) or backwards (-1)."""
    first, last = step_range(run_folder) or (0, -1)
    start = max(start, first) if direction > 0 else min(start, last)
    for step in range(start, start + direction * SEARCH_STEPS, direction):
        if not first <= step <= last:
            break
        if any(matching(group, wanted) for group in read_groups(run_folder, step)):
            return step
    return None


def _total(row: Row) -> float:
    return row.get("total") or 0.0


def _rows_from(path: Path, step: int) -> Iterator[Row]:
    if path.is_file() and not path.is_symlink():
        with path.open("rb") as file:
            file.seek(offset_of_first(file, lambda row: row["step"] >= step))
            yield from filter(None, map(parse_row, file))
