"""Keeping evaluation tasks out of training, and telling which tasks are copies of each other."""

import hashlib
import heapq
import random
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal, TypeVar, get_args

from art_unsloth.types import Task

T = TypeVar("T")
# What makes two tasks the same, from the coarsest to the finest. Behind one prompt an environment
# may hide many problems, which the columns or only the seed then tell apart.
Identity = Literal["prompt", "columns", "seed"]
IDENTITIES: tuple[Identity, ...] = get_args(Identity)

_TYPOGRAPHY = str.maketrans("‘’‚‛“”„‟−–‐‑", "''''\"\"\"\"----", "\u200b\u2060\ufeff\u00ad")
# A space counts between two words or numbers, and in "1, 234". Beside any other sign it does not.
_IDLE_SPACE = re.compile(r"(?<!\w) (?!\d)|(?<!\w)(?<!\d[.,]) | (?!\w)")
_FINAL_MARK = re.compile(r"[?？。]{1,3}$|(?<!\.)\.$")  # "5!" and "0.33..." mean something


def plain_text(text: str) -> str:
    """Without the differences that leave a question the same: case, spacing and typography."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_TYPOGRAPHY)
    return _FINAL_MARK.sub("", _IDLE_SPACE.sub("", " ".join(text.casefold().split())))


@dataclass(frozen=True)
class Split:
    """How tasks are sampled and held out. `seen` are the digests of what a model has trained on."""

    seed: int = 0
    identity: Identity = "prompt"
    seen: Collection[str] = ()

    def key(self, task: Task) -> Hashable:
        """Equal for copies of a task, whatever their system messages."""
        turns = (m for m in task.prompt if m["role"] != "system")
        prompt = tuple((m["role"], self._text(m["content"])) for m in turns)
        if self.identity == "prompt":
            return prompt
        columns = prompt, self._frozen(task.info), self._frozen(task.answer)
        return columns if self.identity == "columns" else (columns, task.seed)

    def digest(self, task: Task) -> str:
        """The key as text that is the same in every process, and does not hold the task's words."""
        return _digest(self.key(task))

    def sample(self, items: Iterable[T], size: int | None) -> list[T]:
        """From all of them, and in their order, as a file may be sorted by its label."""
        if size is None:
            return list(items)
        draw = random.Random(self.seed).random
        drawn = heapq.nsmallest(size, ((draw(), place, x) for place, x in enumerate(items)))
        return [item for _, _, item in sorted(drawn, key=lambda each: each[1])]

    def hold_out(self, tasks: Sequence[Task], size: int) -> tuple[list[Task], list[Task]]:
        """Training and evaluation tasks, both in their given order.

        At most `size` distinct tasks and a fifth of the rows are held out, each with its copies.
        """
        keys, were_seen = [self.key(task) for task in tasks], self.were_seen(tasks)
        counts, held = Counter(task.source for task in tasks), set[Hashable]()
        for done, source in enumerate(sorted(counts, key=counts.__getitem__)):
            # Each source gets an even share, and a small one leaves the rest to the larger.
            own = [place for place, task in enumerate(tasks) if task.source == source]
            share = (size - len(held)) // (len(counts) - done)
            held |= self._choose(
                [keys[i] for i in own], [were_seen[i] for i in own], share, len(own) // 5
            )
        training = [task for task, key in zip(tasks, keys, strict=True) if key not in held]
        return training, self._once(t for t, key in zip(tasks, keys, strict=True) if key in held)

    def pick(self, tasks: Sequence[Task], size: int) -> list[Task]:
        """Up to `size` distinct ones of tasks that are all meant for evaluation."""
        keys = [self.key(task) for task in tasks]
        held = self._choose(keys, self.were_seen(tasks), size, rows=len(tasks))
        return self._once(task for task, key in zip(tasks, keys, strict=True) if key in held)

    def without(self, tasks: Sequence[Task], others: Iterable[Task]) -> list[Task]:
        """Those that are no copy of one of the `others`."""
        barred = set(map(self.key, others))
        return [task for task in tasks if self.key(task) not in barred]

    def were_seen(self, tasks: Sequence[Task]) -> list[bool]:
        """An earlier run may have told its tasks apart in another way, so every way is tried."""
        if not self.seen:
            return [False] * len(tasks)
        ways = [kind(identity=each) for kind in (Split, FirstSplit) for each in IDENTITIES]
        # A prompt that all the tasks share gives none of them away.
        ways = [
            way
            for way in ways
            if way.identity == self.identity or any(way.key(t) != way.key(tasks[0]) for t in tasks)
        ]
        return [any(way.digest(task) in self.seen for way in ways) for task in tasks]

    def _choose(
        self, keys: list[Hashable], were_seen: list[bool], size: int, rows: int
    ) -> set[Hashable]:
        """By each task's own hash, so that it keeps its side when the file is sorted or grows."""
        copies, chosen = Counter(keys), set[Hashable]()
        barred = {key for key, was_seen in zip(keys, were_seen, strict=True) if was_seen}
        free = copies.keys() - barred if size else ()
        for key in sorted(free, key=lambda key: _digest((self.seed, key))):
            if len(chosen) < size and copies[key] <= rows:
                chosen.add(key)
                rows -= copies[key]
        return chosen

    def _once(self, tasks: Iterable[Task]) -> list[Task]:
        """A copy is only played if another system message or answer may give another score."""
        distinct: dict[Hashable, Task] = {}
        for task in tasks:
            system = [m["content"] for m in task.prompt if m["role"] == "system"]
            distinct.setdefault((self.key(task), self._frozen([system, task.answer])), task)
        return list(distinct.values())

    def _frozen(self, value: object) -> Hashable:
        if isinstance(value, dict):
            return frozenset((name, self._frozen(item)) for name, item in value.items())
        if isinstance(value, list | tuple):
            return tuple(map(self._frozen, value))
        # As text, a CSV's "7" equals a JSON file's 7, and NaN equals itself.
        return self._text(str(value))

    def _text(self, text: str) -> str:
        return plain_text(text)


class FirstSplit(Split):
    """That of runs in format 1, which can only be continued on the tasks that they began with."""

    def sample(self, items: Iterable[T], size: int | None) -> list[T]:
        return list(islice(items, size))

    def pick(self, tasks: Sequence[Task], size: int) -> list[Task]:
        return list(tasks[:size])

    def _choose(
        self, keys: list[Hashable], were_seen: list[bool], size: int, rows: int
    ) -> set[Hashable]:
        groups, rows, chosen = list(Counter(keys).items()), min(size, rows), set()
        random.Random(self.seed).shuffle(groups)
        for key, count in groups:
            if count <= rows:
                chosen.add(key)
                rows -= count
        return chosen

    def _once(self, tasks: Iterable[Task]) -> list[Task]:
        return list(tasks)

    def _text(self, text: str) -> str:
        return unicodedata.normalize("NFC", text).replace("\u00a0", " ").strip()


def _digest(key: Hashable) -> str:
    return hashlib.sha256(_written(key).encode()).hexdigest()[:16]


def _written(key: Hashable) -> str:
    """The same in every process, which a set's order is not."""
    if isinstance(key, frozenset):
        return f"{{{','.join(sorted(map(_written, key)))}}}"
    return f"({','.join(map(_written, key))})" if isinstance(key, tuple) else ascii(key)
