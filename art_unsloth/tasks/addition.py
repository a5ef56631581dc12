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


def draw(rng: random.Random) -> Task:
    a, b = rng.randint(2, 40), rng.randint(2, 20)
    story = rng.choice(_STORIES).format(
        name=rng.choice(_NAMES), things=rng.choice(_THINGS), a=a, b=b
    )
    return Task(story, answer=str(a + b))
