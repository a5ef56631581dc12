"""The steps of GRPO: play, score, update, log, and now and then save and evaluate."""

import functools
import logging
import time

from art_unsloth.rewards.scoring import assign_advantages
from art_unsloth.rollout.episodes import play
from art_unsloth.training.evaluation import evaluate
from art_unsloth.training.guard import guard_sampler, sample_probes, sampler_gap
from art_unsloth.training.metrics import rollout_metrics
from art_unsloth.training.schedule import Schedule
from art_unsloth.training.stage import Stage, Workplace
from art_unsloth.training.watch import Watch
from art_unsloth.types import Rollout, Sampling, Transcript, derive_seed

logger = logging.getLogger(__name__)

_SHOW_SAMPLES_EVERY = 10
_GAP_WITNESSES = 2


class GrpoLoop:
    def __init__(self, place: Workplace) -> None:
        self._place, self._job, self._sampler = place, place.job, place.backend.sampler
        self._grpo = self._job.config.grpo
        self._schedule = Schedule(self._job.tasks, self._grpo.seed)
        self._trainer = place.backend.make_trainer(self._job.config)
        self._stage = Stage(place, self._trainer, self._grpo.max_steps)
        self._watch = Watch(place)
        self._probe_prompt = self._job.probe_prompt()
        self._groups: list[list[Rollout]] = []
        self._measured: dict[str, float] = {}
        self._step_began = 0.0
        self._has_warned = False

    def run(self) -> None:
        stage = self._stage
        with stage.between_steps():
            guard = guard_sampler(self._sampler, self._trainer, self._probe_prompt)
        logger.info("Sampler guard passed: gap %.3f, limit %.3f.", guard.gap, guard.tolerance)
        if stage.step == 0 or stage.is_due(self._job.config.eval.every):
            self._evaluate()
        if stage.step < stage.steps:
            with stage.training():
                self._trainer.run(self._play, self._after_step, stage.checkpoint)

    def _play(self, steps_taken: int) -> list[Rollout]:
        grpo, sampler = self._grpo, self._sampler
        self._step_began = time.perf_counter()
        batch = steps_taken // grpo.num_iterations
        tasks = self._schedule.take(batch * grpo.groups_per_step, grpo.groups_per_step)
        sampling = Sampling(grpo.temperature, grpo.top_p, grpo.top_k)
        seed = derive_seed(grpo.seed, "train", batch)
        with self._stage.between_steps(), sampler.session():
            groups = play(
                tasks, grpo.num_generations, self._job.rules, sampler, sampling, seed, steps_taken
            )
            played = time.perf_counter()
            witnesses: list[Transcript] = [*groups[0][:_GAP_WITNESSES]]
            if sampling.truncates:
                witnesses = sample_probes(sampler, self._probe_prompt, grpo.temperature)
        assign_advantages(groups, grpo.scale_rewards)
        self._groups = groups
        self._measured = rollout_metrics(groups, self._job.metric)
        self._measured["time/sampling"] = played - self._step_began
        self._measured["sampler_gap"] = sampler_gap(self._trainer, witnesses)
        rollouts = [rollout for group in groups for rollout in group]
        failed = next((rollout for rollout in rollouts if rollout.error), None)
        if failed and not self._has_warned:
            self._has_warned = True
            logger.warning("An episode on %s goes unscored: %s", failed.task.label, failed.error)
        return rollouts

    def _after_step(self, step: int, update: dict[str, float]) -> None:
        stage, seconds = self._stage, time.perf_counter() - self._step_began
        if (step - 1) % self._grpo.num_iterations == 0:
            self._place.folder.log_rollouts(step, self._groups)
        metrics = {**self._measured, **update, **self._watch.judge_metrics(), "step_time": seconds}
        stage.record(step, metrics)
        if step == 1 or stage.is_due(_SHOW_SAMPLES_EVERY):
            stage.display.sample(self._groups[0][0])
            self._place.wandb.log_completions(step, [r for group in self._groups for r in group])
        stage.sound(self._watch.after_step(metrics))
        if stage.is_due(self._grpo.save_steps):
            stage.save()
        if stage.is_due(self._job.config.eval.every):
            self._evaluate()
        self._step_began = time.perf_counter()

    def _evaluate(self) -> None:
        if self._job.eval_tasks:
            self._stage.evaluate(functools.partial(evaluate, self._job, self._sampler))
            self._stage.sound(self._watch.after_evaluation(self._stage.step))
