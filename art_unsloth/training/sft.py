"""Supervised training on transcripts: the `sft` command, and the warm start before GRPO."""

import logging
import time

from art_unsloth.backends.guard import guard_sampler
from art_unsloth.runs import files
from art_unsloth.runs.files import Row
from art_unsloth.training.evaluation.results import (
    evaluate_again,
    evaluate_step,
    finish,
    renew_baseline,
)
from art_unsloth.training.failures import explaining_failures
from art_unsloth.training.job import Job
from art_unsloth.training.lifecycle import RunSetup, open_run
from art_unsloth.training.run import Run, RunResult

logger = logging.getLogger(__name__)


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
    if job.warms_up:
        with first.at_start():
            if rows := evaluate_again(first):
                files.write_json(first.folder.evaluation(0), rows)
        if not is_done:
            first.folder.rewind(first.folder.last_checkpoint_step())
            _fine_tune(first)
            run.keep_adapter(run.folder.start_adapter)
    if run.folder.start_adapter.exists():
        run.backend.load_adapter(run.folder.start_adapter)


def _fine_tune(run: Run) -> None:
    """Evaluates before, and after too unless GRPO follows, whose first evaluation that is."""
    job, backend, data = run.job, run.backend, run.job.sft_data
    assert data
    trainer = backend.make_supervised_trainer(job.config, data.training, data.steps)
    run.restore(trainer, data.steps)

    def held_out_logprobs() -> list[Row]:
        pairs = [(trainer.mean_logprob(each), sum(each.loss_mask)) for each in data.held_out]
        return [{"scores": {job.metric: x}, "total": x, "tokens": count} for x, count in pairs]

    measure = None if job.eval_tasks else held_out_logprobs
    if job.is_evaluated and run.step == 0:
        evaluate_step(run, measure)
    logger.info("Supervised training on %d transcripts.", len(data.training))
    with run.training(), explaining_failures(job.config, is_supervised=True):
        for step in run.steps_left():
            began = time.perf_counter()
            metrics = trainer.update()
            run.record(step, metrics | {"step_time": time.perf_counter() - began})
            with run.interruptible():  # where Ctrl-C takes effect
                pass
            if run.is_due(job.config.sft.save_steps):
                run.save()
    if job.kind == "sft" and (job.eval_tasks or job.also or job.config.eval.retention):
        with run.interruptible():  # a stale sampler would report the base model's score again
            guard_sampler(backend.sampler, backend.make_trainer(job.config), job.check_prompt())
    if job.kind == "sft" and job.is_evaluated:
        evaluate_step(run, measure)
