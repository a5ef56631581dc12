"""A run's every stage, once, on the user's own card."""

import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from art_unsloth.backends.loading import load_backend
from art_unsloth.config import Config
from art_unsloth.diagnosis.finding import Finding
from art_unsloth.errors import ExplainedError, RunError, describe
from art_unsloth.rollout.episodes import play
from art_unsloth.training.checking import check_job
from art_unsloth.training.failures import explaining_failures
from art_unsloth.training.job import Job
from art_unsloth.types import Request, Sampling

_MOST_STEPS = 8  # in float16 the first ones may overflow, until the loss scale has come down
_REPORT = "Paste this report into a bug."


def self_test(config: Config) -> Iterator[Finding]:
    """A finding for each stage as it ends. The first failure ends the test."""
    config = config.model_copy(deep=True)
    config.grpo.max_steps, config.grpo.warmup_steps = _MOST_STEPS, 0
    config.grpo.mask_truncated_completions = False
    job = check_job(config, force=True).require_job()
    with ExitStack() as cleanup:
        trial = _Trial(job, cleanup)
        stages = {
            "load": trial.load,
            "sampling": trial.sample,
            "sampler guard": trial.guard,
            "update": trial.update,
            "sleep and wake": trial.sleep_and_wake,
            "save and reload": trial.save_and_reload,
            "peak memory": trial.peak_memory,
        }
        for name, stage in stages.items():
            began = time.perf_counter()
            try:
                with explaining_failures(config, is_loading=name == "load"):
                    detail = stage()
            except ExplainedError as error:
                yield Finding(name, "problem", error.problems[0].cause, error.problems[0].fix)
                return
            except Exception as error:  # finding the unforeseen is what this is for
                yield Finding(name, "problem", describe(error), _REPORT)
                return
            yield Finding(name, "ok", f"{detail} ({time.perf_counter() - began:.1f} s)")


class _Trial:
    """Whatever needs torch is imported once the backend is, as Unsloth has to come first."""

    def __init__(self, job: Job, cleanup: ExitStack) -> None:
        self._job, self._cleanup, self._grpo = job, cleanup, job.config.grpo
        self._scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self._prompt = job.probe_prompt()

    def load(self) -> str:
        job = self._job
        backend = load_backend(
            job.choice, job.config, job.rules.chat, job.context_length, self._scratch, self._cleanup
        )
        from art_unsloth.backends.memory import PeakMemory

        self._model, self._sampler = backend.model, backend.sampler
        self._trainer = backend.make_trainer(job.config)
        self._memory = PeakMemory(self._model.device)
        self._cleanup.enter_context(self._memory.watching())
        quantised = sum(type(p).__name__ == "Params4bit" for p in self._model.parameters())
        return f"{job.config.model.name} on {job.choice.backend}, {quantised} matrices in 4-bit"

    def sample(self) -> str:
        grpo, sampling = self._grpo, Sampling(self._grpo.temperature)
        tasks, size = self._job.tasks[: grpo.groups_per_step], grpo.num_generations
        with self._sampler.session():  # the first batch also compiles kernels, so it is not timed
            groups = play(tasks, size, self._job.rules, self._sampler, sampling, 0)
            self._rollouts = [rollout for group in groups for rollout in group]
            requests = [
                Request(rollout.prompt_ids, grpo.max_completion_length, seed=i, episode=i)
                for i, rollout in enumerate(self._rollouts)
            ]
            began = time.perf_counter()
            tokens = sum(len(each.token_ids) for each in self._sampler.sample(requests, sampling))
            speed = tokens / (time.perf_counter() - began)
        return f"{len(requests)} rollouts, {tokens} tokens, {speed:.0f} tokens a second"

    def guard(self) -> str:
        from art_unsloth.training.guard import guard_sampler

        self._guard = guard_sampler(self._sampler, self._trainer, self._prompt)
        return f"gap {self._guard.gap:.3f}, limit {self._guard.tolerance:.3f}"

    def update(self) -> str:
        from art_unsloth.backends import adapter

        for index, rollout in enumerate(self._rollouts):
            rollout.advantage = (-1.0) ** index  # the real rewards might all agree
        before, logged = adapter.snapshot(self._model), {}

        def after_step(_step: int, metrics: dict[str, float]) -> None:
            logged.update(metrics)
            self._trainer.control.should_training_stop = math.isfinite(metrics["grad_norm"])

        self._trainer.run(lambda _: self._rollouts, after_step)
        after, norm = adapter.parameters(self._model), logged["grad_norm"]
        if not math.isfinite(norm) or all(before[name].equal(after[name]) for name in before):
            raise RunError(f"The adapter did not learn; the gradient's norm is {norm}.", _REPORT)
        return f"the adapter changed, gradient norm {norm:.3g}"

    def sleep_and_wake(self) -> str:
        from art_unsloth.backends.memory import used_gib
        from art_unsloth.training.guard import sample_probes, sampler_gap, witness_temperature

        temperature = witness_temperature(self._job.config)
        with self._sampler.session():
            probes = sample_probes(self._sampler, self._prompt, temperature)
            awake = used_gib(self._model.device)
        with self._trainer.at_temperature(temperature):
            asleep, gap = used_gib(self._model.device), sampler_gap(self._trainer, probes)
        if not gap <= self._guard.tolerance:
            cause = f"After the update, the sampler is {gap:.3f} a token away from the trainer."
            raise RunError(cause, _REPORT)
        return f"gap {gap:.3f} after waking; {awake:.1f} GiB awake, {asleep:.1f} GiB asleep"

    def save_and_reload(self) -> str:
        from art_unsloth.backends import adapter

        folder = self._scratch / "checkpoint"
        folder.mkdir()
        self._trainer.save_checkpoint(folder)
        saved = adapter.snapshot(self._model)
        adapter.assign(self._model, {name: 0 * weight for name, weight in saved.items()})
        adapter.load(self._model, folder)
        if not all(saved[name].equal(w) for name, w in adapter.parameters(self._model).items()):
            raise RunError("The adapter came back changed.", _REPORT)
        return f"{len(saved)} tensors came back unchanged"

    def peak_memory(self) -> str:
        planned = f", and {self._job.plan.peak_gib:.2f} was planned" if self._job.plan else ""
        return f"{self._memory.gib:.2f} GiB of {self._memory.kind}{planned}"
