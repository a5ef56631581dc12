"""The teacher's settings."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from art_unsloth.errors import suggest

Backend = Literal["gguf", "qwen2_5_vl", "openai"]

_LEAST_WHOLE = {
    "call_every": 1,
    "vlm_cell_px": 1,
    "n_ctx": 0,
    "n_threads": -1,
    "n_gpu_layers": -1,
    "max_tokens": 1,
    "max_failures": 0,
}
_RANGES = {"alpha": (-1e9, 1e9), "temperature": (0, 2), "top_p": (1e-9, 1), "timeout": (1e-3, 1e9)}


@dataclass(frozen=True)
class LLMRewardConfig:
    """docs/gymnasium.md explains each field. A bad value raises ValueError."""

    enabled: bool = False
    backend: Backend = "gguf"
    alpha: float = 0.2
    call_every: int = 4
    model_path: str | Path = "llms/qwen2.5-3b-instruct-q4_k_m.gguf"
    vlm_model_dir: str | Path = "llms/Qwen2.5-VL-3B-Instruct"
    vlm_cell_px: int = 20
    n_ctx: int = 2048
    n_threads: int = 8
    n_gpu_layers: int = 0
    temperature: float = 0.0
    top_p: float = 0.9
    max_tokens: int = 128
    model: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    vlm_device: str = "auto"
    timeout: float = 120.0
    max_failures: int = 10
    info_keys: Sequence[str] | None = None
    goal: str | None = None
    action_names: Sequence[str] | None = None
    describe: Callable[[Any], str] | None = None

    def __post_init__(self) -> None:
        if self.backend not in get_args(Backend):
            raise ValueError(
                f"backend is {self.backend!r}. {suggest(str(self.backend), get_args(Backend))}"
            )
        for name, least in _LEAST_WHOLE.items():
            if not isinstance(value := getattr(self, name), numbers.Integral) or value < least:
                raise ValueError(
                    f"{name} is {value!r}, and must be a whole number, {least} or more."
                )
        for name, (low, high) in _RANGES.items():
            if (
                not isinstance(value := getattr(self, name), numbers.Real)
                or not low <= float(value) <= high
            ):
                raise ValueError(
                    f"{name} is {value!r}, and must be a number from {low:g} to {high:g}."
                )
