"""A GRPO run, from top to bottom. docs/architecture.md follows one of its steps."""

import time
from collections import defaultdict
from collections.abc import Callable

from art_unsloth.rewards.scoring import Groups, assign_advantages, is_dead
from art_unsloth.training.evaluation.results import evaluate_step, finish, renew_baseline
from art_unsloth.training.evaluation.validation import validate_if_due
from art_unsloth.training.job import Job
from art_unsloth.training.lifecycle import RunSetup, open_run
from art_unsloth.training.metrics import rollout_metrics
from art_unsloth.training.monitor import Monitor
from art_unsloth.training.policy import Policy
from art_unsloth.training.rescue.hints import faded, hint_metrics, hinted_tasks
from art_unsloth.training.rescue.stages import has_more_to_gain, plan_rescue
from art_unsloth.training.run import Run, RunResult
from art_unsloth.training.sft import warm_start
from art_unsloth.training.task_queue import TaskQueue
from art_unsloth.types import Rollout, Task, derive_seed

_SHOW_A_ROLLOUT_EVERY = 10  # steps


def train(job: Job, setup: RunSetup, make_policy: Callable[[Run], Policy] = Policy) -> RunResult:
    """Several GPUs run this same loop, with a policy that shares out its work."""
    with open_run(job, setup) as run:  # the lock, the logs, the model, Ctrl-C and the final status
        take_steps(run, make_policy)
        finish(run)  # the gain, what was forgotten, and the final adapter
    return run.result


def take_steps(
    run: Run, make_policy: Callable[[Run], Policy] = Policy, until: int | None = None
) -> None:
    """From the run's last checkpoint to its end, or only to the step `until`."""
    policy = make_policy(run)
    plan_rescue(run)  # if the tasks are too hard for GRPO alone
    warm_start(run)  # from model.adapter, sft.data or that rescue
    renew_baseline(run)  # on a resume, as the rewards may have been edited

    job, grpo = run.job, run.job.config.grpo
    queue = TaskQueue.of(job)
    run.restore(policy.make_trainer(), grpo.max_steps, queue, grpo.num_iterations)
    policy.check_sampler()
    if not has_more_to_gain(run):
        run.end_early("nearly all groups were dead after the warm start")
    validate_if_due(run)
    monitor = Monitor(run)
    if run.step == 0 or run.is_due(job.config.eval.every):
        _evaluate(run, monitor)
    if job.is_rescued and run.step == 0:  # the warm start may have used up the time
        run.end_if_out_of_time({})

    groups: Groups = []
    with run.training():
        for step in run.steps_left(until):
            began, seconds = time.perf_counter(), defaultdict[str, float](float)
            # With num_iterations above 1, several steps learn from the same rollouts.
            is_new_batch = not groups or (step - 1) % grpo.num_iterations == 0
            if is_new_batch:
                with run.interruptible(), policy.sampling():
                    groups, hinted = _play_groups(run, policy, queue, monitor, seconds)
                batch = _batch_of(groups + hinted, job)
            played = time.perf_counter()

            metrics = policy.update(batch)

            metrics |= rollout_metrics(groups, job.metric) | monitor.judge_metrics()
            metrics |= hint_metrics(hinted, queue.hint_share) if job.has_hints else {}
            new = groups + hinted if is_new_batch else []
            metrics |= _times(new, began, played, seconds["rewards"])
            if is_new_batch:
                run.folder.log_rollouts(step, new)
                queue.commit([_is_settled(group, job.metric) for group in groups])
                queue.hint_share = faded(queue.hint_share, hinted, job.metric)
            run.record(step, metrics | {"groups": len(groups)})
            if step == 1 or run.is_due(_SHOW_A_ROLLOUT_EVERY):
                run.show_rollouts(groups)
            monitor.after_step(metrics, groups)
            validate_if_due(run)
            if run.is_due(grpo.save_steps) or step == until:
                run.save()
            if run.is_due(job.config.eval.every):
                _evaluate(run, monitor)


def _play_groups(
    run: Run, policy: Policy, queue: TaskQueue, monitor: Monitor, seconds: defaultdict[str, float]
) -> tuple[Groups, Groups]:
    """A step's groups, and those that were played again with a hint.

    A group is dead if its rollouts all score the same. Refill rounds play other tasks for those.
    """

    def play(tasks: list[Task], attempt: object) -> Groups:
        seed = derive_seed(grpo.seed, "train", run.step, attempt)
        played = policy.play(tasks, seed, run.step, seconds) if tasks else []
        monitor.check_scores(played)
        return played

    grpo, groups = run.job.config.grpo, list[list[Rollout]]()
    for attempt in range(1 + grpo.refill_rounds):
        missing = grpo.groups_per_step - sum(not is_dead(group) for group in groups)
        groups += play(queue.take(missing), attempt)
    failed = hinted_tasks(run.job, groups, queue.hint_share) if run.job.has_hints else []
    return groups, play(failed[: grpo.groups_per_step], "hints")


def _batch_of(groups: Groups, job: Job) -> Groups:
    """The groups to learn from, with their advantages. Dead ones only fill the places left."""
    size = job.config.grpo.groups_per_step
    batch = sorted(groups, key=is_dead)[:size] if len(groups) > size else groups
    assign_advantages(batch, job.config.grpo.scale_rewards)
    return batch


def _times(new: Groups, began: float, played: float, rewards: float) -> dict[str, float]:
    now, sampling = time.perf_counter(), played - began - rewards if new else 0.0
    tokens = sum(rollout.sampled_tokens for group in new for rollout in group)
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
