"""Seeded built-in tasks, which need no download and bring their own rewards."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from art_unsloth.config.schema import DataSettings, EnvSettings
from art_unsloth.envs.tasks import addition, calculator, countdown, letters, sql
from art_unsloth.rewards.building import RewardSource
from art_unsloth.types import Task, ToolCall, derive_seed

DEFAULT_COUNT = 2000
RANDOM_LAKE = "ArtUnsloth/RandomFrozenLake-v0"
_GIVE_UP_AFTER = 1000  # draws in a row that bring nothing new

Draw = Callable[[random.Random], Task]
MapOf = Callable[[int], str]  # from a seed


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

    def generate(
        self, count: int, data: DataSettings, held_out: bool, map_of: MapOf | None = None
    ) -> list[Task]:
        """Distinct tasks. A question's own hash decides its side, whatever the seed.

        In a game whose seeds repeat its maps, the map is the question.
        """
        return list(itertools.islice(self._distinct(data, held_out, map_of), count))

    def _distinct(self, data: DataSettings, held_out: bool, map_of: MapOf | None) -> Iterator[Task]:
        draw, rng = self.make_draw(data), random.Random(data.seed)
        seen: set[object] = set()
        misses = 0
        while misses < _GIVE_UP_AFTER:
            task = draw(rng)
            identity = task.question or task.seed
            seed, info = derive_seed(identity), task.info
            is_held_out = seed % 5 == 0
            if map_of and not task.prompt:
                identity = map_of(seed)
                # Half, as a fifth of a small lake's maps would be too few for a verdict.
                info, is_held_out = {"map": identity}, derive_seed(identity) % 2 == 0
            misses += 1
            if identity not in seen and is_held_out == held_out:
                seen.add(identity)
                misses = 0
                yield Task(task.prompt, task.answer, info, seed)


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
    "frozenlake": _game(6, 4, id=RANDOM_LAKE, kwargs={"size": 3}, invalid_penalty=0.1),
    "letters": BuiltInTask(lambda _: letters.draw),
    "seeds": BuiltInTask(lambda _: _only_a_seed),
    "sql": BuiltInTask(sql.Questions, env="sql", solve=sql.solve),
    "sums": BuiltInTask(lambda _: lambda rng: addition.draw(rng, addition.MISLEADING_STORIES)),
    "tetris": _game(
        14, 8, id="ArtUnsloth/Tetris-v0", kwargs={"actions": "experts"}, invalid_penalty=0.1
    ),
}
