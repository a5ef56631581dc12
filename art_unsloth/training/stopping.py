"""Ctrl-C, SIGTERM and a closed terminal, held back while the weights or the folder change."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

logger = logging.getLogger(__name__)


class StopRequests:
    def __init__(self, is_quiet: bool = False) -> None:
        self.requested, self._is_quiet = False, is_quiet
        self._is_safe = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM] if is_main else []
        if is_main and os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)  # unless under nohup
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def safe_to_interrupt(self) -> Iterator[None]:
        """In this block a request raises KeyboardInterrupt at once, as does an earlier one."""
        self._is_safe = True
        try:
            if self.requested:
                raise KeyboardInterrupt
            yield
        finally:
            self._is_safe = False

    def _on_signal(self, _number: int, _frame: FrameType | None) -> None:
        if not (self.requested or self._is_safe or self._is_quiet):
            logger.warning("Stopping as soon as this step is saved.")
        self.requested = True
        if self._is_safe:
            self._is_safe = False  # a second Ctrl-C must not break into the save
            raise KeyboardInterrupt
