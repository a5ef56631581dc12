"""Keeping evaluation tasks out of training."""

import random
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from art_unsloth.types import Task

TaskKey = Callable[[Task], Hashable]


def hold_out(
    tasks: Sequence[Task], size: int, seed: int, key: TaskKey
) -> tuple[list[Task], list[Task]]:
    """Training and evaluation tasks, both in their given order.

    At most `size` and at most a fifth are held out. Tasks with equal keys stay together, so
    there may be fewer, or none.
    """
    room = min(size, len(tasks) // 5)
    if room <= 0:
        return list(tasks), []
    keys = [key(task) for task in tasks]
    groups = list(Counter(keys).items())
    random.Random(seed).shuffle(groups)
    held = set()
    for group, count in groups:
        if count <= room:
            held.add(group)
            room -= count
    train: list[Task] = []
    evaluation: list[Task] = []
    for task, group in zip(tasks, keys, strict=True):
        (evaluation if group in held else train).append(task)
    return train, evaluation


def drop_overlap(train: Sequence[Task], evaluation: Sequence[Task], key: TaskKey) -> list[Task]:
    """The training tasks that are not also evaluation tasks."""
    held = {key(task) for task in evaluation}
    return [task for task in train if key(task) not in held]


def prompt_key(task: Task) -> Hashable:
    """Equal for tasks that ask the same, whatever their system messages."""
    return tuple((m["role"], _as_seen(m["content"])) for m in task.prompt if m["role"] != "system")


def episode_key(task: Task) -> Hashable:
    """For environments where equal prompts hide different problems."""
    return prompt_key(task), _frozen(task.info), _frozen(task.answer)


def seeded_key(task: Task) -> Hashable:
    """For environments that make the whole problem from the seed."""
    return episode_key(task), task.seed


TASK_KEYS = (prompt_key, episode_key, seeded_key)


def _frozen(value: object) -> Hashable:
    if isinstance(value, dict):
        return frozenset((name, _frozen(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    # As text, a CSV's "7" equals a JSON file's 7, and NaN equals itself.
    return _as_seen(str(value))


def _as_seen(text: str) -> str:
    """Copies of a task differ in ways that no reader sees: split accents, no-break spaces."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ").strip()
