"""The portable backend as an engine. One thread runs one copy of the weights for both models."""

import asyncio
import copy
import itertools
import random
import tempfile
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable, Collection, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from art_unsloth.backends import adapter
from art_unsloth.backends.choice import Choice, load_backend
from art_unsloth.backends.decoding import PlainPolicy, draw
from art_unsloth.backends.portable.sampler import TreeSampler
from art_unsloth.deploy.serve.server import Served
from art_unsloth.errors import RunError
from art_unsloth.rollout.api.protocol import Generation, Token
from art_unsloth.training.failures import explaining_failures
from art_unsloth.types import Request

MOST_ROWS = 32  # limits the size of the cache; further replies wait until a row is free

_episodes = itertools.count()


class PortableEngine:
    """The trained model and the base model each have a batch, and take turns token by token."""

    def __init__(self, served: Served) -> None:
        config, choice = served.config, Choice("torch", "it serves")
        with (
            tempfile.TemporaryDirectory(prefix="art-unsloth-") as path,
            explaining_failures(config, is_loading=True),
        ):
            backend = load_backend(choice, config, served.chat, served.context_length, Path(path))
            adapter.load_start(backend.model, served.adapter)
        backend.model.eval()
        stop_ids = served.chat.stop_ids
        self._layers = [each for each in backend.model.modules() if hasattr(each, "lora_A")]
        # A copy of the sampler shares the weights, but has its own session and cache.
        sampler: Any = backend.sampler
        self._batches = {each: _Batch(copy.copy(sampler), stop_ids) for each in (True, False)}
        self._news = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._work)
        self._thread.start()

    async def generate(self, generation: Generation) -> AsyncGenerator[list[Token], None]:
        loop, arrived = asyncio.get_running_loop(), asyncio.Queue[Token | Exception | None]()

        def deliver(item: Token | Exception | None) -> None:
            with suppress(RuntimeError):  # the server's loop has ended
                loop.call_soon_threadsafe(arrived.put_nowait, item)

        row = _Row(generation, deliver)
        self._batches[generation.is_trained].waiting.append(row)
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
        return RunError("The model's thread has ended.", "See the error above, and serve again.")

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


class _Row:
    """A reply in progress. `deliver` gets each new token, and at the end None or an error."""

    def __init__(
        self, generation: Generation, deliver: Callable[[Token | Exception | None], None]
    ) -> None:
        self.generation, self.deliver = generation, deliver
        self.is_over = False  # also set from outside, when the client has left
        self.drawn: list[int] = []
        self._stream = random.Random(generation.seed)  # so that the batch does not change the reply
        self._episode = next(_episodes)
        self._follower = generation.grammar and generation.grammar.follower()

    def request(self) -> Request:
        generation = self.generation
        room = generation.max_tokens - len(self.drawn)
        return Request(generation.token_ids + self.drawn, room, generation.seed, self._episode)

    def advance(self, logits: torch.Tensor, stop_ids: Collection[int]) -> None:
        try:
            (token,), _ = draw(
                self._biased(logits), self.generation.sampling, [self._stream.random()]
            )
        except RunError as error:
            self.end(error)
            return
        self.drawn.append(token)
        self.deliver(self._with_logprobs(token, logits))
        if token in stop_ids or len(self.drawn) == self.generation.max_tokens:
            self.end()

    def end(self, error: Exception | None = None) -> None:
        self.is_over = True
        self.deliver(error)

    def _with_logprobs(self, token: int, logits: torch.Tensor) -> Token:
        """They are the model's own, from before any temperature or bias, as in vLLM."""
        if (count := self.generation.alternatives) is None:
            return Token(token)
        logprobs = logits.float().log_softmax(-1)
        values, ids = (each.tolist() for each in logprobs.topk(count))
        return Token(token, float(logprobs[token]), [*zip(ids, values, strict=True)])

    def _biased(self, logits: torch.Tensor) -> torch.Tensor:
        generation, logits = self.generation, logits.to(torch.float32, copy=True)
        if generation.logit_bias:
            logits[[*generation.logit_bias]] += logits.new_tensor([*generation.logit_bias.values()])
        if self.drawn and (generation.frequency_penalty or generation.presence_penalty):
            seen, counts = torch.tensor(self.drawn, device=logits.device).unique(return_counts=True)
            logits[seen] -= generation.presence_penalty + generation.frequency_penalty * counts
        if self._follower:
            logits[torch.from_numpy(self._follower.banned(self.drawn, len(logits)))] = -torch.inf
        return logits[None]


class _Batch:
    """One model's replies in progress, which can join and leave at any token."""

    def __init__(self, sampler: TreeSampler | PlainPolicy, stop_ids: Collection[int]) -> None:
        self.waiting: deque[_Row] = deque()  # other threads append to it
        self._sampler, self._stop_ids = sampler, stop_ids
        self._rows: list[_Row] = []
        self._steps: Iterator[None] = iter(())
        self._session = ExitStack()

    @property
    def has_work(self) -> bool:
        return bool(self._rows or self.waiting)

    def step(self) -> None:
        """Adds a token to each row. A failure, such as a lack of memory, ends only these rows."""
        try:
            self._admit()
            next(self._steps, None)
        except Exception as error:
            for row in self._rows:
                row.end(error)
            self._rows = []
        if not self._rows:
            self._steps = iter(())
            self._session.close()  # frees the cache

    def _admit(self) -> None:
        joining: list[_Row] = []
        while self.waiting and len(self._rows) + len(joining) < MOST_ROWS:
            if not (row := self.waiting.popleft()).is_over:
                joining.append(row)
        if not joining:
            return
        was_idle, self._rows = not self._rows, self._rows + joining
        if was_idle:
            self._session.enter_context(self._sampler.session())
        self._steps = self._sampler.steps([row.request() for row in self._rows], self)

    def advance(self, logits: torch.Tensor) -> list[int]:
        for row, own in zip(self._rows, logits, strict=True):
            if not row.is_over:
                row.advance(own, self._stop_ids)
        staying = [place for place, row in enumerate(self._rows) if not row.is_over]
        self._rows = [self._rows[place] for place in staying]
        return staying

    def last_tokens(self) -> list[int]:
        return [row.drawn[-1] for row in self._rows]
