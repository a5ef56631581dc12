"""Supervised training on transcripts: the `sft` command, and the warm start before GRPO."""

import logging
import time

from art_unsloth.runs.step_log import Row
from art_unsloth.training.evaluation import evaluate
from art_unsloth.training.failures import explaining_failures
from art_unsloth.training.guard import guard_sampler
from art_unsloth.training.stage import Stage, Workplace

logger = logging.getLogger(__name__)


def train_supervised(place: Workplace) -> None:
    """Evaluates before, and after too unless GRPO follows, whose first evaluation that is."""
    job, backend, lessons = place.job, place.backend, place.job.lessons
    assert lessons
    trainer = backend.make_supervised_trainer(job.config, lessons.training, lessons.steps)
    stage, began = Stage(place, trainer, lessons.steps), 0.0

    def measure(baseline: list[Row] | None) -> list[Row]:
        if job.eval_tasks:
            return evaluate(job, backend.sampler, baseline)
        pairs = [(trainer.mean_logprob(each), sum(each.loss_mask)) for each in lessons.held_out]
        return [{"scores": {job.metric: x}, "total": x, "tokens": count} for x, count in pairs]

    def after_step(step: int, metrics: dict[str, float]) -> None:
        nonlocal began
        stage.record(step, {**metrics, "step_time": time.perf_counter() - began})
        with stage.between_steps():  # where Ctrl-C takes effect
            pass
        if stage.is_due(job.config.sft.save_steps):
            stage.save()
        began = time.perf_counter()

    if job.is_evaluated and stage.step == 0:
        stage.evaluate(measure)
    logger.info("Supervised training on %d transcripts.", len(lessons.training))
    began = time.perf_counter()
    if stage.step < lessons.steps:
        with stage.training(), explaining_failures(job.config, is_supervised=True):
            trainer.run(after_step, stage.checkpoint)
    if job.kind == "sft" and (job.eval_tasks or job.also or job.config.eval.retention):
        with stage.between_steps():  # or a stale sampler would report the base model's score again
            guard_sampler(backend.sampler, backend.make_trainer(job.config), job.probe_prompt())
    if job.kind == "sft" and job.is_evaluated:
        stage.evaluate(measure)
