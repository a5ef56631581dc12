"""The thread that keeps a run's history up to date, and what the page may ask of it."""

import logging
import threading
from contextlib import closing
from pathlib import Path

from art_unsloth.dashboard.services.following.address import parse_address
from art_unsloth.dashboard.services.following.feeds import LocalFeed, RemoteFeed
from art_unsloth.dashboard.services.following.history import History

log = logging.getLogger(__name__)

POLL_SECONDS = 0.2
_AFTER_FAILURE_SECONDS = 5.0


def follow(target: Path | str) -> "Follower":
    """A `Path` is a run folder, which need not exist yet. Text is a W&B path or URL."""
    if isinstance(target, Path):
        return Follower(LocalFeed(target))
    return Follower(RemoteFeed(parse_address(target)))


class Follower:
    """Safe to use from any thread. Only `close` waits."""

    def __init__(self, feed: LocalFeed | RemoteFeed) -> None:
        self._feed = feed
        self._history = History()
        self._failure: str | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, name="follower", daemon=True)
        self._thread.start()

    @property
    def source(self) -> str:
        """Where the rows come from, in words that can follow "From"."""
        return self._feed.source

    @property
    def problem(self) -> str | None:
        """It clears by itself once the source answers again. Rows already fetched stay."""
        return self._failure or self._feed.problem

    @property
    def version(self) -> int:
        """Grows whenever a series changes."""
        return self._history.version

    def keys(self) -> list[str]:
        return self._history.keys()

    def series(self, key: str, max_points: int) -> tuple[list[float], list[float]]:
        """Steps and values, neighbours averaged to fit. What is not finite is left out."""
        return self._history.series(key, max_points)

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _work(self) -> None:
        with closing(self._feed):
            pause = 0.0
            while not self._closing.wait(pause):
                try:
                    pause = 0 if self._feed.advance(self._history) else POLL_SECONDS
                    self._failure = None
                except Exception as error:  # a dead thread would look like a quiet run
                    if not self._failure:
                        log.exception("Reading metrics failed.")
                    self._failure = f"Reading metrics failed ({type(error).__name__})."
                    pause = _AFTER_FAILURE_SECONDS
