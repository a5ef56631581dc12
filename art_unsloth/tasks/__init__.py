"""Seeded built-in tasks, which need no download and bring their own rewards."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from art_unsloth.config.schema import DataSettings, EnvSettings
from art_unsloth.rewards.building import RewardSource
from art_unsloth.tasks import addition, calculator, countdown, letters, sql
from art_unsloth.types import Task, ToolCall, derive_seed

DEFAULT_COUNT = 2000
_GIVE_UP_AFTER = 1000  # draws in a row that bring nothing new

Draw = Callable[[random.Random], Task]


@dataclass(frozen=True)
class BuiltInTask:
    make_draw: Callable[[DataSettings], Draw]
    rewards: tuple[RewardSource, ...] = ("correctness",)
    columns: frozenset[str] = frozenset()  # that its rewards read
    env: str = "single_turn"
    solve: Callable[[Task], list[ToolCall]] | None = None  # the calls of a demonstration
    env_settings: EnvSettings = field(default_factory=EnvSettings)

    def env_with(self, settings: EnvSettings) -> EnvSettings:
        """What is set there comes first, option by option."""
        own, given = self.env_settings, settings.model_dump(exclude_none=True)
        is_another_game = settings.options.get("id", own.options.get("id")) != own.options.get("id")
        options = settings.options if is_another_game else own.options | settings.options
        return own.model_copy(update={**given, "options": options})

    def generate(self, count: int, data: DataSettings, held_out: bool) -> list[Task]:
        """Distinct tasks. A question's own hash decides its side, whatever the seed."""
        return list(itertools.islice(self._distinct(data, held_out), count))

    def _distinct(self, data: DataSettings, held_out: bool) -> Iterator[Task]:
        draw, rng = self.make_draw(data), random.Random(data.seed)
        seen: set[object] = set()
        misses = 0
        while misses < _GIVE_UP_AFTER:
            task = draw(rng)
            identity = task.question or task.seed
            key = derive_seed(identity)
            misses += 1
            if identity not in seen and (key % 5 == 0) == held_out:
                seen.add(identity)
                misses = 0
                yield Task(task.prompt, task.answer, task.info, seed=key)


def _only_a_seed(rng: random.Random) -> Task:
    """For an environment that makes its own problems."""
    return Task([], seed=rng.getrandbits(31))


def _game(turns: int, reply_tokens: int, **options: Any) -> BuiltInTask:
    settings = EnvSettings(max_turns=turns, max_reply_length=reply_tokens, options=options)
    return BuiltInTask(lambda _: _only_a_seed, env="gym", env_settings=settings)


BUILT_IN_TASKS = {
    "addition": BuiltInTask(lambda _: addition.draw),
    "calculator": BuiltInTask(lambda _: calculator.draw, env="calculator", solve=calculator.solve),
    "countdown": BuiltInTask(
        lambda _: countdown.draw, (countdown.correctness,), frozenset({"numbers", "target"})
    ),
    "frozenlake": _game(
        6, 4, id="ArtUnsloth/RandomFrozenLake-v0", kwargs={"size": 3}, invalid_penalty=0.1
    ),
    "letters": BuiltInTask(lambda _: letters.draw),
    "seeds": BuiltInTask(lambda _: _only_a_seed),
    "sql": BuiltInTask(sql.Questions, env="sql", solve=sql.solve),
    "tetris": _game(
        14, 8, id="ArtUnsloth/Tetris-v0", kwargs={"actions": "experts"}, invalid_penalty=0.1
    ),
}
