"""Which tasks a step plays."""

import json
import random
from collections.abc import Mapping, Sequence
from pathlib import Path

from art_unsloth.training.job import Job
from art_unsloth.types import Task, derive_seed

_STATE_FILE = "schedule.json"
_SHARE_REPLAYED = 0.5
_CHANCE_OF_PASSING_OVER = 0.8  # never 1: a task that was too hard may come within reach
# Until this many tasks wait their turn, none is replayed: a few would be learned by heart.
_LEAST_WAITING = 8
_LEAST_WEIGHTED_EPOCH = 100  # so that rounding leaves the shares as they were asked


class TaskQueue:
    """An endless queue: every task once, in a new order each time round.

    What `take` hands out counts only from `commit`, so a step that is broken off leaves no trace.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        seed: int,
        curriculum: bool = False,
        weights: Mapping[str, float] | None = None,
    ) -> None:
        """`weights` are the shares of the tasks' sources."""
        self._sources: dict[str, list[int]] = {}
        for index, task in enumerate(tasks if weights else ()):
            self._sources.setdefault(task.source, []).append(index)
        shares = {source: (weights or {}).get(source, 1) for source in self._sources}
        a_share = max(len(tasks), _LEAST_WEIGHTED_EPOCH) / (sum(shares.values()) or 1)
        self._quotas = {source: max(1, round(a_share * x)) for source, x in shares.items()}
        self._tasks, self._seed, self._curriculum = tasks, seed, curriculum
        self._epoch = -1
        self._order: list[int] = []
        self._position = self._committed = self._commits = 0
        self._promising: dict[int, None] = {}  # by how long they have waited
        self._dead: set[int] = set()
        self._taken: list[int] = []
        self.hint_share = 0.75  # of a solution, for a task that is played again with a hint

    @classmethod
    def of(cls, job: Job) -> "TaskQueue":
        weights = {x.name: x.weight for x in job.config.data.sources if x.weight}
        return cls(job.queued_tasks, job.config.grpo.seed, job.config.grpo.curriculum, weights)

    def take(self, count: int) -> list[Task]:
        for _ in range(count):
            self._taken.append(self._next())
        return [self._tasks[index] for index in self._taken[len(self._taken) - count :]]

    def commit(self, were_dead: Sequence[bool]) -> None:
        """For each task that was taken since the last commit, in order."""
        for index, was_dead in zip(self._taken, were_dead, strict=True) if self._curriculum else ():
            self._promising.pop(index, None)
            if was_dead:
                self._dead.add(index)
            else:
                self._dead.discard(index)
                self._promising[index] = None
        self._taken, self._committed, self._commits = [], self._position, self._commits + 1

    def save(self, checkpoint: Path) -> None:
        state = {
            "position": self._committed,
            "commits": self._commits,
            "promising": [*self._promising],
            "dead": [*self._dead],
            "hint_share": self.hint_share,
        }
        (checkpoint / _STATE_FILE).write_text(json.dumps(state))

    def load(self, checkpoint: Path) -> None:
        state = json.loads((checkpoint / _STATE_FILE).read_text())
        self._position = self._committed = state["position"]
        self._commits, self.hint_share = state["commits"], state.get("hint_share", self.hint_share)
        self._promising, self._dead = dict.fromkeys(state["promising"]), set(state["dead"])

    def _next(self) -> int:
        if not self._curriculum:
            return self._in_order()
        rng = random.Random(derive_seed(self._seed, self._commits, len(self._taken)))
        if len(self._promising) >= _LEAST_WAITING and rng.random() < _SHARE_REPLAYED:
            waiting = next((index for index in self._promising if index not in self._taken), None)
            if waiting is not None:
                return waiting
        while (index := self._in_order()) in self._dead and rng.random() < _CHANCE_OF_PASSING_OVER:
            pass
        return index

    def _in_order(self) -> int:
        epoch, place = divmod(self._position, sum(self._quotas.values()) or len(self._tasks))
        self._position += 1
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._weighted(epoch) or list(range(len(self._tasks)))
            random.Random(derive_seed(self._seed, "order", epoch)).shuffle(self._order)
        return self._order[place]

    def _weighted(self, epoch: int) -> list[int]:
        """Each source goes on from where the last epoch left it, and starts again at its end."""
        order = []
        for source, quota in self._quotas.items():
            own = random.Random(self._seed).sample(
                self._sources[source], len(self._sources[source])
            )
            order += [own[place % len(own)] for place in range(epoch * quota, (epoch + 1) * quota)]
        return order
