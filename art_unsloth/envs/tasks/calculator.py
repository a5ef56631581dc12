"""Word problems whose numbers are too large to work out in the head."""

import random

from art_unsloth.envs.arithmetic import evaluate
from art_unsloth.types import Task, ToolCall

_PLACES = ["warehouse", "factory", "depot", "shop", "farm", "library", "market", "workshop"]
_THINGS = ["bolts", "books", "bottles", "bricks", "candles", "nails", "seeds", "tiles"]
_STORIES = [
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


def draw(rng: random.Random) -> Task:
    a, b, c = rng.randint(10_000, 99_999), rng.randint(1_000, 9_999), rng.randint(112, 989)
    words = {"place": rng.choice(_PLACES), "things": rng.choice(_THINGS)}
    story, expression = (
        text.format(a=a, b=b, c=c, bc=b * c, **words) for text in rng.choice(_STORIES)
    )
    return Task(story, answer=str(evaluate(expression)), info={"expression": expression})


def solve(task: Task) -> list[ToolCall]:
    return [ToolCall("calculator", {"expression": task.info["expression"]})]
