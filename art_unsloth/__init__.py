"""Agent reinforcement trainer. Importing it loads no torch, so Unsloth can still come first."""

from art_unsloth.api import adapt, check, evaluate, sft, train
from art_unsloth.backends.hardware import share_cores
from art_unsloth.config import Config, load_config
from art_unsloth.deploy.export import export
from art_unsloth.errors import InputError, RunError
from art_unsloth.privacy import switch_off_telemetry
from art_unsloth.rewards.functions import group_reward, reward
from art_unsloth.types import Env, Reward, Rollout, Score, Step, Task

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
    "check",
    "evaluate",
    "export",
    "group_reward",
    "load_config",
    "reward",
    "sft",
    "train",
]
