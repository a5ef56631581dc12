"""The built-in tasks. They are drawn from a seed, need no download and bring their own rewards.

A run draws its tasks again when it is resumed, so no text and no order of draws may change here.
"""

import functools
import itertools
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from art_unsloth.config.schema import DataSettings, EnvSettings, SandboxSettings
from art_unsloth.envs import reasoning_tasks, sql
from art_unsloth.envs.builtin_tools import evaluate
from art_unsloth.rewards.answers.extraction import final_answer
from art_unsloth.rewards.building import RewardSource
from art_unsloth.rewards.functions import reward
from art_unsloth.types import Rollout, Score, Task, ToolCall, derive_seed

_NAMES = ["Ana", "Ben", "Chloe", "Dev", "Emma", "Finn", "Grace", "Hugo", "Ivy", "Jack", "Lena"]
_BELONGINGS = ["apples", "books", "coins", "cards", "marbles", "pencils", "shells", "stamps"]
_ADDITION_STORIES = [
    "{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?",
    "{name} has {a} {things} and finds {b} more. How many {things} does {name} have now?",
    "{name} has {a} {things}. A friend gives {name} {b} more. How many {things} is that in total?",
    "There are {a} {things} in one box and {b} in another. How many {things} are there in total?",
]
# Words such as "lost" and "fewer" lead a small model to subtract, so it has more to learn here.
_MISLEADING_STORIES = [
    *_ADDITION_STORIES[2:],
    "{name} gives away {b} {things} and has {a} left. How many {things} did {name} have at first?",
    "{name} has {a} {things}. Sam has {b} more than {name}. How many {things} does Sam have?",
    "{name} has {a} {things}, which is {b} fewer than Sam has. How many {things} does Sam have?",
    "{name} sold {a} {things} on Monday and {b} on Tuesday. How many {things} did {name} sell?",
    "{name} lost {a} {things} and then lost {b} more. How many {things} did {name} lose?",
    "After using {b} {things}, {name} still has {a}. How many {things} did {name} start with?",
]
_PLACES = ["warehouse", "factory", "depot", "shop", "farm", "library", "market", "workshop"]
_GOODS = ["bolts", "books", "bottles", "bricks", "candles", "nails", "seeds", "tiles"]
_CALCULATOR_STORIES = [
    ("A {place} has {a} {things} and receives {b} more. How many does it have now?", "{a} + {b}"),
    ("A {place} sold {b} {things} and has {a} left. How many did it start with?", "{b} + {a}"),
    ("A {place} has {a} {things} and sells {b}. How many are left?", "{a} - {b}"),
    ("A {place} has {b} {things} and needs {a}. How many are missing?", "{a} - {b}"),
    ("A {place} has {c} crates with {b} {things} in each. How many is that in all?", "{c} * {b}"),
    ("A {place} uses {b} {things} a day. How many does it use in {c} days?", "{b} * {c}"),
    ("A {place} packs {bc} {things} evenly into {c} crates. How many go in each?", "{bc} / {c}"),
    ("A {place} uses {c} {things} a day. For how many days will {bc} last?", "{bc} / {c}"),
    (
        "A {place} has {a} {things}, sells {b} and then receives {c}. How many does it have now?",
        "{a} - {b} + {c}",
    ),
    (
        "A {place} has {c} crates of {b} {things} and {a} loose ones. How many is that in all?",
        "{c} * {b} + {a}",
    ),
]
_NUMBER = re.compile(r"[\d.]+")
_WORDS = """
    address afternoon alligator aluminium ambassador appearance assessment balloon banana
    barbarian baseball beekeeper blackberry bookkeeper broccoli bubble butterfly calendar
    caterpillar cinnamon classroom coconut coffee committee cucumber dandelion difference
    dinosaur elephant engineer excellent experience football giraffe grasshopper hippopotamus
    independent inspiration kangaroo lollipop mathematics millennium mirror mozzarella necessary
    newspaper occurrence parallel pepperoni pineapple possession raspberry referee restaurant
    scissors sleeveless strawberry successful sunflower telescope tomorrow umbrella watermelon
""".split()  # noqa: SIM905
DEFAULT_COUNT = 2000
RANDOM_LAKE = "ArtUnsloth/RandomFrozenLake-v0"
_GIVE_UP_AFTER = 1000  # draws in a row that bring nothing new

Draw = Callable[[random.Random], Task]
MapOf = Callable[[int], str]  # from a seed


def _draw_addition(rng: random.Random, stories: list[str] = _ADDITION_STORIES) -> Task:
    """A one-step story, which a 135M model solves often enough to learn from."""
    a, b = rng.randint(2, 40), rng.randint(2, 20)
    story = rng.choice(stories).format(
        name=rng.choice(_NAMES), things=rng.choice(_BELONGINGS), a=a, b=b
    )
    return Task(story, answer=str(a + b))


def _draw_calculation(rng: random.Random) -> Task:
    """A word problem whose numbers are too large to work out without the tool."""
    a, b, c = rng.randint(10_000, 99_999), rng.randint(1_000, 9_999), rng.randint(112, 989)
    words = {"place": rng.choice(_PLACES), "things": rng.choice(_GOODS)}
    story, expression = (
        text.format(a=a, b=b, c=c, bc=b * c, **words) for text in rng.choice(_CALCULATOR_STORIES)
    )
    return Task(story, answer=str(evaluate(expression)), info={"expression": expression})


def _solve_with_calculator(task: Task) -> list[ToolCall]:
    return [ToolCall("calculator", {"expression": task.info["expression"]})]


def _draw_countdown(rng: random.Random) -> Task:
    """Reach a target from four numbers. That takes a search, so a 7B model has room to improve."""
    while True:
        # Sorted, or one puzzle could be both trained on and held out, in two orders.
        numbers = sorted(rng.randint(2, 50) for _ in range(4))
        shape = rng.choice(["({} {} {}) {} {} {} {}", "{} {} {} {} ({} {} {})"])
        a, b, c, d = rng.sample(numbers, 4)
        first, second, third = rng.choices("+-*", weights=[3, 3, 1], k=3)
        solution = shape.format(a, first, b, second, c, third, d)
        target = int(evaluate(solution))
        if 10 <= target <= 200:
            break
    return Task(
        f"Use each of the numbers {', '.join(map(str, numbers))} exactly once, with +, -, *, / "
        f"and brackets, to make {target}. Work it out briefly, then give only the expression "
        "between <answer> and </answer>.",
        answer=solution,
        info={"numbers": numbers, "target": target},
    )


@reward(name="correctness")
def _score_countdown(rollout: Rollout) -> Score:
    """1 for any expression that uses each number once and equals the target, else 0."""
    info = rollout.task.info  # from a CSV, its cells are text
    numbers, target = _NUMBER.findall(str(info["numbers"])), Fraction(str(info["target"]))
    found = final_answer(rollout.text)
    if found.hedged:
        return Score(0, "gives more than one answer")
    sides = found.text.removesuffix(".").split("=")
    expression = max(sides, key=lambda side: len(_NUMBER.findall(side)))
    try:
        value = evaluate(expression)
    except ValueError as error:
        return Score(0, f"no expression to check: {error}")
    if sorted(_NUMBER.findall(expression)) != sorted(numbers):
        return Score(0, "does not use each number exactly once")
    if value != target:
        return Score(0, f"makes {value}, not {target}")
    return Score(1, f"makes {target}")


def _draw_letters(rng: random.Random) -> Task:
    """Count a letter in a few words. Models see tokens, so they fail until they spell them out."""
    phrase = " ".join(rng.sample(_WORDS, rng.randint(2, 3)))
    letter = rng.choice(phrase.replace(" ", ""))
    return Task(
        f'How many times does the letter "{letter}" appear in "{phrase}"? '
        'Count word by word, then end with "Answer:" and the number.',
        answer=str(phrase.count(letter)),
    )


@dataclass(frozen=True)
class BuiltInTask:
    make_draw: Callable[[DataSettings], Draw]
    rewards: Callable[[SandboxSettings], list[RewardSource]] = lambda _: ["correctness"]
    columns: frozenset[str] = frozenset()  # the columns that its rewards read
    env: str = "single_turn"
    solve: Callable[[Task], list[ToolCall]] | None = None  # the calls of a demonstration
    env_settings: EnvSettings = field(default_factory=EnvSettings)

    def env_with(self, settings: EnvSettings) -> EnvSettings:
        """The task's own env settings, overridden option by option by the user's."""
        own, given = self.env_settings, settings.model_dump(exclude_none=True)
        is_another_game = settings.options.get("id", own.options.get("id")) != own.options.get("id")
        options = settings.options if is_another_game else own.options | settings.options
        return own.model_copy(update={**given, "options": options})

    def generate(
        self, count: int, data: DataSettings, held_out: bool, map_of: MapOf | None = None
    ) -> list[Task]:
        """Distinct tasks. A question's hash decides if it is held out, whatever the seed.

        In a game whose seeds repeat the same maps, the map counts as the question.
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
                # Hold out half, as a fifth of a small lake's maps would be too few to evaluate on.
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


class _Catalogue(dict[str, BuiltInTask]):
    """It lists our own tasks, and also has reasoning-gym:NAME for any NAME."""

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or str(name).startswith(reasoning_tasks.PREFIX)

    def __missing__(self, name: str) -> BuiltInTask:
        return _from_reasoning_gym(name.removeprefix(reasoning_tasks.PREFIX).strip())

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401


@functools.cache
def _from_reasoning_gym(name: str) -> BuiltInTask:
    return BuiltInTask(
        lambda _: reasoning_tasks.drawing(name),
        lambda sandbox: [reasoning_tasks.scorer(name, sandbox)],
        frozenset({"metadata"}),
    )


BUILT_IN_TASKS = _Catalogue(
    {
        "addition": BuiltInTask(lambda _: _draw_addition),
        "calculator": BuiltInTask(
            lambda _: _draw_calculation, env="calculator", solve=_solve_with_calculator
        ),
        "countdown": BuiltInTask(
            lambda _: _draw_countdown,
            lambda _: [_score_countdown],
            frozenset({"numbers", "target"}),
        ),
        "frozenlake": _game(6, 4, id=RANDOM_LAKE, kwargs={"size": 3}, invalid_penalty=0.1),
        "letters": BuiltInTask(lambda _: _draw_letters),
        "seeds": BuiltInTask(lambda _: _only_a_seed),
        "sql": BuiltInTask(sql.Questions, env="sql", solve=sql.solve),
        "sums": BuiltInTask(lambda _: lambda rng: _draw_addition(rng, _MISLEADING_STORIES)),
        "tetris": _game(
            14, 8, id="ArtUnsloth/Tetris-v0", kwargs={"actions": "experts"}, invalid_penalty=0.1
        ),
    }
)
