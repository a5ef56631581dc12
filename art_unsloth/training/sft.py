"""Supervised training on transcripts: the `sft` command, and the warm start before GRPO."""

import itertools
import logging
import math
import time

from art_unsloth.backends.guard import guard_sampler
from art_unsloth.config import Config
from art_unsloth.runs import files
from art_unsloth.runs.files import Row
from art_unsloth.runs.folder import SELECTION
from art_unsloth.training.clock import OUT_OF_TIME
from art_unsloth.training.evaluation.results import (
    evaluate_again,
    evaluate_step,
    finish,
    renew_baseline,
)
from art_unsloth.training.failures import explaining_failures
from art_unsloth.training.job import Job
from art_unsloth.training.job.transcripts import SftData
from art_unsloth.training.lifecycle import RunSetup, open_run
from art_unsloth.training.rescue.stages import keep_or_undo_warm_start
from art_unsloth.training.run import Run, RunResult

logger = logging.getLogger(__name__)

_PATIENCE = 2  # validations
_NEARLY_CERTAIN = math.log(0.93)  # of a whole reply


def train(job: Job, setup: RunSetup) -> RunResult:
    with open_run(job, setup) as run:
        warm_start(run)
        renew_baseline(run)
        _fine_tune(run)
        finish(run)
    return run.result


def warm_start(run: Run) -> None:
    """Give the model the weights that the run's main stage starts from.

    Each stage keeps a copy of the adapter that it starts from, as a resume needs it.
    """
    job, is_done = run.job, run.folder.start_adapter.exists()
    first = run.warm_start_stage() if job.warms_up else run
    if job.start and not is_done:
        run.backend.start_from(job.start)
        if not first.folder.start_adapter.exists():
            first.keep_adapter(first.folder.start_adapter, has_learned_transcripts=False)
    if job.is_rescued and not (is_done or first.folder.start_adapter.exists()):
        first.keep_adapter(first.folder.start_adapter)  # fresh weights, in case it is undone
    if job.warms_up:
        with first.at_start():
            if rows := evaluate_again(first):
                files.write_json(first.folder.evaluation(0), rows)
        if not is_done:
            first.folder.rewind(first.folder.last_checkpoint_step())
            _fine_tune(first)
            if first.summary.get("ended_early") == OUT_OF_TIME and job.sft_data:
                run.folder.record(warm_start_cut={"step": first.step, "steps": job.sft_data.steps})
            if job.is_rescued:
                keep_or_undo_warm_start(run, first)
            run.keep_adapter(run.folder.start_adapter, job.tasks if job.is_rescued else ())
    if run.folder.start_adapter.exists():
        run.backend.load_adapter(run.folder.start_adapter)


def _fine_tune(run: Run) -> None:
    """Evaluates before, and after too unless GRPO follows, whose first evaluation that is."""
    job, backend, data = run.job, run.backend, run.job.sft_data
    assert data
    if not data.training:
        logger.warning("There is nothing to imitate, so the warm start is left out.")
        if job.eval_tasks:
            evaluate_step(run)
        return
    config = within_memory(job, data, backend.shares_prompts)
    trainer = backend.make_supervised_trainer(config, data.training, data.steps)
    run.restore(trainer, data.steps)

    def held_out_logprobs() -> list[Row]:
        pairs = [(trainer.mean_logprob(each), sum(each.loss_mask)) for each in data.held_out]
        return [{"scores": {job.metric: x}, "total": x, "tokens": count} for x, count in pairs]

    def keep_if_best() -> None:
        """The log-prob of unseen replies rises smoothly, and takes no sampling."""
        if not (data.validate_every and run.step and run.is_due(data.validate_every)):
            return
        size, held = config.sft.per_device_train_batch_size, data.held_out
        batches = [held[start : start + size] for start in range(0, len(held), size)]
        sums = (trainer.mean_logprob(*b) * sum(sum(x.loss_mask) for x in b) for b in batches)
        score = sum(sums) / len(held)
        logger.info("The validation tasks' right replies have a mean log-prob of %.3f.", score)
        if not (best := run.folder.selection()) or score > best["score"]:
            run.save()
            run.keep_adapter(run.folder.best, (), {SELECTION: {"step": run.step, "score": score}})
        elif run.step - best["step"] >= _PATIENCE * data.validate_every:
            run.end_early("its validation score had stopped rising")
        if score > _NEARLY_CERTAIN:
            run.end_early("the model was nearly sure of the validation tasks' replies")

    measure = None if job.eval_tasks else held_out_logprobs
    if job.is_evaluated and run.step == 0:
        evaluate_step(run, measure)
    logger.info("Supervised training on %d transcripts.", len(data.training))
    with run.training(), explaining_failures(job.config, is_supervised=True):
        keep_if_best()  # a crash may have come between a checkpoint and its validation
        for step in run.steps_left():
            began = time.perf_counter()
            metrics = trainer.update()
            run.record(step, metrics | {"step_time": time.perf_counter() - began})
            with run.interruptible():  # where Ctrl-C takes effect
                pass
            keep_if_best()
            if run.is_due(job.config.sft.save_steps):
                run.save()
    if data.validate_every:
        backend.load_adapter(run.folder.best)
    if job.kind == "sft" and (job.eval_tasks or job.also or job.config.eval.retention):
        with run.interruptible():  # a stale sampler would report the base model's score again
            guard_sampler(backend.sampler, backend.make_trainer(job.config), job.check_prompt())
    if job.kind == "sft" and job.is_evaluated:
        evaluate_step(run, measure)


def within_memory(job: Job, data: SftData, shares_prompts: bool) -> Config:
    """A rescue is not in the memory plan, so its passes take as many tokens as GRPO's may."""
    config = job.config.model_copy(deep=True)
    if job.budget and not any(data.written):
        # A list of labels can be most of every prompt, and a pass may need to read it only once.
        prompts = [each.prompt_ids for each in data.training + data.held_out]
        alike = itertools.takewhile(lambda ids: len(set(ids)) == 1, zip(*prompts, strict=False))
        shared = sum(1 for _ in alike) if shares_prompts else 0
        fitting = max(1, (job.budget.pass_tokens - shared) // (data.context_length - shared))
        step = config.sft.per_device_train_batch_size * config.sft.gradient_accumulation_steps
        at_once = max(n for n in range(1, min(step, fitting) + 1) if step % n == 0)
        config.sft.per_device_train_batch_size = at_once
        config.sft.gradient_accumulation_steps = step // at_once
    return config
