"""GRPO on several GPUs, under `torchrun` or `accelerate launch`.

The first process runs the loop, and hands the others whole groups to play and to learn from. Only
it has an optimizer, a run folder and a say in what comes next. So the others cannot fall out of
step with it, and a checkpoint does not depend on how many there are.
"""

import logging
import traceback
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from art_unsloth.backends.guard import guard_sampler
from art_unsloth.backends.launch import Launch
from art_unsloth.config import Config
from art_unsloth.errors import ExplainedError, InputError, RunError, describe
from art_unsloth.rewards.building import closing_models, judge_of
from art_unsloth.rewards.scoring import Groups
from art_unsloth.rollout.episodes import play
from art_unsloth.training import grpo
from art_unsloth.training.failures import explaining_failures
from art_unsloth.training.job import Job
from art_unsloth.training.lifecycle import RunSetup
from art_unsloth.training.policy import Policy
from art_unsloth.training.resume import tasks_digest
from art_unsloth.training.run import Run, RunResult, load_model
from art_unsloth.training.terminal import StopRequests
from art_unsloth.types import Kind, Sampler, Task

if TYPE_CHECKING:  # these import torch, which has to come after Unsloth
    import torch

    from art_unsloth.backends.launch import Link
    from art_unsloth.backends.trainer import Batch, EpisodeTrainer


def join_launch(config: Config, kind: Kind) -> Launch:
    """Refuses what cannot work, and picks this process's GPU."""
    launch = Launch.current()
    if launch.sharding:
        cause = f"The launch asks for {launch.sharding}, and each process needs the whole model."
        raise InputError(cause, "Launch with torchrun, or with `accelerate launch --multi_gpu`.")
    if launch.processes > 1:
        if kind != "grpo":
            launch.require_alone(kind)
        if config.grpo.vllm_mode == "server":
            cause = "Several training processes cannot share one sampling server."
            fix = "Set it to colocate, or start one trainer with plain python."
            raise InputError(cause, fix, "grpo.vllm_mode")
        launch.claim_gpu(config.model)
    return launch


def across(job: Job, launch: Launch) -> Job:
    """The batch settings are for each process, as in TRL."""
    config = job.config.model_copy(deep=True)
    config.grpo.gradient_accumulation_steps *= launch.processes
    return replace(job, config=config, processes=launch.processes)


def lead(job: Job, setup: RunSetup, launch: Launch) -> RunResult:
    """The first process's part."""
    with ExitStack() as cleanup:
        links: list[Link] = []

        def make_policy(run: Run) -> Policy:
            with run.stop.safe_to_interrupt():
                links.append(_connect(launch, cleanup))
            return DistributedPolicy(run, links[0])

        result = grpo.train(job, setup, make_policy)
        for rank in links[0].others:
            links[0].send(rank, result)
        return result


def _connect(launch: Launch, cleanup: ExitStack) -> "Link":
    from art_unsloth.backends.launch import Link

    cleanup.callback((link := Link(launch)).close)
    return link


@dataclass(frozen=True)
class _Share:
    """The groups that one process plays."""

    tasks: list[int | Task]  # by their place in the job if they can, as columns may hold any object
    first_group: int
    seed: int
    step: int

    def play(self, job: Job, sampler: Sampler, seconds: defaultdict[str, float] | None) -> Groups:
        tasks = [job.tasks[each] if isinstance(each, int) else each for each in self.tasks]
        size = job.config.grpo.num_generations
        sampling, first = job.sampling(), self.first_group * size
        return play(
            tasks, size, job.episode, sampler, sampling, self.seed, self.step, seconds, first
        )


class DistributedPolicy(Policy):
    def __init__(self, run: Run, link: "Link") -> None:
        super().__init__(run)
        self._link, self._model = link, run.backend.model
        self._places = {id(task): place for place, task in enumerate(run.job.tasks)}
        self._sent_at: int | None = None  # the step whose adapter the others have

    def make_trainer(self) -> "EpisodeTrainer":
        """The others take their KL reference from the same adapter."""
        for rank in self._link.others:
            if self._link.receive(rank) != _identity(self.job):
                cause = f"Process {rank} has other settings or tasks than the first."
                raise InputError(cause, "Give every machine the same command and files.")
        self._link.spread_adapter(self._model)
        return super().make_trainer()

    def play(
        self, tasks: Sequence[Task], seed: int, step: int, seconds: defaultdict[str, float]
    ) -> Groups:
        """The same groups as one process would play."""
        places, count = [self._places.get(id(task), task) for task in tasks], self.job.processes
        size = -(-len(tasks) // count)
        own, *rest = (_Share(places[n * size :][:size], n * size, seed, step) for n in range(count))
        self._send(rest, step)
        groups = own.play(self.job, self.sampler, seconds)
        for theirs, counts, failures in self._results():
            groups += theirs
            if judge := judge_of(self.job.rewards):
                judge.counts += counts
                if failures[0] > judge.failures_in_a_row:
                    judge.failures_in_a_row, judge.last_failure = failures
        return [[replace(r, task=t) for r in g] for t, g in zip(tasks, groups, strict=True)]

    def _step(self, batch: Groups) -> dict[str, float]:
        return self.trainer.update(batch, self._backward)

    def _backward(self, batch: "Batch") -> "torch.Tensor":
        """Live groups are dealt out afresh, so no process idles because its own were dead."""
        hands = _deal(batch.groups or [], self.job.processes)
        own, *rest = (batch if batch.groups is None else replace(batch, groups=x) for x in hands)
        with self.run.interruptible():  # so that the run is saved if another process fails
            self._send(rest, batch.step)
            loss = self.trainer.backward(own)
            for their_loss, measured in self._results():
                loss += their_loss
                for name, values in measured.items():
                    self.trainer.measured[name] += values
            self._link.sum_gradients(self._model)
        return loss

    def _send(self, orders: Sequence["_Share | Batch"], step: int) -> None:
        is_stale, self._sent_at = self._sent_at != step, step
        for rank, order in zip(self._link.others, orders, strict=True):
            self._link.send(rank, (order, is_stale))
        if is_stale:
            self._link.spread_adapter(self._model)

    def _results(self) -> list[Any]:
        results = [self._link.receive(rank) for rank in self._link.others]
        if failure := next((each for each in results if isinstance(each, Exception)), None):
            raise failure
        return results


def follow(job: Job, launch: Launch) -> RunResult:
    """Any other process's part: it does as it is told, until the first one sends its result."""
    logging.getLogger("art_unsloth").setLevel(logging.WARNING)
    with ExitStack() as cleanup, closing_models(job.rewards):
        backend = load_model(job, cleanup)
        link, model = _connect(launch, cleanup), backend.model
        link.send(0, _identity(job))
        link.spread_adapter(model)
        trainer = backend.make_trainer(job.config)
        guard_sampler(backend.sampler, trainer, job.check_prompt())
        # The launcher passes Ctrl-C on to all, and the first may need us to end its step.
        with (stop := StopRequests(is_quiet=True)).listening(), trainer.running():
            try:
                while isinstance(message := link.receive(0), tuple):
                    order, is_stale = message
                    if is_stale:
                        link.spread_adapter(model)
                    link.send(0, result := _carry_out(order, job, backend.sampler, trainer))
                    if not isinstance(order, _Share) and not isinstance(result, Exception):
                        link.sum_gradients(model)
                        model.zero_grad()
            except RunError:
                if stop.requested:
                    raise KeyboardInterrupt from None
                raise
        return message


def _carry_out(
    order: "_Share | Batch", job: Job, sampler: Sampler, trainer: "EpisodeTrainer"
) -> Any:
    """A failure goes to the first process, which saves the run and reports it."""
    try:
        with explaining_failures(job.config):
            if not isinstance(order, _Share):
                trainer.measured.clear()
                return float(trainer.backward(order)), dict(trainer.measured)
            judge = judge_of(job.rewards)
            counted = judge.counts.copy() if judge else Counter[str]()
            with sampler.session():
                groups = _without_tasks(order.play(job, sampler, None))
            if judge is None:
                return groups, counted, (0, "")
            return groups, judge.counts - counted, (judge.failures_in_a_row, judge.last_failure)
    except ExplainedError as error:
        return error
    except Exception as error:
        traceback.print_exc()
        return RunError(f"Another process failed: {describe(error)}", "Fix that, and resume.")


def _identity(job: Job) -> object:
    """What every process has to agree on. Paths may differ between machines."""
    config = job.config
    rewards = [(reward.name, reward.weight) for reward in job.rewards]
    model = Path(config.model.name).name, config.model.load_in_4bit
    episodes = job.env.max_turns, config.env.max_reply_length, len(job.env.tools)
    return tasks_digest(job), config.grpo, config.lora, model, episodes, rewards


def _without_tasks(groups: Groups) -> Groups:
    return [[replace(rollout, task=Task([])) for rollout in group] for group in groups]


def _deal(groups: Groups, count: int) -> list[Groups]:
    """The longest first, each to whoever has the fewest tokens so far."""

    def tokens(some: Groups) -> int:
        return sum(len(r.prompt_ids) + r.completion_tokens for group in some for r in group)

    hands: list[Groups] = [[] for _ in range(count)]
    for group in sorted(_without_tasks(groups), key=lambda group: -tokens([group])):
        min(hands, key=tokens).append(group)
    return hands
