"""Metrics by key, kept so that a plot of a long run costs no more than one of a short run."""

import math
import threading
from array import array
from collections import defaultdict
from collections.abc import Sequence
from itertools import repeat

import numpy as np

from art_unsloth.runs.step_log import Row
from art_unsloth.runs.wandb_child import EVAL_STEP, STEP

WANDB_ROW_NUMBER = "_step"
_FAN_IN = 8


class History:
    """One thread adds rows while others read. Of a key's values at one step, the first is kept."""

    def __init__(self) -> None:
        self.version = 0
        self._columns: defaultdict[str, _Column] = defaultdict(_Column)
        self._lock = threading.Lock()

    def add(self, rows: Sequence[Row]) -> None:
        names = set().union(*rows) - {STEP, EVAL_STEP}
        steps = _first_known(_numbers(rows, STEP), _numbers(rows, WANDB_ROW_NUMBER))
        eval_steps = _first_known(_numbers(rows, EVAL_STEP), steps)
        values = {name: _numbers(rows, name) for name in names if not name.startswith("_")}
        with self._lock:
            added = 0
            for name, column in values.items():
                axis = eval_steps if name.startswith("eval/") else steps
                known = np.isfinite(axis) & np.isfinite(column)
                if known.any():
                    added += self._columns[name].extend(axis[known], column[known])
            self.version += bool(added)

    def clear(self) -> None:
        with self._lock:
            self._columns.clear()
            self.version += 1

    def keys(self) -> list[str]:
        with self._lock:
            return sorted(self._columns)

    def series(self, key: str, max_points: int) -> tuple[list[float], list[float]]:
        with self._lock:
            if key not in self._columns:
                return [], []
            points = self._columns[key].thinned(max(max_points, 1))
        return points[:, 0].tolist(), points[:, 1].tolist()


def _numbers(rows: Sequence[Row], key: str) -> np.ndarray:
    """NaN where a row holds no number under `key`."""
    try:
        return np.fromiter(map(dict.get, rows, repeat(key), repeat(math.nan)), float, len(rows))
    except (TypeError, ValueError, OverflowError):
        return np.array([_number(row.get(key)) for row in rows], float)


def _number(value: object) -> float:
    return value if isinstance(value, int | float) and abs(value) < 1e308 else math.nan


def _first_known(preferred: np.ndarray, fallback: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(preferred), fallback, preferred)


class _Column:
    """(step, value) pairs. Level k holds the sum of each whole block of `_FAN_IN ** k` of them.

    Running totals would be simpler, but one huge KL would round away every value after it.
    """

    def __init__(self) -> None:
        self._levels: defaultdict[int, array[float]] = defaultdict(lambda: array("d"))
        self._last_step = -math.inf

    def extend(self, steps: np.ndarray, values: np.ndarray) -> int:
        """Returns how many of the points were new."""
        furthest = np.maximum.accumulate(np.append(self._last_step, steps))
        is_new, self._last_step = steps > furthest[:-1], furthest[-1]
        sums, level = np.column_stack([steps[is_new], values[is_new]]), 0
        while len(sums):
            self._levels[level].frombytes(sums.tobytes())
            sums = _block_sums(self._pairs(level, self._count(level + 1) * _FAN_IN), _FAN_IN)
            level += 1
        return int(is_new.sum())

    def thinned(self, max_points: int) -> np.ndarray:
        count = self._count(0)
        least_width, level = math.ceil(count / max_points), 0
        while _FAN_IN ** (level + 1) <= least_width:
            level += 1
        blocks = math.ceil(least_width / _FAN_IN**level)
        width = blocks * _FAN_IN**level
        means = _block_sums(self._pairs(level, 0), blocks) / width
        if rest := count % width:
            means = np.vstack([means, self._sum_from(count - rest, level) / rest])
        return means

    def _sum_from(self, start: int, top_level: int) -> np.ndarray:
        total = np.zeros(2)
        for level in range(top_level, -1, -1):
            total += self._pairs(level, start // _FAN_IN**level).sum(axis=0)
            start = self._count(level) * _FAN_IN**level
        return total

    def _count(self, level: int) -> int:
        return len(self._levels[level]) // 2

    def _pairs(self, level: int, start: int) -> np.ndarray:
        return np.frombuffer(self._levels[level][2 * start :]).reshape(-1, 2)


def _block_sums(pairs: np.ndarray, size: int) -> np.ndarray:
    """An incomplete last block is left out."""
    return pairs[: len(pairs) // size * size].reshape(-1, size, 2).sum(axis=1)
