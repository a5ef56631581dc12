"""One model's replies in progress on the portable backend. They join and leave at any token."""

import itertools
import random
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack

import torch

from art_unsloth.backends.decoding import PlainPolicy, draw
from art_unsloth.backends.portable.sampler import TreeSampler
from art_unsloth.deploy.serve.engine import Order
from art_unsloth.errors import RunError
from art_unsloth.types import Request

MOST_ROWS = 32  # bounds the cache; further replies wait their turn

_episodes = itertools.count()


class Row:
    """`deliver` gets each id, and then None or what went wrong."""

    def __init__(self, order: Order, deliver: Callable[[int | Exception | None], None]) -> None:
        self.order, self.deliver = order, deliver
        self.is_over = False  # also set from outside, when nobody listens any more
        self.drawn: list[int] = []
        self._stream = random.Random(order.seed)  # its own, whatever the batch
        self._episode: int | None = None

    def request(self) -> Request:
        self._episode = next(_episodes) if self._episode is None else self._episode
        order = self.order
        room = order.max_tokens - len(self.drawn)
        return Request(order.token_ids + self.drawn, room, order.seed, self._episode)

    def advance(self, logits: torch.Tensor, stop_ids: Collection[int]) -> None:
        try:
            (token,), _ = draw(self._biased(logits), self.order.sampling, [self._stream.random()])
        except RunError as error:
            self.end(error)
            return
        self.drawn.append(token)
        self.deliver(token)
        if token in stop_ids or len(self.drawn) == self.order.max_tokens:
            self.end()

    def end(self, error: Exception | None = None) -> None:
        self.is_over = True
        self.deliver(error)

    def _biased(self, logits: torch.Tensor) -> torch.Tensor:
        order, logits = self.order, logits.to(torch.float32, copy=True)
        if order.logit_bias:
            logits[[*order.logit_bias]] += logits.new_tensor([*order.logit_bias.values()])
        if self.drawn and (order.frequency_penalty or order.presence_penalty):
            seen, counts = torch.tensor(self.drawn, device=logits.device).unique(return_counts=True)
            logits[seen] -= order.presence_penalty + order.frequency_penalty * counts
        return logits[None]


class Batch:
    def __init__(self, sampler: TreeSampler | PlainPolicy, stop_ids: Collection[int]) -> None:
        self.waiting: deque[Row] = deque()  # other threads append to it
        self._sampler, self._stop_ids = sampler, stop_ids
        self._rows: list[Row] = []
        self._steps: Iterator[None] = iter(())
        self._session = ExitStack()

    @property
    def has_work(self) -> bool:
        return bool(self._rows or self.waiting)

    def step(self) -> None:
        """A token for each row. A failure, such as a lack of memory, ends only these rows."""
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
        joining: list[Row] = []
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
