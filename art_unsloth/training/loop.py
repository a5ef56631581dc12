"""The steps of GRPO: play, score, update, log, and now and then save and evaluate."""

import logging
import time
from collections import defaultdict

import torch

from art_unsloth.backends.link import Link
from art_unsloth.backends.trainer import Work
from art_unsloth.rewards.scoring import assign_advantages, is_dead
from art_unsloth.rollout.episodes import play
from art_unsloth.runs.step_log import Row
from art_unsloth.training.best import keep_if_best
from art_unsloth.training.evaluation import evaluate
from art_unsloth.training.guard import (
    guard_sampler,
    needs_witnesses,
    sample_probes,
    sampler_gap,
    witness_temperature,
)
from art_unsloth.training.metrics import rollout_metrics
from art_unsloth.training.schedule import Schedule
from art_unsloth.training.stage import Stage, Workplace
from art_unsloth.training.team import Team
from art_unsloth.training.watch import Watch
from art_unsloth.types import Rollout, Transcript, derive_seed

logger = logging.getLogger(__name__)

_SHOW_SAMPLES_EVERY = 10
_WITNESS_TOKENS = 64


class GrpoLoop:
    def __init__(self, place: Workplace, link: Link | None = None) -> None:
        self._place, self._job, self._sampler = place, place.job, place.backend.sampler
        self._grpo = self._job.config.grpo
        weights = {x.name: x.weight for x in self._job.config.data.sources if x.weight}
        self._schedule = Schedule(self._job.tasks, self._grpo.seed, self._grpo.curriculum, weights)
        self._trainer = place.backend.make_trainer(self._job.config)
        self._team = link and Team(link, self._job, place.backend, self._trainer)
        self._stage = Stage(
            place, self._trainer, self._grpo.max_steps, self._schedule, self._grpo.num_iterations
        )
        self._watch = Watch(place)
        self._probe_prompt = self._job.probe_prompt()
        self._groups: list[list[Rollout]] = []
        self._measured: dict[str, float] = {}
        self._step_began = self._update_began = 0.0
        self._has_warned = self._is_unlogged = False

    def run(self) -> None:
        stage = self._stage
        with stage.between_steps():
            guard = guard_sampler(self._sampler, self._trainer, self._probe_prompt)
        logger.info("Sampler guard passed: gap %.3f, limit %.3f.", guard.gap, guard.tolerance)
        if stage.step == 0 or stage.is_due(self._job.config.eval.every):
            self._evaluate()
        if stage.step < stage.steps:
            with stage.training():
                self._trainer.run(self._play, self._after_step, stage.checkpoint, self._backward)

    def _backward(self, work: Work) -> torch.Tensor:
        if not self._team:
            return self._trainer.backward(work)
        with self._stage.between_steps():  # so that the run is saved if another process fails
            return self._team.backward(work)

    def _play(self, steps_taken: int) -> list[Rollout]:
        grpo, seconds = self._grpo, defaultdict[str, float](float)
        self._step_began = time.perf_counter()
        with self._stage.between_steps(), self._sampler.session():
            self._groups = groups = self._play_until_alive(steps_taken, seconds)
            witnesses = []
            if needs_witnesses(config := self._job.config):
                temperature = witness_temperature(config)
                witnesses = sample_probes(self._sampler, self._probe_prompt, temperature)
        with self._stage.between_steps():
            self._stage.sound(self._watch.judge_down())
        self._update_began, self._is_unlogged = time.perf_counter(), True
        # Dead groups only fill the places that are left, so that the batch keeps its size.
        batch = (
            sorted(groups, key=is_dead)[: grpo.groups_per_step] if grpo.refill_rounds else groups
        )
        assign_advantages(batch, grpo.scale_rewards)
        sampling = self._update_began - self._step_began - seconds["rewards"]
        self._measured = rollout_metrics(groups, self._job.metric) | {
            "groups": len(groups),
            "time/sampling": sampling,
            "time/rewards": seconds["rewards"],
            "tokens_per_second": sum(sum(r.loss_mask) for g in groups for r in g) / sampling,
        }
        rollouts = [rollout for group in batch for rollout in group]
        self._measured |= self._gap_before_update(rollouts, witnesses)
        failed = next((rollout for rollout in rollouts if rollout.error), None)
        if failed and not self._has_warned:
            self._has_warned = True
            logger.warning("An episode on %s goes unscored: %s", failed.task.label, failed.error)
        return rollouts

    def _play_until_alive(self, step: int, seconds: defaultdict[str, float]) -> list[list[Rollout]]:
        grpo, groups = self._grpo, list[list[Rollout]]()
        sampling = self._job.sampling()
        for attempt in range(1 + grpo.refill_rounds):
            if not (missing := grpo.groups_per_step - sum(not is_dead(group) for group in groups)):
                break
            tasks, seed = (
                self._schedule.take(missing),
                derive_seed(grpo.seed, "train", step, attempt),
            )
            size, rules = grpo.num_generations, self._job.rules
            if self._team:
                groups += self._team.play(tasks, seed, step, seconds)
            else:
                groups += play(tasks, size, rules, self._sampler, sampling, seed, step, seconds)
        return groups

    def _gap_before_update(
        self, rollouts: list[Rollout], witnesses: list[Transcript]
    ) -> dict[str, float]:
        """A pass of its own, unless the update's log-probs will show the gap for nothing."""
        if not witnesses and self._trainer.will_measure_gap(rollouts):
            return {}
        witnesses = witnesses or [rollouts[0].beginning(_WITNESS_TOKENS)]
        with self._trainer.at_temperature(witness_temperature(self._job.config)):
            return {"sampler_gap": sampler_gap(self._trainer, witnesses)}

    def _after_step(self, step: int, update: dict[str, float]) -> None:
        stage, now = self._stage, time.perf_counter()
        if self._is_unlogged:
            self._place.folder.log_rollouts(step, self._groups)
            self._schedule.commit([self._is_settled(group) for group in self._groups])
        else:  # a further update on the same rollouts
            self._measured |= {"time/sampling": 0.0, "time/rewards": 0.0}
        self._is_unlogged = False
        self._measured.setdefault("sampler_gap", update.get("sampler_gap", 0.0))
        times = {"time/update": now - self._update_began, "step_time": now - self._step_began}
        metrics = {**update, **self._measured, **self._watch.judge_metrics(), **times}
        stage.record(step, metrics)
        if step == 1 or stage.is_due(_SHOW_SAMPLES_EVERY):
            stage.display.sample(self._groups[0][0])
            self._place.wandb.log_completions(step, [r for group in self._groups for r in group])
        stage.sound(self._watch.after_step(metrics))
        if stage.is_due(self._grpo.save_steps):
            stage.save()
        if stage.is_due(self._job.config.eval.every):
            self._evaluate()
        self._step_began = self._update_began = time.perf_counter()

    def _is_settled(self, group: list[Rollout]) -> bool:
        """Always or never solved. A length term would keep such a group alive all the same."""
        return (
            is_dead(group)
            or len({r.scores.get(self._job.metric, r.total) for r in group} - {None}) < 2
        )

    def _evaluate(self) -> None:
        def measure(baseline: list[Row] | None) -> list[Row]:
            rows = evaluate(self._job, self._sampler, baseline)
            self._stage.sound(self._watch.judge_down())  # a resume must not find these as a result
            return rows

        if self._job.eval_tasks and not self._place.folder.is_outdated(self._stage.step):
            self._stage.evaluate(measure)
            self._stage.sound(self._watch.after_evaluation(self._stage.step))
            keep_if_best(self._place, self._stage)
