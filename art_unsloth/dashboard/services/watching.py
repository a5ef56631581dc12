"""The followers of the runs that are on someone's screen."""

import threading
import time
from os.path import isdir  # unlike Path.is_dir, it takes any text without raising
from pathlib import Path

from art_unsloth.dashboard.services.following import Follower, follow
from art_unsloth.dashboard.services.run_list import run_names, run_path
from art_unsloth.errors import InputError
from art_unsloth.runs.folder import RunFolder

WARM_START = " (warm start)"


def followable(runs: Path) -> list[str]:
    """A warm start has steps of its own, so it is listed apart from its run."""
    names = []
    for name in run_names(runs):
        names += [name, name + WARM_START] if _warm_start(runs / name).is_dir() else [name]
    return names


class Watchlist:
    """Pages share a run's follower, and one that no page has asked for lately is closed."""

    def __init__(self, runs: Path, idle_seconds: float = 120.0) -> None:
        self._runs, self._idle_seconds = runs, idle_seconds
        self._followers: dict[str, Follower] = {}
        self._last_asked: dict[str, float] = {}
        self._lock = threading.Lock()

    def follower(self, name: str) -> Follower:
        """`name` is one of `followable`, or a W&B path or URL."""
        with self._lock:
            if name not in self._followers:
                self._followers[name] = follow(self._target(name))
                threading.Thread(target=self._close_when_idle, args=[name], daemon=True).start()
            self._last_asked[name] = time.monotonic()
            return self._followers[name]

    def _target(self, name: str) -> Path | str:
        if "/" not in name:
            if name.endswith(WARM_START) and not (self._runs / name).exists():
                return _warm_start(run_path(self._runs, name.removesuffix(WARM_START)))
            return run_path(self._runs, name)
        if isdir(name):  # noqa: PTH112
            fix = "Pick a run from the list, or start the dashboard with another --runs."
            raise InputError("The page cannot open folders by their path.", fix)
        return name

    def _close_when_idle(self, name: str) -> None:
        while True:
            with self._lock:
                left = self._last_asked[name] + self._idle_seconds - time.monotonic()
                if left <= 0:
                    del self._last_asked[name]
                    idle = self._followers.pop(name)
                    break
            time.sleep(left)
        idle.close()


def _warm_start(run_folder: Path) -> Path:
    return RunFolder(run_folder).warm_start.path
