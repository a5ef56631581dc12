"""GRPO over several processes. The first runs the loop, and hands the others whole groups.

Only it has an optimizer, a run folder and a say in what comes next. So the others cannot fall out
of step with it, and a checkpoint does not depend on how many there are.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from art_unsloth.backends.link import Link
from art_unsloth.backends.loading import Backend
from art_unsloth.backends.trainer import EpisodeTrainer, Work
from art_unsloth.errors import InputError
from art_unsloth.rewards.building import judge_of
from art_unsloth.rollout.episodes import play
from art_unsloth.training.digests import tasks_digest
from art_unsloth.training.job import Job
from art_unsloth.types import Rollout, Sampler, Task

Groups = list[list[Rollout]]


@dataclass(frozen=True)
class Play:
    tasks: list[int]  # by their place in the job, as their columns may hold any object
    first_group: int
    seed: int
    step: int

    def run(self, job: Job, sampler: Sampler, seconds: defaultdict[str, float] | None) -> Groups:
        tasks, size = [job.tasks[i] for i in self.tasks], job.config.grpo.num_generations
        sampling, first = job.sampling(), self.first_group * size
        return play(tasks, size, job.rules, sampler, sampling, self.seed, self.step, seconds, first)


@dataclass(frozen=True)
class Played:
    groups: Groups
    judge_counts: Counter[str]
    judge_failures: tuple[int, str]  # how many in a row, and the last


class Team:
    """Made beside the trainer, as the others take their KL reference from the adapter as it is."""

    def __init__(self, link: Link, job: Job, backend: Backend, trainer: EpisodeTrainer) -> None:
        self._link, self._job, self._backend, self._trainer = link, job, backend, trainer
        self._places = {id(task): place for place, task in enumerate(job.tasks)}
        self._spread_at: int | None = None
        for rank in link.others:
            if link.receive(rank) != identity(job):
                cause = f"Process {rank} has other settings or tasks than the first."
                raise InputError(cause, "Give every machine the same command and files.")
        link.spread_adapter(backend.model)

    def play(
        self, tasks: Sequence[Task], seed: int, step: int, seconds: defaultdict[str, float]
    ) -> Groups:
        """The same groups as one process would play. Call it inside a session of the sampler."""
        places, count = [self._places[id(task)] for task in tasks], len(self._link.others) + 1
        size = -(-len(tasks) // count)
        own, *orders = (Play(places[n * size :][:size], n * size, seed, step) for n in range(count))
        self._send(orders, step)
        groups = own.run(self._job, self._backend.sampler, seconds)
        for played in self._results():
            groups += played.groups
            if judge := judge_of(self._job.rules.rewards):
                judge.counts += played.judge_counts
                if played.judge_failures[0] > judge.failures_in_a_row:
                    judge.failures_in_a_row, judge.last_failure = played.judge_failures
        return [[replace(r, task=t) for r in g] for t, g in zip(tasks, groups, strict=True)]

    def backward(self, work: Work) -> torch.Tensor:
        """Live groups are dealt out afresh, so no process idles because its own were dead."""
        hands = _deal(work.groups or [], len(self._link.others) + 1)
        own, *orders = (
            work if work.groups is None else replace(work, groups=hand) for hand in hands
        )
        self._send(orders, work.step)
        loss = self._trainer.backward(own)
        for their_loss, measured in self._results():
            loss += their_loss
            for name, values in measured.items():
                self._trainer.measured[name] += values
        self._link.sum_gradients(self._backend.model)
        return loss

    def _send(self, orders: Sequence[Play | Work], step: int) -> None:
        is_stale, self._spread_at = self._spread_at != step, step
        for rank, order in zip(self._link.others, orders, strict=True):
            self._link.send(rank, (order, is_stale))
        if is_stale:
            self._link.spread_adapter(self._backend.model)

    def _results(self) -> list[Any]:
        results = [self._link.receive(rank) for rank in self._link.others]
        if failure := next((each for each in results if isinstance(each, Exception)), None):
            raise failure
        return results


def identity(job: Job) -> object:
    """What every process has to agree on. Paths may differ between machines."""
    config, env = job.config, job.config.env
    rewards = [(reward.name, reward.weight) for reward in job.rules.rewards]
    model = Path(config.model.name).name, config.model.load_in_4bit
    episodes = job.rules.env.max_turns, env.max_reply_length, len(job.rules.env.tools)
    return tasks_digest(job), config.grpo, config.lora, model, episodes, rewards


def without_tasks(groups: Groups) -> Groups:
    return [[replace(rollout, task=Task([])) for rollout in group] for group in groups]


def _deal(groups: Groups, count: int) -> list[Groups]:
    """The longest first, each to whoever has the fewest tokens so far."""

    def tokens(some: Groups) -> int:
        return sum(len(r.prompt_ids) + len(r.completion_ids) for group in some for r in group)

    hands: list[Groups] = [[] for _ in range(count)]
    for group in sorted(without_tasks(groups), key=lambda group: -tokens([group])):
        min(hands, key=tokens).append(group)
    return hands
