"""Which tasks a step plays. It depends on the seed alone, so a resumed run needs no state."""

import random
from collections.abc import Sequence

from art_unsloth.types import Task, derive_seed


class Schedule:
    """An endless queue: every task once, in a new order each time round."""

    def __init__(self, tasks: Sequence[Task], seed: int) -> None:
        self._tasks, self._seed = tasks, seed
        self._epoch = -1
        self._order: list[int] = []

    def take(self, start: int, count: int) -> list[Task]:
        return [self._at(position) for position in range(start, start + count)]

    def _at(self, position: int) -> Task:
        epoch, index = divmod(position, len(self._tasks))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, list(range(len(self._tasks)))
            random.Random(derive_seed(self._seed, "order", epoch)).shuffle(self._order)
        return self._tasks[self._order[index]]
