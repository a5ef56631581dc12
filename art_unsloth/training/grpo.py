"""A GRPO run, from top to bottom. docs/architecture.md follows one of its steps."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable

from art_unsloth.rewards.scoring import Groups, assign_advantages, is_dead
from art_unsloth.training.evaluation.results import evaluate_step, finish, renew_baseline
from art_unsloth.training.job import Job
from art_unsloth.training.lifecycle import RunSetup, open_run
from art_unsloth.training.metrics import rollout_metrics
from art_unsloth.training.monitor import Monitor
from art_unsloth.training.policy import Policy
from art_unsloth.training.run import Run, RunResult
from art_unsloth.training.sft import warm_start
from art_unsloth.training.task_queue import TaskQueue
from art_unsloth.types import Rollout, derive_seed

logger = logging.getLogger(__name__)

_SHOW_A_ROLLOUT_EVERY = 10  # steps


def train(job: Job, setup: RunSetup, make_policy: Callable[[Run], Policy] = Policy) -> RunResult:
    """Several GPUs run this same loop, with a policy that shares out its work."""
    grpo, evaluate_every = job.config.grpo, job.config.eval.every
    with open_run(job, setup) as run:  # the lock, the logs, the model, Ctrl-C and the final status
        policy = make_policy(run)
        warm_start(run)  # from model.adapter and sft.data, if they are set
        renew_baseline(run)  # on a resume, as the rewards may have been edited

        queue = TaskQueue.of(job)
        trainer = policy.make_trainer()
        run.restore(trainer, grpo.max_steps, queue, grpo.num_iterations)
        monitor = Monitor(run)
        policy.check_sampler()
        if run.step == 0 or run.is_due(evaluate_every):
            _evaluate(run, monitor)

        groups: Groups = []
        with run.training():
            for step in run.steps_left():
                began, seconds = time.perf_counter(), defaultdict[str, float](float)
                # With num_iterations above 1, several steps learn from the same rollouts.
                is_new_batch = not groups or (step - 1) % grpo.num_iterations == 0
                if is_new_batch:
                    with run.interruptible(), policy.sampling():
                        groups = _play_groups(policy, queue, monitor, job, step - 1, seconds)
                    batch = _batch_of(groups, job)
                played = time.perf_counter()

                metrics = policy.update(batch)

                metrics |= rollout_metrics(groups, job.metric) | monitor.judge_metrics()
                metrics |= _times(groups if is_new_batch else [], began, played, seconds["rewards"])
                if is_new_batch:
                    run.folder.log_rollouts(step, groups)
                    queue.commit([_is_settled(group, job.metric) for group in groups])
                run.record(step, metrics | {"groups": len(groups)})
                if step == 1 or run.is_due(_SHOW_A_ROLLOUT_EVERY):
                    run.show_rollouts(groups)
                monitor.after_step(metrics, groups)
                if run.is_due(grpo.save_steps):
                    run.save()
                if run.is_due(evaluate_every):
                    _evaluate(run, monitor)
        finish(run)
    return run.result


def _play_groups(
    policy: Policy,
    queue: TaskQueue,
    monitor: Monitor,
    job: Job,
    steps_taken: int,
    seconds: defaultdict[str, float],
) -> Groups:
    """A group is dead if its rollouts all score the same. Refill rounds play others for those."""
    grpo, groups = job.config.grpo, list[list[Rollout]]()
    for attempt in range(1 + grpo.refill_rounds):
        if missing := grpo.groups_per_step - sum(not is_dead(group) for group in groups):
            seed = derive_seed(grpo.seed, "train", steps_taken, attempt)
            played = policy.play(queue.take(missing), seed, steps_taken, seconds)
            monitor.check_scores(played)
            groups += played
    return groups


def _batch_of(groups: Groups, job: Job) -> Groups:
    """The groups to learn from, with their advantages. Dead ones only fill the places left."""
    grpo = job.config.grpo
    batch = sorted(groups, key=is_dead)[: grpo.groups_per_step] if grpo.refill_rounds else groups
    assign_advantages(batch, grpo.scale_rewards)
    return batch


def _times(new: Groups, began: float, played: float, rewards: float) -> dict[str, float]:
    now, sampling = time.perf_counter(), played - began - rewards if new else 0.0
    tokens = sum(sum(rollout.loss_mask) for group in new for rollout in group)
    return {
        "time/sampling": sampling,
        "time/rewards": rewards,
        "time/update": now - began - sampling - rewards,
        "step_time": now - began,
        **({"tokens_per_second": tokens / sampling} if new else {}),
    }


def _is_settled(group: list[Rollout], metric: str) -> bool:
    """Whether the task was always or never solved, even if a length reward kept its group alive."""
    return is_dead(group) or len({r.scores.get(metric, r.total) for r in group} - {None}) < 2


def _evaluate(run: Run, monitor: Monitor) -> None:
    if run.job.eval_tasks and not run.folder.is_outdated(run.step):
        evaluate_step(run)
        monitor.after_evaluation()
