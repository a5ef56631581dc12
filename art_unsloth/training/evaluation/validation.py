"""Validation: scoring a slice of the training tasks that is never trained on.

Whatever a run chooses by a score, it chooses by this one. The held-out tasks only measure.
"""

import json
import logging
import time
from dataclasses import replace
from pathlib import Path

from art_unsloth.runs import files
from art_unsloth.runs.folder import RunFolder
from art_unsloth.training.evaluation.held_out import evaluate
from art_unsloth.training.evaluation.verdict import compare
from art_unsloth.training.job import Job
from art_unsloth.training.job.context import opening_ids
from art_unsloth.training.job.transcripts import LaterSegment
from art_unsloth.training.run import Run
from art_unsloth.types import Transcript

logger = logging.getLogger(__name__)

_LEAST_TASKS, _MOST_TASKS = 32, 128
_USUAL_INTERVAL = 20  # steps


def with_validation_tasks(job: Job) -> Job:
    """About a tenth of the tasks, and never more than a fifth."""
    size = max(_LEAST_TASKS, min(len(job.tasks) // 10, _MOST_TASKS))
    training, validation = replace(job.split, seen=()).hold_out(job.tasks, size)
    if data := job.sft_data:  # it may be the same file as the tasks
        if job.env.agent:  # starting it for each task would take minutes
            asked = [task.question for task in validation if task.question]
            prompts = ((each, job.chat.text_of(each.prompt_ids)) for each in data.training)
            kept = [each for each, text in prompts if not any(x in text for x in asked)]
        else:
            barred = {tuple(opening_ids(task, job.chat, job.env)) for task in validation}
            kept = [each for each in data.training if tuple(_opening_ids(each)) not in barred]
        job = replace(job, sft_data=replace(data, training=kept or data.training))
    return replace(job, validation_tasks=validation, unvalidated_tasks=training)


def _opening_ids(transcript: Transcript) -> list[int]:
    return transcript.opening_ids if isinstance(transcript, LaterSegment) else transcript.prompt_ids


def validation_file(folder: RunFolder, step: int) -> Path:
    return folder.evaluations / f"validation-step-{step}.json"


def validation_score(folder: RunFolder, step: int) -> float | None:
    file = validation_file(folder, step)
    return json.loads(file.read_bytes())["score"] if file.exists() else None


def validate(run: Run) -> float | None:
    """Score the model as it is now, and keep the result under the run's current step."""
    job, first = run.job, validation_file(run.folder, 0)
    if not job.validation_tasks:
        return None
    baseline = json.loads(first.read_bytes())["rows"] if run.step and first.exists() else None
    began, asked = time.perf_counter(), replace(job, eval_tasks=job.validation_tasks)
    with run.interruptible():
        rows = evaluate(asked, run.backend.sampler, baseline)
    run.clock.note_evaluation(rows, began)
    score = compare(rows, rows, job.metric, job.rewards)["after"]
    run.folder.evaluations.mkdir(exist_ok=True)
    files.write_json(validation_file(run.folder, run.step), {"score": score, "rows": rows})
    if score is not None:
        logger.info("On %d validation tasks, %s is %.3f.", len(rows), job.metric, score)
    return score


def validate_if_due(run: Run) -> None:
    """It ends the run once grpo.patience validations in a row have not beaten the best one."""
    grpo = run.job.config.grpo
    if not (every := grpo.validate_every or _USUAL_INTERVAL * bool(grpo.patience)):
        return
    # A win rate compares later replies with those from before the first step.
    is_due = run.step % every == 0 if run.step else run.job.has_win_rate
    if is_due and (run.step > run.saved_step or validation_score(run.folder, run.step) is None):
        validate(run)
    taken = (validation_score(run.folder, step) for step in range(0, run.step + 1, every))
    scores = [score for score in taken if score is not None]
    if grpo.patience and scores and len(scores) - 1 - scores.index(max(scores)) >= grpo.patience:
        run.end_early("its validation score had stopped rising")
