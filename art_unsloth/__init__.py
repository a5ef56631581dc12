"""Agent reinforcement trainer. Importing it loads no torch, so Unsloth can still come first."""

import importlib
from typing import TYPE_CHECKING, Any

from art_unsloth.backends.hardware import share_cores
from art_unsloth.errors import InputError, RunError
from art_unsloth.privacy import switch_off_telemetry
from art_unsloth.types import Env, Reward, Rollout, Score, Step, Task

if TYPE_CHECKING:
    from art_unsloth.api import (
        Config,
        adapt,
        audit,
        check,
        evaluate,
        export,
        group_reward,
        load_config,
        probe,
        reward,
        sft,
        train,
    )

switch_off_telemetry()
share_cores()

__all__ = [
    "Config",
    "Env",
    "InputError",
    "Reward",
    "Rollout",
    "RunError",
    "Score",
    "Step",
    "Task",
    "adapt",
    "audit",
    "check",
    "evaluate",
    "export",
    "group_reward",
    "load_config",
    "probe",
    "reward",
    "sft",
    "train",
]


def __getattr__(name: str) -> Any:
    """The rest is imported on first use, so that a child process starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("art_unsloth.api"), name)


def __dir__() -> list[str]:
    return __all__
