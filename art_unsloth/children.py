"""Child processes that must not outlive their command."""

import ctypes
import signal
import sys
from collections.abc import Callable

_SET_PARENT_DEATH_SIGNAL = 1


def dying_with_parent() -> Callable[[], object] | None:
    """A `preexec_fn`: on Linux the child ends with the thread that started it, even by kill -9."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
