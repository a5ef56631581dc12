"""Following a run's metrics as they arrive, from its metrics.jsonl or from W&B."""

import functools
import logging
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import repeat
from pathlib import Path

import numpy as np
from pydantic_core import from_json  # several times as fast as `json` on rows of floats

from art_unsloth.dashboard.runs import is_sweep, run_names, run_path
from art_unsloth.dashboard.wandb_api import WandbReader, wandb_path
from art_unsloth.errors import InputError
from art_unsloth.runs.files import Row, last_step
from art_unsloth.runs.folder import RunFolder
from art_unsloth.runs.wandb_log import EVAL_STEP, STEP

log = logging.getLogger(__name__)

WARM_START = " (warm start)"
PIECE_BYTES = 2**21  # small enough that the page's threads get their turns while a file is read
_POLL_SECONDS, _AFTER_FAILURE_SECONDS = 0.2, 5.0


Points = tuple[np.ndarray, np.ndarray]  # a metric's steps, which rise, and its logged values

_TRL, _TRL_STEP = "train/", "train/global_step"
_TRL_NAMES = {"frac_reward_zero_std": "dead_groups"}


class Curve:
    def __init__(self) -> None:
        self._room = np.empty((2, 0))
        self.points: Points = self._room[0], self._room[1]

    def extend(self, steps: np.ndarray, values: np.ndarray) -> None:
        """Only the first value at a step is kept."""
        known, count = self.points[0], len(self.points[0])
        furthest = np.maximum.accumulate(np.append(known[-1] if count else -math.inf, steps))
        new = np.stack([steps, values])[:, steps > furthest[:-1]]
        if (end := count + new.shape[1]) > self._room.shape[1]:
            self._room = np.pad(self._room[:, :count], ((0, 0), (0, end * 3 // 2 - count)))
        self._room[:, count:end] = new
        self.points = self._room[0, :end], self._room[1, :end]


class MetricHistory:
    """One thread adds rows while others read. Values that are not finite are left out."""

    def __init__(self) -> None:
        self._curves: defaultdict[str, Curve] = defaultdict(Curve)

    def extend(self, rows: Sequence[Row]) -> None:
        steps = _numbers(rows, STEP)
        for other in (_TRL_STEP, "_step"):  # the latter is W&B's row number
            if np.isnan(steps).any():
                steps = np.where(np.isnan(steps), _numbers(rows, other), steps)
        eval_steps = _numbers(rows, EVAL_STEP)
        eval_steps = np.where(np.isnan(eval_steps), steps, eval_steps)
        for key in set().union(*rows) - {STEP, EVAL_STEP, _TRL_STEP}:
            axis, values = eval_steps if key.startswith("eval/") else steps, _numbers(rows, key)
            known = np.isfinite(axis) & np.isfinite(values)
            if known.any() and not key.startswith("_"):
                name = key.removeprefix(_TRL)
                self._curves[_TRL_NAMES.get(name, name)].extend(axis[known], values[known])

    def clear(self) -> None:
        self._curves.clear()

    def series(self) -> dict[str, Points]:
        curves = sorted(self._curves.copy().items())
        return {key: curve.points for key, curve in curves if len(curve.points[0])}


def _numbers(rows: Sequence[Row], key: str) -> np.ndarray:
    """It has NaN where a row holds no number under `key`."""
    with suppress(TypeError, ValueError, OverflowError):
        return np.fromiter(map(dict.get, rows, repeat(key), repeat(math.nan)), float, len(rows))
    values = (row.get(key) for row in rows)
    numbers = [v if isinstance(v, int | float) and abs(v) < 1e308 else None for v in values]
    return np.array(numbers, float)


class MetricsTail:
    """Reads metrics.jsonl while a run appends to it, and while a resume cuts it back."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset, self._last_line = path, 0, b""

    def read_into(self, history: MetricHistory) -> None:
        """A line that is only half written is left for a later call."""
        while True:
            with self._path.open("rb", buffering=2**16) as file:
                # The size would not show a cut, as a resumed run may have grown past the old end.
                file.seek(self._offset - len(self._last_line))
                if file.read(len(self._last_line)) != self._last_line:
                    self._offset, self._last_line = file.seek(0), b""
                    history.clear()
                lines = [line for line in file.readlines(PIECE_BYTES) if line.endswith(b"\n")]
            if not lines:
                return
            self._offset, self._last_line = self._offset + sum(map(len, lines)), lines[-1]
            rows = []
            for line in lines:
                with suppress(ValueError, AttributeError):
                    if isinstance((row := from_json(line, cache_strings="keys")).get(STEP), int):
                        rows.append(row)
            history.extend(rows)


class MetricsFollower(threading.Thread):
    """Keeps `history` up to date until `expires_at`, which whoever still watches puts off.

    `target` is a run folder, which need not exist yet, or the text of a W&B path or URL.
    """

    def __init__(self, target: Path | str) -> None:
        super().__init__(name="follower", daemon=True)
        self.history, self.expires_at = MetricHistory(), math.inf
        self._folder = RunFolder(target) if isinstance(target, Path) else None
        self._wandb = None if isinstance(target, Path) else WandbReader(wandb_path(target))
        self._failure: str | None = None
        self.has_read = threading.Event()  # once it has been through the whole of a folder
        self.start()

    @property
    def source(self) -> str:
        """Where the rows come from, in words that can follow "from"."""
        wandb, folder = self._wandb, "the run folder (metrics.jsonl)"
        if not wandb:
            return folder
        if not self._folder:
            return f"W&B run {wandb.path}"
        if wandb.problem:
            return f"{folder}, because W&B cannot be read"
        return f"{folder} and W&B run {wandb.path}"

    @property
    def problem(self) -> str | None:
        """It clears by itself once the source answers again. Rows already read stay."""
        wandb = self._wandb
        return self._failure or (wandb.problem if wandb else None)

    def whole_series(self) -> dict[str, Points]:
        self.has_read.wait(60)
        return self.history.series()

    def run(self) -> None:
        tail = self._folder and MetricsTail(self._folder.metrics)
        while time.monotonic() < self.expires_at:
            try:
                # W&B can lack steps, as it loses a killed run's last rows. So the folder is read
                # after it and added before it, and supplies every step up to W&B's newest.
                rows = self._wandb.read(_POLL_SECONDS) if self._wandb else []
                folder = self._folder
                self._failure = self._read_folder(folder, tail) if folder and tail else None
                self.history.extend(rows)
                self.has_read.set()
                time.sleep(0 if rows else _POLL_SECONDS)
            except Exception as error:  # a dead thread would look like a quiet run
                if not self._failure:
                    log.exception("Reading metrics failed.")
                self._failure = f"Reading metrics failed ({type(error).__name__})."
                time.sleep(_AFTER_FAILURE_SECONDS)
        self._switch_wandb(None)

    def _read_folder(self, folder: RunFolder, tail: MetricsTail) -> str | None:
        """Returns what is wrong with the folder, if anything is."""
        # run.json names the W&B run some time after the start, and a resume may change its mode.
        with suppress(InputError, OSError, KeyError, TypeError):
            entry = folder.info()["wandb"]
            if entry["mode"] != "online":
                self._switch_wandb(None)
            else:
                path = wandb_path("{entity}/{project}/{id}".format_map(entry))
                if not self._wandb or self._wandb.path != path:
                    # Each step is a row, so the rows before this number hold nothing new.
                    self._switch_wandb(WandbReader(path, max(last_step(folder.metrics) - 1, 0)))
        try:
            tail.read_into(self.history)
        except FileNotFoundError:
            if not folder.path.exists() and self.history.series():
                return "The run folder was moved or deleted."
        except OSError as error:
            return f"metrics.jsonl cannot be read: {error.strerror}."
        return None

    def _switch_wandb(self, reader: WandbReader | None) -> None:
        if self._wandb:
            self._wandb.close()
        self._wandb = reader


class Watchlist:
    """Open pages share a run's follower. One that no page has asked for lately ends by itself."""

    def __init__(self, runs: Path, idle_seconds: float = 120.0) -> None:
        self._runs, self._idle_seconds, self._lock = runs, idle_seconds, threading.Lock()
        self._followers: dict[str, MetricsFollower] = {}

    def names(self) -> list[str]:
        """A warm start has steps of its own, so it is listed apart from its run."""
        names = []
        for name in run_names(self._runs):
            has_warm_start = RunFolder(self._runs / name).warm_start.path.is_dir()
            names += [name] * (not is_sweep(self._runs / name))
            names += [name + WARM_START] * has_warm_start
        return names

    def follower(self, name: str) -> MetricsFollower:
        """`name` is one of `names`, or a W&B path or URL."""
        with self._lock:
            self._followers = {n: each for n, each in self._followers.items() if each.is_alive()}
            if name not in self._followers:
                self._followers[name] = MetricsFollower(self.target(name))
            self._followers[name].expires_at = time.monotonic() + self._idle_seconds
            return self._followers[name]

    def target(self, name: str) -> Path | str:
        if name.count("/") < 2:
            if name.endswith(WARM_START) and not (self._runs / name).exists():
                run = run_path(self._runs, name.removesuffix(WARM_START))
                return RunFolder(run).warm_start.path
            return run_path(self._runs, name)
        if os.path.isdir(name):  # noqa: PTH112 (Path's own raises on an odd name)
            fix = "Pick a run from the list, or start the dashboard with another --runs."
            raise InputError("The page cannot open folders by their path.", fix)
        return name


watchlist_of = functools.cache(Watchlist)
