"""One-step addition stories, which a 135M model solves often enough to learn from."""

import random

from art_unsloth.types import Task

_NAMES = ["Ana", "Ben", "Chloe", "Dev", "Emma", "Finn", "Grace", "Hugo", "Ivy", "Jack", "Lena"]
_THINGS = ["apples", "books", "coins", "cards", "marbles", "pencils", "shells", "stamps"]
_STORIES = [
    "{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?",
    "{name} has {a} {things} and finds {b} more. How many {things} does {name} have now?",
    "{name} has {a} {things}. A friend gives {name} {b} more. How many {things} is that in total?",
    "There are {a} {things} in one box and {b} in another. How many {things} are there in total?",
]
# Words such as "lost" and "fewer" lead a small model to subtract, so it has more to learn here.
MISLEADING_STORIES = [
    *_STORIES[2:],
    "{name} gives away {b} {things} and has {a} left. How many {things} did {name} have at first?",
    "{name} has {a} {things}. Sam has {b} more than {name}. How many {things} does Sam have?",
    "{name} has {a} {things}, which is {b} fewer than Sam has. How many {things} does Sam have?",
    "{name} sold {a} {things} on Monday and {b} on Tuesday. How many {things} did {name} sell?",
    "{name} lost {a} {things} and then lost {b} more. How many {things} did {name} lose?",
    "After using {b} {things}, {name} still has {a}. How many {things} did {name} start with?",
]


def draw(rng: random.Random, stories: list[str] = _STORIES) -> Task:
    a, b = rng.randint(2, 40), rng.randint(2, 20)
    story = rng.choice(stories).format(
        name=rng.choice(_NAMES), things=rng.choice(_THINGS), a=a, b=b
    )
    return Task(story, answer=str(a + b))
