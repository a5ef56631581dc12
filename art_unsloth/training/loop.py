"""The steps of a run: play, score, update, log, and now and then save and evaluate."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from art_unsloth.backends import adapter
from art_unsloth.backends.loading import Backend
from art_unsloth.rewards.scoring import assign_advantages
from art_unsloth.rollout.episodes import play
from art_unsloth.runs import files
from art_unsloth.runs.folder import RunFolder
from art_unsloth.runs.wandb_log import WandbLog
from art_unsloth.training.checking import Job
from art_unsloth.training.evaluation import compare, evaluate, evaluation_metrics
from art_unsloth.training.guard import guard_sampler, sample_probes, sampler_gap
from art_unsloth.training.metrics import rollout_metrics
from art_unsloth.training.schedule import Schedule
from art_unsloth.training.stopping import StopRequests
from art_unsloth.training.terminal import StepDisplay
from art_unsloth.types import Rollout, Sampling, Transcript, derive_seed

logger = logging.getLogger(__name__)

_SHOW_SAMPLES_EVERY = 10
_GAP_WITNESSES = 2


class TrainingLoop:
    def __init__(
        self, job: Job, backend: Backend, folder: RunFolder, wandb: WandbLog, stop: StopRequests
    ) -> None:
        self._job, self._backend, self._folder = job, backend, folder
        self._wandb, self._stop = wandb, stop
        self._grpo = job.config.grpo
        self._step = self._saved_step = folder.last_checkpoint_step()
        self._schedule = Schedule(job.tasks, self._grpo.seed)
        self._display = StepDisplay(self._step, self._grpo.max_steps)
        self._trainer = backend.make_trainer(job.config)
        self._groups: list[list[Rollout]] = []
        self._measured: dict[str, float] = {}
        self._step_began = 0.0

    def run(self) -> dict[str, Any] | None:
        """Train to the end and save the adapter. Returns the before-and-after comparison."""
        checkpoint = self._folder.checkpoint(self._step) if self._step else None
        if checkpoint:
            adapter.load(self._backend.model, checkpoint)
        with self._stop.safe_to_interrupt():
            prompt = self._job.rules.chat.prompt_ids(self._job.tasks[0].prompt)
            guard = guard_sampler(self._backend.sampler, self._trainer, prompt)
        logger.info("Sampler guard passed: gap %.3f, limit %.3f.", guard.gap, guard.tolerance)
        if self._step == 0 or self._is_due(self._job.config.eval.every):
            self._evaluate()
        if self._step < self._grpo.max_steps:
            with self._display.shown():
                self._trainer.run(self._play, self._after_step, checkpoint)
        with files.whole_folder(self._folder.adapter) as partial:
            adapter.save(self._backend.model, partial)
            self._backend.tokenizer.save_pretrained(partial)
        if not self._job.eval_tasks:
            return None
        before, after = (
            json.loads(self._folder.evaluation(s).read_bytes()) for s in (0, self._step)
        )
        return compare(before, after, self._job.metric)

    def _play(self, steps_taken: int) -> list[Rollout]:
        grpo, sampler = self._grpo, self._backend.sampler
        self._step_began = time.perf_counter()
        batch = steps_taken // grpo.num_iterations
        tasks = self._schedule.take(batch * grpo.groups_per_step, grpo.groups_per_step)
        sampling = Sampling(grpo.temperature, grpo.top_p, grpo.top_k)
        seed = derive_seed(grpo.seed, "train", batch)
        with self._saving_on_failure(), sampler.session():
            groups = play(
                tasks, grpo.num_generations, self._job.rules, sampler, sampling, seed, steps_taken
            )
            played = time.perf_counter()
            witnesses: list[Transcript] = [*groups[0][:_GAP_WITNESSES]]
            if sampling.truncates:
                witnesses = sample_probes(sampler, witnesses[0].prompt_ids, grpo.temperature)
        assign_advantages(groups, grpo.scale_rewards)
        self._groups = groups
        self._measured = rollout_metrics(groups)
        self._measured["time/sampling"] = played - self._step_began
        self._measured["sampler_gap"] = sampler_gap(self._trainer, witnesses)
        return [rollout for group in groups for rollout in group]

    def _after_step(self, step: int, update: dict[str, float]) -> None:
        self._step = step
        metrics = {**self._measured, **update, "step_time": time.perf_counter() - self._step_began}
        if (step - 1) % self._grpo.num_iterations == 0:
            self._folder.log_rollouts(step, self._groups)
        self._folder.log_metrics(step, metrics)
        self._wandb.log_step(step, metrics)
        self._display.step(step, metrics)
        if step == 1 or self._is_due(_SHOW_SAMPLES_EVERY):
            self._display.sample(self._groups[0][0])
            self._wandb.log_completions(step, [r for group in self._groups for r in group])
        if self._is_due(self._grpo.save_steps):
            self._save()
        if self._is_due(self._job.config.eval.every):
            self._evaluate()
        self._step_began = time.perf_counter()

    def _is_due(self, every: int) -> bool:
        return self._step == self._grpo.max_steps or bool(every and self._step % every == 0)

    def _save(self) -> None:
        if self._step > self._saved_step:
            with self._folder.new_checkpoint(self._step, self._grpo.save_total_limit) as partial:
                self._trainer.save_checkpoint(partial)
            self._saved_step = self._step

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """While rollouts are played the weights are those of a finished step, and can be kept."""
        try:
            with self._stop.safe_to_interrupt():
                yield
        except BaseException:
            self._save()
            raise

    def _evaluate(self) -> None:
        path = self._folder.evaluation(self._step)
        if not self._job.eval_tasks or path.exists():
            return
        logger.info("Evaluating on %d held-out tasks.", len(self._job.eval_tasks))
        with self._saving_on_failure():
            rows = evaluate(self._job, self._backend.sampler)
        metrics = evaluation_metrics(rows)
        self._folder.log_metrics(self._step, metrics)
        path.parent.mkdir(exist_ok=True)
        files.write_json(path, rows)
        self._wandb.log_evaluation(self._step, metrics)
        shown = ", ".join(
            f"{key.removeprefix('eval/')} {value:.3f}" for key, value in metrics.items()
        )
        logger.info("Held out, at step %d: %s", self._step, shown)
