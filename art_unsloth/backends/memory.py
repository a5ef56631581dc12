"""The limits on the memory that a backend uses, and measuring it. This loads no torch."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from art_unsloth.backends.hardware import GIB, runs_on_cpu
from art_unsloth.config import Config

if TYPE_CHECKING:
    import torch

LARGEST_PASS = 4096  # tokens; a larger one gains no speed
_EVALUATED_TOKENS = 2**14
USUAL_SEQUENCES = 64  # Unsloth measured no cost in vLLM's memory up to here
LOGITS_PER_CHUNK = 2**22
MOST_SPELLED_OUT_SCORES = 2**22  # attention scores that are kept for the backward pass
EPISODES_PER_TREE = 8  # a larger tree needs fewer calls, but masks more of its attention
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Budget:
    """How much work a backend takes on at once. The memory plan sizes it for the machine."""

    pass_tokens: int  # the most in a backward pass, unless a single rollout is longer
    recompute: bool  # whether activations are checkpointed
    sequences: int  # how many the unsloth backend samples at once

    @classmethod
    def unplanned(cls, config: Config, context_length: int) -> "Budget":
        """For a model or a device that the memory plan does not know."""
        asked = config.model.gradient_checkpointing
        return cls(
            min(config.grpo.per_device_train_batch_size * context_length, LARGEST_PASS),
            not runs_on_cpu(config.model.device) if asked == "auto" else asked,
            USUAL_SEQUENCES,
        )


def evaluated_at_once(episode_tokens: int) -> int:
    """Fewer episodes if they are long, so that evaluation does not set the peak memory."""
    return min(64, max(8, _EVALUATED_TOKENS // episode_tokens))


def is_tuned(config: dict[str, Any]) -> bool:
    """Whether the fast path knows the architecture of this config.json."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return (
        config["model_type"] in ("llama", "qwen2", "qwen3")
        and config.get("hidden_act", "silu") == "silu"
        and not config.get("use_sliding_window")
        # The other kinds change their frequencies with the length of the batch.
        and rope.get("rope_type", rope.get("type", "default"))
        in ("default", "llama3", "linear", "yarn")
    )


def can_prepack(unquantised_bytes: float, ram_bytes: float) -> bool:
    """Prepacking keeps a second, unquantised copy of the weights."""
    return unquantised_bytes < ram_bytes / 6


def used_gib(device: "torch.device") -> float:
    """The whole GPU's memory in use, as torch's counters miss vLLM's. Else this process's RAM."""
    if device.type == "cuda":
        import torch

        free, total = torch.cuda.mem_get_info(device)
        return (total - free) / GIB
    return psutil.Process().memory_info().rss / GIB


class PeakMemory:
    def __init__(self, device: "torch.device") -> None:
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
        """The peak so far."""
        self._peak = max(self._peak, used_gib(self._device))
        if self.kind == "RAM":
            with suppress(OSError):  # Linux keeps the exact figure
                if found := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
                    return max(self._peak, int(found[1]) / 2**20)
        return self._peak
