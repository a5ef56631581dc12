"""Measuring the memory that a run holds."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from art_unsloth.backends.hardware import GIB

_POLL_SECONDS = 0.05


def used_gib(device: torch.device) -> float:
    """The whole GPU's, since torch's own counters miss what vLLM maps; else this process's."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return (total - free) / GIB
    return psutil.Process().memory_info().rss / GIB


class PeakMemory:
    def __init__(self, device: torch.device) -> None:
        self._device, self._peak = device, 0.0
        self.kind = "VRAM" if device.type == "cuda" else "RAM"

    @contextmanager
    def watching(self) -> Iterator[None]:
        done = threading.Event()

        def poll() -> None:
            while not done.wait(_POLL_SECONDS):
                self._peak = max(self._peak, used_gib(self._device))

        thread = threading.Thread(target=poll, name="peak-memory", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    @property
    def gib(self) -> float:
        """The most so far."""
        self._peak = max(self._peak, used_gib(self._device))
        if self.kind == "RAM":
            with suppress(OSError):  # Linux keeps the exact figure
                if found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
                    return max(self._peak, int(found[1]) / 2**20)
        return self._peak
