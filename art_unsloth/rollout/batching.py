"""Between episodes, which each await one reply, and a sampler, which is fastest on many at once."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress

from art_unsloth.types import Request, Sample, Sampler, Sampling, StreamingSampler
from art_unsloth.user_code.calling import POLL_SECONDS

_QUIET_POLLS = 5
_BUSY_SECONDS = _QUIET_POLLS * POLL_SECONDS / 4  # of CPU time within those polls


class Batcher:
    """Episodes call `sample` on the event loop. The thread that owns the model calls `work`.

    A batch starts when every episode that is still playing has asked, so batches form the same way
    in every run. It starts without the others only if those are waiting for something outside.
    """

    def __init__(self, sampler: Sampler, sampling: Sampling, wake: Callable[[], None]) -> None:
        self._sampler, self._sampling, self._wake = sampler, sampling, wake
        self._waiting: deque[tuple[Request, Future[Sample]]] = deque()
        self._replies: dict[int, Future[Sample]] = {}  # by the request's id, while it is sampled
        self._playing = self._quiet_polls = 0
        self._cpu_seconds = 0.0

    def begin(self, episodes: int) -> None:
        self._waiting.clear()
        self._playing = episodes

    def end_episode(self) -> None:
        self._playing -= 1
        self._wake()

    async def sample(self, request: Request) -> Sample:
        self._waiting.append((request, reply := Future[Sample]()))
        self._wake()
        return await asyncio.wrap_future(reply)

    def work(self, was_woken: bool) -> None:
        """Sample the waiting requests, if it is time to."""
        self._quiet_polls += not was_woken
        if not self._waiting or time.process_time() - self._cpu_seconds > _BUSY_SECONDS:
            self._quiet_polls, self._cpu_seconds = 0, time.process_time()
        if not self._waiting:
            return
        if isinstance(self._sampler, StreamingSampler):  # it admits more while it decodes
            self._sampler.stream(self._take, self._sampling, self._answer)
        elif len(self._waiting) >= self._playing or self._quiet_polls >= _QUIET_POLLS:
            batch, self._quiet_polls = self._take(), 0
            samples = self._sampler.sample(batch, self._sampling) if batch else []
            for request, sample in zip(batch, samples, strict=True):
                self._answer(request, sample)

    def _take(self) -> list[Request]:
        requests = []
        with suppress(IndexError):
            while True:
                request, reply = self._waiting.popleft()
                if not reply.cancelled():  # its retry may be here too, under the same number
                    self._replies[id(request)] = reply
                    requests.append(request)
        return sorted(requests, key=lambda request: request.episode)

    def _answer(self, request: Request, sample: Sample) -> None:
        with suppress(InvalidStateError):  # its episode was cancelled
            self._replies.pop(id(request)).set_result(sample)
