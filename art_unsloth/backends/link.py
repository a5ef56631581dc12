"""Messages, adapters and gradients between the processes of one launch."""

import itertools
import logging
import os
import pickle
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from art_unsloth.backends import adapter
from art_unsloth.backends.launch import Launch
from art_unsloth.errors import RunError

logger = logging.getLogger(__name__)

_PATIENCE = timedelta(days=7)  # the others wait out a warm start; a death is noticed at once
_JOIN_SECONDS = 3600  # another machine may have the model to download
_QUIET_SECONDS = 20
_runs = itertools.count()


class Link:
    """Over Gloo, as an adapter is small, and not in torch's default group, which vLLM takes."""

    def __init__(self, launch: Launch) -> None:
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
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        with _explained():
            for part in (torch.tensor([len(data)]), data):
                self._group.send([part], rank, 0).wait()

    def receive(self, rank: int) -> Any:
        with _explained():
            self._group.recv([size := torch.tensor([0])], rank, 0).wait()
            data = torch.empty(int(size), dtype=torch.uint8)
            self._group.recv([data], rank, 0).wait()
        return pickle.loads(data.numpy().tobytes())

    @torch.no_grad()
    def spread_adapter(self, model: Any) -> None:
        """All call it, and get the first one's weights."""
        weights = list(adapter.parameters(model).values())
        flat = _flat(weights)
        with _explained():
            self._group.broadcast(flat, 0).wait()
        _fill(weights, flat)

    def sum_gradients(self, model: Any) -> None:
        """All call it, after a backward pass."""
        gradients = [weight.grad for weight in adapter.parameters(model).values()]
        flat = _flat(gradients)
        with _explained():
            self._group.allreduce([flat]).wait()
        _fill(gradients, flat)

    def close(self) -> None:
        self._group = None


def _wait_for_all(store: Any, launch: Launch) -> None:
    """In Python, so that Ctrl-C works. One that failed on another machine would never come."""
    store.set(f"loaded/{launch.rank}", "")
    began, has_said = time.monotonic(), False
    while late := [n for n in range(launch.processes) if not store.check([f"loaded/{n}"])]:
        if (waited := time.monotonic() - began) > _JOIN_SECONDS:
            cause = f"Process {late[0]} did not join within {_JOIN_SECONDS // 60} minutes."
            raise RunError(cause, "Read its own message, and start all of them again.")
        if waited > _QUIET_SECONDS and not has_said:
            has_said = True
            logger.warning("Waiting for process %d to load its model.", late[0])
        time.sleep(0.05)


def _flat(tensors: Sequence[Any]) -> torch.Tensor:
    return torch.cat([tensor.detach().flatten().cpu() for tensor in tensors])


def _fill(tensors: Sequence[Any], flat: torch.Tensor) -> None:
    for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(part.view_as(tensor))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = "Another process of this run has ended, or cannot be reached."
        raise RunError(cause, "Read its own message, and then resume.") from error
