"""The model in training: it plays groups of episodes, and learns from them."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from art_unsloth.backends import guard
from art_unsloth.rewards.scoring import Groups
from art_unsloth.rollout.episodes import play
from art_unsloth.training.run import Run
from art_unsloth.types import Task, Transcript

if TYPE_CHECKING:
    from art_unsloth.backends.trainer import EpisodeTrainer

logger = logging.getLogger(__name__)

_GAP_TOKENS = 64


class Policy:
    def __init__(self, run: Run) -> None:
        self.run, self.job, self.sampler = run, run.job, run.backend.sampler
        self._check_prompt = run.job.check_prompt()
        self._check_samples: list[Transcript] = []
        self._batch: Groups = []
        self._gap: float | None = None
        self._was_constrained = False

    def make_trainer(self) -> "EpisodeTrainer":
        """The trainer takes the adapter as it is now for its KL reference."""
        self.trainer = self.run.backend.make_trainer(self.job.config)
        return self.trainer

    def check_sampler(self) -> None:
        with self.run.interruptible():
            guard.guard_sampler(self.sampler, self.trainer, self._check_prompt)
        logger.info("Checked that the sampler uses the adapter that is being trained.")

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """The sampler takes up the current weights, and holds its memory until the block ends."""
        with self.sampler.session():
            yield
            if guard.needs_check_samples(config := self.job.config) or self._was_constrained:
                temperature = guard.check_temperature(config)
                self._check_samples = guard.sample_for_check(
                    self.sampler, self._check_prompt, temperature
                )

    def play(
        self, tasks: Sequence[Task], seed: int, step: int, seconds: defaultdict[str, float]
    ) -> Groups:
        """A scored group for each task. Call it inside `sampling`."""
        job, size = self.job, self.job.config.grpo.num_generations
        groups = play(tasks, size, job.episode, self.sampler, job.sampling(), seed, step, seconds)
        self._was_constrained |= any(r.is_constrained for group in groups for r in group)
        return groups

    def update(self, batch: Groups) -> dict[str, float]:
        """One optimizer step. The metrics include how far the sampler is from the trainer."""
        if batch is not self._batch:
            self._batch, self._gap = batch, self._gap_before_update(batch)
        metrics = self._step(batch)
        self._gap = metrics.get("sampler_gap", 0.0) if self._gap is None else self._gap
        return metrics | {"sampler_gap": self._gap}

    def _step(self, batch: Groups) -> dict[str, float]:
        return self.trainer.update(batch)

    def _gap_before_update(self, batch: Groups) -> float | None:
        """None if the update will measure it at no cost."""
        rollouts = [rollout for group in batch for rollout in group if any(rollout.loss_mask)]
        if not self._check_samples and self.trainer.will_measure_gap(rollouts):
            return None
        samples = self._check_samples or [each.beginning(_GAP_TOKENS) for each in rollouts[:1]]
        with self.trainer.at_temperature(guard.check_temperature(self.job.config)):
            return guard.sampler_gap(self.trainer, samples)
