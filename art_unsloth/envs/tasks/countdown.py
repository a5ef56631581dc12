"""Reaching a target from four numbers. It takes a search, so a 7B model has room to improve."""

import random
import re
from fractions import Fraction

from art_unsloth.envs.arithmetic import evaluate
from art_unsloth.rewards.answers.finding import final_answer
from art_unsloth.rewards.functions import reward
from art_unsloth.types import Rollout, Score, Task

_NUMBER = re.compile(r"[\d.]+")


def draw(rng: random.Random) -> Task:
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


@reward
def correctness(rollout: Rollout) -> Score:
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
