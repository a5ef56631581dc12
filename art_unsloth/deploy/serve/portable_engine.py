"""The portable backend as an engine: one copy of the weights, and one thread that runs them."""

import asyncio
import copy
import tempfile
import threading
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from art_unsloth.backends import adapter
from art_unsloth.backends.choice import Backend, Choice, load_backend
from art_unsloth.deploy.serve.batching import Batch, Row
from art_unsloth.deploy.serve.engine import Order
from art_unsloth.deploy.serve.served import Served
from art_unsloth.deploy.serve.wire import ApiError
from art_unsloth.errors import RunError
from art_unsloth.training.failures import explaining_failures


@contextmanager
def portable_engine(served: Served) -> Iterator["PortableEngine"]:
    with (
        tempfile.TemporaryDirectory(prefix="art-unsloth-") as scratch,
        explaining_failures(served.config, is_loading=True),
    ):
        choice = Choice("torch", "it serves")
        backend = load_backend(
            choice, served.config, served.chat, served.context_length, Path(scratch)
        )
        adapter.load_start(backend.model, served.adapter)
    engine = PortableEngine(backend, served.chat.stop_ids)
    try:
        yield engine
    finally:
        engine.close()


class PortableEngine:
    """The trained and the base model each have a batch, and take turns token by token."""

    def __init__(self, backend: Backend, stop_ids: frozenset[int]) -> None:
        backend.model.eval()
        self._layers = [each for each in backend.model.modules() if hasattr(each, "lora_A")]
        # A sampler's copy shares its weights, and has a session and a cache of its own.
        sampler: Any = backend.sampler
        self._batches = {each: Batch(copy.copy(sampler), stop_ids) for each in (True, False)}
        self._news = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._work)
        self._thread.start()

    async def generate(self, order: Order) -> AsyncGenerator[list[int], None]:
        if order.response_format:
            message = "response_format needs the vllm backend. Ask for JSON in the prompt instead."
            raise ApiError(message, 400, "response_format", "unsupported_parameter")
        loop, arrived = asyncio.get_running_loop(), asyncio.Queue[int | Exception | None]()

        def deliver(item: int | Exception | None) -> None:
            with suppress(RuntimeError):  # the server's loop has ended
                loop.call_soon_threadsafe(arrived.put_nowait, item)

        row = Row(order, deliver)
        self._batches[order.is_trained].waiting.append(row)
        self._news.set()
        try:
            while (item := await arrived.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield [item]
        finally:
            row.is_over = True

    def failure(self) -> RunError | None:
        if self._thread.is_alive():
            return None
        return RunError("The model's thread ended.", "See the error above, and start it again.")

    def close(self) -> None:
        self._is_closed = True
        self._news.set()
        self._thread.join()

    def _work(self) -> None:
        while not self._is_closed:
            busy = [(each, batch) for each, batch in self._batches.items() if batch.has_work]
            for is_trained, batch in busy:
                for layer in self._layers:  # PEFT's disable_adapter is too slow for every token
                    layer.set_scale("default", float(is_trained))
                batch.step()
            if not busy:
                self._news.wait()
                self._news.clear()
