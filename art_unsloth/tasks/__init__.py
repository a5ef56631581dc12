"""Seeded built-in tasks, which need no download and bring their own rewards."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from art_unsloth.rewards.building import RewardSource
from art_unsloth.tasks import addition, countdown, letters
from art_unsloth.types import Task, derive_seed

DEFAULT_COUNT = 2000
_GIVE_UP_AFTER = 1000  # draws in a row that bring nothing new


@dataclass(frozen=True)
class BuiltInTask:
    draw: Callable[[random.Random], Task]
    rewards: tuple[RewardSource, ...] = ("correctness",)

    @functools.cached_property
    def columns(self) -> set[str]:
        return set(self.draw(random.Random(0)).info)

    def generate(self, count: int, seed: int, held_out: bool) -> list[Task]:
        """Distinct tasks. A question's own hash decides its side, whatever the seed."""
        return list(itertools.islice(self._distinct(random.Random(seed), held_out), count))

    def _distinct(self, rng: random.Random, held_out: bool) -> Iterator[Task]:
        seen: set[str] = set()
        misses = 0
        while misses < _GIVE_UP_AFTER:
            task = self.draw(rng)
            key = derive_seed(task.question)
            misses += 1
            if task.question not in seen and (key % 5 == 0) == held_out:
                seen.add(task.question)
                misses = 0
                yield Task(task.prompt, task.answer, task.info, seed=key)


BUILT_IN_TASKS = {
    "addition": BuiltInTask(addition.draw),
    "countdown": BuiltInTask(countdown.draw, rewards=(countdown.correctness,)),
    "letters": BuiltInTask(letters.draw),
}
