"""The generators and scorers of the reasoning-gym library."""

import ast
import functools
import math
import random
import re
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from art_unsloth.coding.sandbox import Sandbox
from art_unsloth.config.schema import SandboxSettings
from art_unsloth.errors import InputError, describe, suggest
from art_unsloth.extras import pip_install
from art_unsloth.rewards.answers.extraction import final_answer
from art_unsloth.rewards.functions import reward
from art_unsloth.thinking import after_thinking
from art_unsloth.types import Reward, Rollout, Score, Task

PREFIX = "reasoning-gym:"
_LIBRARIES = ("reasoning_gym", "numpy", "sympy")
_ASK = "Give your final answer between <answer> and </answer>."
_ANSWER = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
# This runs once, outside the sandbox, and sees no reply. Each reply is then scored in a fork.
_SET_UP = """
import os
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
import builtins, reasoning_gym
builtins.score_answer = reasoning_gym.create_dataset({name!r}, seed=0).score_answer
"""
_SCORE = "def score(answer, entry): return float(score_answer(answer, entry))"


@functools.cache
def _dataset(name: str) -> Any:
    if not find_spec("reasoning_gym"):
        fix = f"Run: {pip_install(['reasoning-gym'])}"
        raise InputError("These tasks need the reasoning-gym package.", fix)
    from reasoning_gym import factory

    if name not in (names := sorted(factory.DATASETS.keys() - {"composite"})):
        raise InputError(f"reasoning-gym has no task {name!r}.", suggest(name, names))
    return factory.create_dataset(name, seed=0)


def drawing(name: str) -> Callable[[random.Random], Task]:
    dataset = _dataset(name)

    def generate(seed: int) -> Any:
        try:
            return dataset[seed]  # most take the index for a seed
        except IndexError:  # the others prepare a list
            return type(dataset)(replace(dataset.config, seed=seed, size=1))[0]

    def draw(rng: random.Random) -> Task:
        try:
            entry = generate(rng.getrandbits(31))
        except Exception as error:
            cause = f"reasoning-gym cannot generate {name}: {describe(error)}"
            raise InputError(cause, "Choose another of its tasks.") from error
        # As text, so that the run can store it. JSON would lose the tuples that scorers compare.
        info = {"metadata": repr(_literal(entry["metadata"]))}
        return Task(f"{entry['question'].rstrip()}\n\n{_ASK}", entry["answer"], info)

    return draw


def _literal(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {_literal(key): _literal(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_literal, value))
    is_plain = type(value) in (str, int, bool, type(None)) or (
        type(value) is float and math.isfinite(value)
    )
    return value if is_plain else str(value)


def scorer(name: str, settings: SandboxSettings) -> Reward:
    """Some of the library's scorers call `eval` on the reply, so all run in the sandbox."""

    @functools.cache
    def sandbox() -> Sandbox:
        homes = {Path(x.origin).parents[1] for x in map(find_spec, _LIBRARIES) if x and x.origin}
        return Sandbox(settings, set_up=_SET_UP.format(name=name), libraries=sorted(homes))

    def correctness(rollout: Rollout) -> Score:
        task, marked = rollout.task, _ANSWER.findall(after_thinking(rollout.text))
        answer = (marked[-1] if marked else final_answer(rollout.text).text).strip()
        entry = {"question": task.question.removesuffix(f"\n\n{_ASK}"), "answer": task.answer}
        entry["metadata"] = ast.literal_eval(task.info["metadata"])
        (outcome,) = sandbox().call(_SCORE, "score", [(answer, entry)], settings.timeout)
        if outcome.status == "ok" and isinstance(outcome.value, float) and 0 <= outcome.value <= 1:
            return Score(outcome.value)
        return Score(0, f"the scorer could not read it: {outcome.error}")

    return reward(correctness)
