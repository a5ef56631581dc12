"""The processes that `torchrun` or `accelerate launch` starts, and the link between them.

The launcher's variables are taken out of the environment, because Transformers, Unsloth and vLLM
would each act on them. torch is imported late, as Unsloth has to come first.
"""

import itertools
import logging
import os
import pickle
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from art_unsloth.backends.hardware import nvidia_gpus, showing
from art_unsloth.config.schema import ModelSettings
from art_unsloth.errors import InputError, RunError

_LAUNCHERS_OWN = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|(TORCHELASTIC|ACCELERATE)_.*"
)
_SHARDING = ("FSDP", "DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG")
_taken: dict[str, str] = {}
logger = logging.getLogger(__name__)

_PATIENCE = timedelta(days=7)  # a warm start may be long, and a death is noticed at once
_JOIN_SECONDS = 3600  # another machine may have the model to download
_QUIET_SECONDS = 20
_runs = itertools.count()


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
        if self.local_processes == 1 or model.device == "cpu" or "gpu" in _taken:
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
        _taken["gpu"] = gpus[self.local_rank].id


class Link:
    """Uses Gloo, as an adapter is small, and a group of its own, as vLLM takes the default one."""

    def __init__(self, launch: Launch) -> None:
        from torch import distributed

        self.others = range(1, launch.processes)
        if launch.local_processes == launch.processes and sys.platform == "linux":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        with _explained():
            store = distributed.TCPStore(
                *launch.address, is_master=launch.hosts_store, multi_tenant=True
            )
            own = distributed.PrefixStore(f"art-unsloth/{launch.restarts}/{next(_runs)}", store)
            _wait_for_all(own, launch)
            self._group: Any = distributed.ProcessGroupGloo(
                own, launch.rank, launch.processes, _PATIENCE
            )

    def send(self, rank: int, message: Any) -> None:
        import torch

        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        with _explained():
            for part in (torch.tensor([len(data)]), data):
                self._group.send([part], rank, 0).wait()

    def receive(self, rank: int) -> Any:
        import torch

        with _explained():
            self._group.recv([size := torch.tensor([0])], rank, 0).wait()
            data = torch.empty(int(size), dtype=torch.uint8)
            self._group.recv([data], rank, 0).wait()
        return pickle.loads(data.numpy().tobytes())

    def spread_adapter(self, model: Any) -> None:
        """Every process calls this, and gets the first process's weights."""
        self._exchange(model, lambda weight: weight, lambda flat: self._group.broadcast(flat, 0))

    def sum_gradients(self, model: Any) -> None:
        """Every process calls this after a backward pass."""
        self._exchange(
            model, lambda weight: weight.grad, lambda flat: self._group.allreduce([flat])
        )

    def _exchange(self, model: Any, pick: Callable, collective: Callable) -> None:
        """Run a collective operation on the LoRA weights or their gradients, as one tensor."""
        import torch

        from art_unsloth.backends import adapter

        tensors = [pick(weight).detach() for weight in adapter.parameters(model).values()]
        flat = torch.cat([tensor.flatten().cpu() for tensor in tensors])
        with _explained():
            collective(flat).wait()
        for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))

    def close(self) -> None:
        self._group = None


def _wait_for_all(store: Any, launch: Launch) -> None:
    """Polls in Python, so that Ctrl-C works: a process that has failed would never join."""
    store.set(f"loaded/{launch.rank}", "")
    began, has_said = time.monotonic(), False
    while late := [n for n in range(launch.processes) if not store.check([f"loaded/{n}"])]:
        if (waited := time.monotonic() - began) > _JOIN_SECONDS:
            cause = f"Process {late[0]} did not join within {_JOIN_SECONDS // 60} minutes."
            raise RunError(cause, "Read that process's error message, and start all of them again.")
        if waited > _QUIET_SECONDS and not has_said:
            has_said = True
            logger.warning("Waiting for process %d to load its model.", late[0])
        time.sleep(0.05)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = "Another process of this run has ended, or cannot be reached."
        raise RunError(
            cause, "Read that process's error message, and then resume the run."
        ) from error
