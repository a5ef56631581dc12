"""The decisions of a rescue. Each is recorded in run.json, so that a resume takes the same way."""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, replace

from art_unsloth.errors import RunError
from art_unsloth.rewards.building import judge_of
from art_unsloth.rewards.scoring import Groups
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.episodes import play
from art_unsloth.thinking import split_thinking
from art_unsloth.training.alarms import judge_down
from art_unsloth.training.evaluation.validation import validate, with_validation_tasks
from art_unsloth.training.evaluation.verdict import compare
from art_unsloth.training.job import Job
from art_unsloth.training.job.transcripts import SftData
from art_unsloth.training.rescue.plan import FIRST_GROUPS, Diagnosis, diagnose, own_references
from art_unsloth.training.rescue.references import paid_form, reply_of
from art_unsloth.training.rescue.teacher import describe_usage, teacher_episodes
from art_unsloth.training.run import Run
from art_unsloth.training.task_queue import TaskQueue
from art_unsloth.types import Rollout, Sampler, Task, Transcript, as_messages, derive_seed

logger = logging.getLogger(__name__)

_EPOCHS, _MOST_EPOCHS, _LEAST_STEPS = 2, 10, 100
_PLAINLY_BETTER = 0.2


def plan_rescue(run: Run) -> None:
    """Before a run's first step, see whether it needs a warm start or hints."""
    job, grpo = run.job, run.job.config.grpo
    can_rescue = own_references(job) or job.config.sft.teacher
    if run.folder.info().get("is_new") and grpo.rescue != "off" and can_rescue and not job.sft_data:
        if job.start:
            run.backend.start_from(job.start)
        logger.info("Trying the model on a few tasks, to see how it can learn them.")
        with run.interruptible():
            found = _try_model(job, run.backend.sampler)
        run.raise_alarms(judge_down(judge_of(job.rewards)))
        _say(found.advice, found.pass_rate, found.live_groups)
        run.folder.record(diagnosis=asdict(found), rescue=found.plan)
    run.folder.record(is_new=False)
    if job.config.grpo.patience:  # the slice stays apart even if that is turned off later
        run.folder.record(has_validation=True)
    plan = run.folder.info().get("rescue")
    has_hints = plan in ("warm_start", "hints") and own_references(job) == "worked solutions"
    run.job = job = replace(job, is_rescued=plan == "warm_start", has_hints=has_hints)
    if job.is_rescued or grpo.validate_every or run.folder.info().get("has_validation"):
        run.job = job = with_validation_tasks(job)
    if job.is_rescued and not run.folder.start_adapter.exists():
        with run.interruptible():
            data = _warm_start_data(run)
        run.job = replace(job, sft_data=data)
        run.folder.record(supervised_steps=data.steps, imitated=len(data.training))


def _try_model(job: Job, sampler: Sampler) -> Diagnosis:
    """Half of the groups are enough if they leave no doubt."""
    tasks, half = first_tasks(job), FIRST_GROUPS // 2
    found = diagnose(job, groups := play_in_steps(job, sampler, tasks[:half]))
    is_guessing = found.pass_rate < 0.1 and own_references(job) in ("labels", "fields")
    if all(rollout.error for group in groups for rollout in group):  # a resume has to judge anew
        cause = f"Every one of the first episodes ended in an error: {groups[0][0].error}"
        raise RunError(cause, "Fix that cause, and then resume the run.")
    if is_guessing or (found.plan == "grpo" and found.pass_rate > 0.1 and found.live_groups > 0.6):
        return found
    return diagnose(job, groups + play_in_steps(job, sampler, tasks[half:]))


def first_tasks(job: Job, count: int = FIRST_GROUPS) -> list[Task]:
    """They are training tasks, so that the held-out ones decide nothing."""
    return TaskQueue(job.queued_tasks, derive_seed(job.config.grpo.seed, "first")).take(count)


def play_in_steps(job: Job, sampler: Sampler, tasks: Sequence[Task]) -> Groups:
    """It plays as many groups at a time as a step does, which the memory plan has room for."""
    grpo, groups = job.config.grpo, list[list[Rollout]]()
    size = max(1, grpo.groups_per_step // job.processes)
    for start in range(0, len(tasks), size):
        some, seed = tasks[start : start + size], derive_seed(grpo.seed, start)
        with sampler.session():
            groups += play(some, grpo.num_generations, job.episode, sampler, job.sampling(), seed)
    return groups


def _say(advice: str, pass_rate: float, live_groups: float) -> None:
    said = "Sampled replies score %.2f, and %.0f%% of the groups would teach something. %s"
    logger.info(said, pass_rate, 100 * live_groups, advice)


def _warm_start_data(run: Run) -> SftData:
    job, settings = run.job, run.job.config.sft
    form = paid_form(job.tasks, job.rewards, job.metric) if own_references(job) else None
    if form or not settings.teacher:
        return data_from_references(job)
    tasks = _sample(job, settings.teacher.max_tasks)
    checking = job.validation_tasks[: len(tasks) // 8]
    pass_rate = run.folder.info()["diagnosis"]["pass_rate"]
    deadline = (2 * time.monotonic() + run.deadline) / 3
    accepted, usage = teacher_episodes(job, [*checking, *tasks], pass_rate, deadline)
    logger.info(describe_usage(usage))
    run.folder.record(teacher=run.folder.info().get("teacher") or usage)
    sides: tuple[list[Transcript], list[Transcript]] = ([], [])
    for rollout in accepted:
        sides[any(rollout.task is task for task in checking)].extend(
            segment for segment in rollout.segments if any(segment.loss_mask)
        )
    return _as_data(job, *sides)


def data_from_references(job: Job) -> SftData:
    form = paid_form(job.tasks, job.rewards, job.metric)

    def written(tasks: list[Task]) -> list[Transcript]:
        replies = ((task, reply_of(task, form)) for task in tasks) if form else ()
        talks = ([*task.prompt, *as_messages(text, "assistant")] for task, text in replies if text)
        made = [job.chat.transcripts(talk)[-1] for talk in talks]
        kept = [x for x in made if len(x.prompt_ids + x.completion_ids) <= job.context_length]
        if len(kept) < len(made):
            said = "%d of %d references do not fit into %d tokens, and are not imitated. %s"
            fix = "To keep them, raise grpo.max_completion_length."
            logger.warning(said, len(made) - len(kept), len(made), job.context_length, fix)
        return kept

    training = _sample(job, job.config.sft.max_samples)
    return _as_data(job, written(training), written(job.validation_tasks))


def _sample(job: Job, most: int | None) -> list[Task]:
    """As GRPO would draw them, so that the weights of several sources hold."""
    return TaskQueue.of(job).take(min(len(job.queued_tasks), most or len(job.queued_tasks)))


def _mask_empty_thinking(talk: Transcript, chat: ChatFormat) -> None:
    """A reference has no thinking, and learning that would teach the model to stop thinking.

    So its answer follows an empty block that is not trained on, also in a family that writes none.
    """
    ids, mask = talk.completion_ids, talk.loss_mask
    for start in reversed([i for i, x in enumerate(mask) if x and not (i and mask[i - 1])]):
        before = talk.prompt_ids + ids[:start]
        empty = chat.answer_opening_ids(before)
        if empty and ids[start : start + len(empty)] == empty:
            mask[start : start + len(empty)] = [0] * len(empty)
        elif chat.template.has_switch and not split_thinking(chat.content(before, ids[start:]))[0]:
            ids[start:start] = block = chat.empty_thinking_ids()
            mask[start:start] = talk.logprobs[start:start] = [0] * len(block)


def _as_data(job: Job, training: list[Transcript], validation: list[Transcript]) -> SftData:
    """The steps are only a limit, as validation may end the stage sooner."""
    for each in [*training, *validation] if job.chat.template.thinks else ():
        _mask_empty_thinking(each, job.chat)
    sft = job.config.sft
    batch = sft.per_device_train_batch_size * sft.gradient_accumulation_steps
    epoch = math.ceil(len(training) / batch)
    steps = max(max(sft.num_train_epochs, _EPOCHS) * epoch, min(_LEAST_STEPS, _MOST_EPOCHS * epoch))
    every = max(10, min(epoch // 2, 200)) if validation else 0
    return SftData(training, sft.max_steps or steps, validation, ([], []), every)


def keep_or_undo_warm_start(run: Run, stage: Run) -> None:
    """Call it when the warm start has ended. It is undone if it validates worse than its start."""
    known = [run.folder.info()["diagnosis"]["pass_rate"]]
    if stage.folder.evaluation(0).exists():
        rows = stage.folder.read_evaluation(0)
        known.append(compare(rows, rows, run.job.metric, run.job.rewards)["after"] or 0)
    warm = validate(run)
    if warm is None or warm >= max(known) + _PLAINLY_BETTER:  # which saves a slow evaluation
        return
    with stage.at_start():
        cold = validate(replace(stage, step=0, saved_step=0))
    if cold is not None and cold > warm:
        logger.warning("The warm start is undone, as it lowered the validation score.")
        run.folder.record(warm_start_undone={"before": cold, "after": warm})
        run.backend.load_adapter(stage.folder.start_adapter)
        validate(run)


def has_more_to_gain(run: Run) -> bool:
    """Whether GRPO is worth its time after a warm start that the run chose by itself."""
    if run.job.is_rescued and "grpo_follows" not in run.folder.info():
        with run.interruptible():
            groups = play_in_steps(run.job, run.backend.sampler, first_tasks(run.job))
        found = diagnose(run.job, groups, can_warm_start=False)
        follows = found.plan == "hints" or found.live_groups >= 0.25
        _say(
            "GRPO follows." if follows else "GRPO is left out.", found.pass_rate, found.live_groups
        )
        run.folder.record(grpo_follows=follows, diagnosis_after_warm_start=asdict(found))
    return run.folder.info().get("grpo_follows", True)
