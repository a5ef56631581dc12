"""`doctor --gpu`: try each stage of a run once, on the user's own GPU."""

import math
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from art_unsloth.backends import guard
from art_unsloth.backends.memory import PeakMemory, used_gib
from art_unsloth.config import Config
from art_unsloth.errors import ExplainedError, RunError, describe
from art_unsloth.preflight.checking import check_job
from art_unsloth.preflight.doctor import Finding
from art_unsloth.rollout.episodes import play
from art_unsloth.training.failures import explaining_failures
from art_unsloth.training.run import load_model
from art_unsloth.types import Request, Rollout, Sampling

_MOST_STEPS = 16  # in float16 the first ones may overflow, until the loss scale has come down
_RESUME_TOLERANCE = 0.3  # of a step: GPU sums vary a little, and lost momentum gives about 1
REPORT = "Paste this output into a bug report."


def self_test(config: Config) -> Iterator[Finding]:
    """A finding for each stage as it ends. The first failure ends the test."""
    with ExitStack() as cleanup:
        for finding in Trials(config, cleanup).findings():
            yield finding
            if finding.status == "problem":
                return


class Trials:
    """Each stage says what it found, or raises, and leaves its numbers in `figures`.

    Whatever needs torch is imported once the backend is, as Unsloth has to come first.
    """

    def __init__(self, config: Config, cleanup: ExitStack) -> None:
        config = config.model_copy(deep=True)
        config.grpo.max_steps, config.grpo.warmup_steps = _MOST_STEPS, 0
        config.grpo.mask_truncated_completions, config.grpo.num_iterations = False, 1
        self.job = check_job(config, force=True).require_job()
        self.figures: dict[str, float] = {}
        self.checkpoint = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self._cleanup, self._grpo = cleanup, self.job.config.grpo
        self._prompt = self.job.check_prompt()

    def stages(self) -> dict[str, Callable[[], str]]:
        return {
            "load": self.load,
            "sampling": self.sample,
            "sampler guard": self.check_sampler,
            "update": self.update,
            "sleep and wake": self.sleep_and_wake,
            "resume": self.resume,
            "peak memory": self.peak_memory,
        }

    def findings(self) -> Iterator[Finding]:
        for name, stage in self.stages().items():
            began = time.perf_counter()
            try:
                with explaining_failures(self.job.config, is_loading=name == "load"):
                    detail = stage()
            except ExplainedError as error:
                yield Finding(name, "problem", error.problems[0].cause, error.problems[0].fix)
            except Exception as error:  # finding the unforeseen is what this is for
                self.note_unforeseen()
                yield Finding(name, "problem", describe(error), REPORT)
            else:
                yield Finding(name, "ok", f"{detail} ({time.perf_counter() - began:.1f} s)")

    def note_unforeseen(self) -> None:
        """Called while the exception is being handled."""

    def load(self) -> str:
        job = self.job
        self.backend = load_model(job, self._cleanup)
        self.model, self._sampler = self.backend.model, self.backend.sampler
        self.trainer = self.backend.make_trainer(job.config)
        self._memory = PeakMemory(self.model.device)
        self._cleanup.enter_context(self._memory.watching())
        quantised = sum(type(p).__name__ == "Params4bit" for p in self.model.parameters())
        return f"{job.config.model.name} on {job.choice.backend}, {quantised} matrices in 4-bit"

    def sample(self) -> str:
        grpo, sampling = self._grpo, Sampling(self._grpo.temperature)
        tasks, size = self.job.tasks[: grpo.groups_per_step], grpo.num_generations
        with self._sampler.session():  # the first batch also compiles kernels, so it is not timed
            groups = play(tasks, size, self.job.episode, self._sampler, sampling, 0)
            self.rollouts = [  # with made-up advantages, as the real rewards might all agree
                replace(rollout, advantage=(-1.0) ** index)
                for group in groups
                for index, rollout in enumerate(group)
            ]
            requests = [
                Request(rollout.prompt_ids, grpo.max_completion_length, seed=i, episode=i)
                for i, rollout in enumerate(self.rollouts)
            ]
            began = time.perf_counter()
            tokens = sum(len(each.token_ids) for each in self._sampler.sample(requests, sampling))
            speed = tokens / (time.perf_counter() - began)
        return f"{len(requests)} rollouts, {tokens} tokens, {speed:.0f} tokens a second"

    def check_sampler(self) -> str:
        result = guard.guard_sampler(self._sampler, self.trainer, self._prompt)
        gap, limit = result.gap, result.tolerance
        self.figures |= {"guard_gap": gap, "guard_limit": limit}
        return f"sampler and trainer log-probs differ by {gap:.3f}, and {limit:.3f} is allowed"

    def update(self) -> str:
        """Two steps that do not overflow, with a checkpoint between them."""
        self.adapters = [self._adapter()]  # before, between and after
        norms: list[float] = []

        with self.trainer.running():
            for _ in range(_MOST_STEPS):
                rollouts = self._opposite() if norms else self.rollouts
                if math.isfinite(norm := self.trainer.update([rollouts])["grad_norm"]):
                    norms.append(norm)
                    self.adapters.append(self._adapter())
                    if len(norms) == 2:
                        break
                    self.trainer.save_checkpoint(self.checkpoint)
        if len(norms) < 2:
            raise RunError(f"The gradient overflowed for {_MOST_STEPS} steps.", REPORT)
        if self.adapters[0].equal(self.adapters[1]):
            raise RunError(f"The adapter did not learn; the gradient's norm is {norms[0]}.", REPORT)
        return f"the adapter changed, gradient norm {norms[0]:.3g}"

    def sleep_and_wake(self) -> str:
        temperature = guard.check_temperature(self.job.config)
        with self._sampler.session():
            probes = guard.sample_for_check(self._sampler, self._prompt, temperature)
            awake = used_gib(self.model.device)
        with self.trainer.at_temperature(temperature):
            asleep, gap = used_gib(self.model.device), guard.sampler_gap(self.trainer, probes)
        if not gap <= self.figures["guard_limit"]:
            cause = f"After the update, the sampler is {gap:.3f} a token away from the trainer."
            raise RunError(cause, REPORT)
        memory = f"{awake:.1f} GiB are in use while sampling, and {asleep:.1f} afterwards"
        return f"log-probs differ by {gap:.3f}; {memory}"

    def resume(self) -> str:
        """A new trainer takes the second step again, from the checkpoint."""
        from art_unsloth.backends import adapter

        adapter.load_any(self.model, None)
        self.trainer = self.backend.make_trainer(self.job.config)
        with self.trainer.running(self.checkpoint):
            while self.trainer.state.global_step < _MOST_STEPS:
                if math.isfinite(self.trainer.update([self._opposite()])["grad_norm"]):
                    break
        before, between, after = self.adapters
        error = float((self._adapter() - after).norm() / (between - before).norm())
        self.figures["resume_error"] = error
        if not error < _RESUME_TOLERANCE:
            raise RunError(f"A resumed step differs from the original by {error:.0%}.", REPORT)
        return f"a resumed step differs from the original by {error:.1%}"

    def peak_memory(self) -> str:
        planned = f", and {self.job.planned_gib:.2f} was planned" if self.job.planned_gib else ""
        return f"{self._memory.gib:.2f} GiB of {self._memory.kind}{planned}"

    def _opposite(self) -> list[Rollout]:
        """A step against the first one shows whether AdamW's momentum was kept."""
        return [replace(rollout, advantage=-rollout.advantage) for rollout in self.rollouts]

    def _adapter(self) -> Any:
        """All the LoRA weights as one tensor on the CPU."""
        import torch

        from art_unsloth.backends import adapter

        weights = adapter.parameters(self.model).values()
        return torch.cat([weight.detach().flatten().cpu() for weight in weights])
