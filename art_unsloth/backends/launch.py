"""What `torchrun` or `accelerate launch` has told this process.

Its variables are taken out of the environment. Transformers, Unsloth and vLLM would each act on
them, and only the adapter and its gradient have to travel.
"""

import os
import re
import sys
from dataclasses import dataclass

from art_unsloth.backends.hardware import nvidia_gpus, showing
from art_unsloth.config.schema import ModelSettings
from art_unsloth.errors import InputError

_LAUNCHERS_OWN = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|(TORCHELASTIC|ACCELERATE)_.*"
)
_SHARDING = ("FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG")
_taken: dict[str, str] = {}


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    processes: int = 1
    local_rank: int = 0
    local_processes: int = 1
    address: tuple[str, int] = ("", 0)  # of the store where the processes meet
    hosts_store: bool = False
    restarts: str = "0"
    sharding: str | None = None

    @classmethod
    def current(cls) -> "Launch":
        if {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            _taken.update(
                {k: os.environ.pop(k) for k in [*os.environ] if _LAUNCHERS_OWN.fullmatch(k)}
            )
        if not _taken:
            return cls()
        asked = (name for name in _SHARDING if _taken.get(f"ACCELERATE_USE_{name}") == "true")
        return cls(
            rank := int(_taken["RANK"]),
            int(_taken["WORLD_SIZE"]),
            int(_taken.get("LOCAL_RANK", 0)),
            int(_taken.get("LOCAL_WORLD_SIZE", 1)),
            (_taken["MASTER_ADDR"], int(_taken["MASTER_PORT"])),
            rank == 0 and _taken.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
            _taken.get("TORCHELASTIC_RESTART_COUNT", "0"),
            next(asked, None),
        )

    def require_alone(self, command: str) -> None:
        if self.processes > 1:
            cause = f"`{command}` runs in one process, and {self.processes} were started."
            raise InputError(cause, "Start it with plain python. Only `train` takes several.")

    def claim_gpu(self, model: ModelSettings) -> None:
        """Hide the other GPUs, so that everything below sees a machine with one."""
        if self.local_processes == 1 or model.device == "cpu" or "card" in _taken:
            return
        gpus = [gpu for gpu in nvidia_gpus() if gpu.is_supported]
        if not (count := len(gpus)):
            return
        if count < self.local_processes:
            cause = f"{self.local_processes} processes need a GPU each, and there are {count}."
            raise InputError(cause, f"Start {count}, as with --nproc-per-node {count}.")
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            cause = "CUDA was started before this process could pick its GPU."
            raise InputError(cause, "Do not use CUDA or import unsloth before au.train.")
        os.environ.update(showing([gpus[self.local_rank]]))
        _taken["card"] = gpus[self.local_rank].id
