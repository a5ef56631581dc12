"""The sampler guard: a check that the sampler draws from the adapter that is being trained.

Early in a run the adapter changes the log-probs less than rounding does, so a sampler that ignores
it looks healthy. The guard compares sampler and trainer under a strong, random test adapter.
"""

import math
import statistics
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING

from art_unsloth.backends.choice import wider_type_advice
from art_unsloth.config import Config
from art_unsloth.errors import OverflowedError, RunError
from art_unsloth.types import Request, Sampler, Sampling, Transcript

if TYPE_CHECKING:
    from art_unsloth.backends.trainer import EpisodeTrainer

_PROBES = 4
_PROBE_TOKENS = 16
_COLDEST = 0.7  # a lower temperature magnifies rounding, and hides the test adapter's effect
# In nats a token: far above rounding (up to 0.08), and short of turning the model into noise.
_WANTED_EFFECT = 0.8
_CLEAR_OF_ROUNDING = 0.15
_MOST_TRIES = 6
# A stock vLLM server gives log-probs from before temperature and top-p. At 1 they are the same.
_RAW_TEMPERATURE = 1.0
_COLOCATED_FIX = (
    "Run `doctor` to check the versions, and report the output of `doctor --gpu` if they "
    "are right. --set model.sampler=torch samples from the trainer's own weights."
)
_SERVER_FIX = (
    "Check that the server holds the same weights as model.name, with --quantization "
    "bitsandbytes exactly if model.load_in_4bit is true, and has no --logprobs-mode. "
    "grpo.vllm_mode=colocate samples from the trainer's own weights."
)


@dataclass(frozen=True)
class GuardResult:
    gap: float  # between the log-probs of sampler and trainer, under the test adapter
    tolerance: float  # half of the change that halving the test adapter makes


def check_temperature(config: Config) -> float:
    """The temperature at which the sampler's log-probs can be compared with the trainer's."""
    return _RAW_TEMPERATURE if config.grpo.uses_server else config.grpo.temperature


def needs_check_samples(config: Config) -> bool:
    """Whether the gap needs extra samples, because the rollouts' log-probs are not comparable."""
    grpo = config.grpo
    truncates = Sampling(grpo.temperature, grpo.top_p, grpo.top_k, grpo.min_p).truncates
    return truncates or check_temperature(config) != grpo.temperature


def guard_sampler(sampler: Sampler, trainer: "EpisodeTrainer", prompt: list[int]) -> GuardResult:
    """Raises RunError on a mismatch. The model's own adapter is back in place either way."""
    grpo = trainer.grpo
    temperature = _RAW_TEMPERATURE if grpo.uses_server else max(grpo.temperature, _COLDEST)
    fix = _SERVER_FIX if grpo.uses_server else _COLOCATED_FIX
    with trainer.at_temperature(temperature):
        result = _clearest_probe(sampler, trainer, prompt)
        _require_match(result.gap, result.tolerance, "with a test adapter", fix)
        # A sampler that keeps the first adapter it is given has passed so far.
        with sampler.session():
            probes = sample_for_check(sampler, prompt, temperature)
        gap = sampler_gap(trainer, probes)
        _require_match(gap, result.tolerance, "after the test adapter was removed", fix)
    return result


def _clearest_probe(sampler: Sampler, trainer: "EpisodeTrainer", prompt: list[int]) -> GuardResult:
    """Strengthens the adapter until its effect is clear of rounding, or until it overflows.

    The model's own confident tokens may move far less than the prompt's tokens did.
    """
    strength, result, has_overflowed = _calibrate(trainer, prompt), None, False
    for _ in range(_MOST_TRIES):
        if tried := _try_probe(sampler, trainer, prompt, strength):
            result = tried
        else:
            has_overflowed = True
        if result is None:
            strength /= 2
        elif has_overflowed or result.tolerance >= _CLEAR_OF_ROUNDING:
            break
        else:  # the effect grows about as the square of the strength
            strength *= min(3.0, (2 * _CLEAR_OF_ROUNDING / max(result.tolerance, 1e-6)) ** 0.5)
    # A weak adapter that passes has proved the sampler. One that fails may only show rounding.
    if result is None or (
        has_overflowed and result.tolerance < result.gap < _CLEAR_OF_ROUNDING / 2
    ):
        raise _overflow("even with a weak test adapter")
    return result


def _try_probe(
    sampler: Sampler, trainer: "EpisodeTrainer", prompt: list[int], strength: float
) -> GuardResult | None:
    """Compare sampler and trainer at this strength. Returns None if the model overflows."""
    with _with_test_adapter(trainer, strength):
        try:
            with sampler.session():
                probes = sample_for_check(sampler, prompt, trainer.temperature)
        except OverflowedError:
            return None
        full = _trained(trainer, probes)
    with _with_test_adapter(trainer, strength / 2):
        half = _trained(trainer, probes)
    gap, tolerance = _distance(_sampled(probes), full), _distance(half, full) / 2
    return GuardResult(gap, tolerance) if math.isfinite(gap + tolerance) else None


def _with_test_adapter(trainer: "EpisodeTrainer", strength: float) -> AbstractContextManager[None]:
    from art_unsloth.backends import adapter  # imports torch

    return adapter.swapped(trainer.model, adapter.random_weights(trainer.model, strength))


def _overflow(when: str) -> RunError:
    cause = f"The model's numbers overflow {when}, so the sampler cannot be checked."
    return RunError(cause, wider_type_advice(), "model.dtype")


def sample_for_check(sampler: Sampler, prompt: list[int], temperature: float) -> list[Transcript]:
    """Short samples without top-p or top-k, so their log-probs are comparable to the trainer's."""
    # The end of the prompt is enough, and leaves room in the context for the samples.
    prompt = prompt[-max(len(prompt) - _PROBE_TOKENS, _PROBE_TOKENS) :]
    requests = [Request(prompt, _PROBE_TOKENS, seed=i, episode=i) for i in range(_PROBES)]
    probes = [Transcript(prompt) for _ in requests]
    for probe, sample in zip(probes, sampler.sample(requests, Sampling(temperature)), strict=True):
        probe.add_sampled(sample)
    return probes


def sampler_gap(trainer: "EpisodeTrainer", transcripts: Sequence[Transcript]) -> float:
    """The mean distance between the sampler's log-probs and the trainer's."""
    return _distance(_sampled(transcripts), _trained(trainer, transcripts))


def _require_match(gap: float, tolerance: float, when: str, fix: str) -> None:
    if not math.isfinite(gap):
        raise _overflow(when)
    if gap > tolerance:
        raise RunError(
            f"The sampler is not using the adapter that is being trained: {when}, their log-probs "
            f"differ by {gap:.3f} a token, and at most {tolerance:.3f} is allowed. "
            "Training would learn from the wrong model's samples.",
            fix,
        )


def _calibrate(trainer: "EpisodeTrainer", prompt: list[int]) -> float:
    """The strength at which the test adapter has about the wanted effect on this model."""
    text = prompt[-2 * _PROBE_TOKENS :]
    example = [Transcript(text[:1], text[1:], [1] * (len(text) - 1))]

    def logprobs(strength: float) -> list[float]:
        with _with_test_adapter(trainer, strength):
            return _trained(trainer, example)

    base, strength = logprobs(0.0), 0.03
    for _ in range(4):
        effect = _distance(logprobs(strength), base)
        ratio = _WANTED_EFFECT / max(effect, 1e-6) if math.isfinite(effect) else 0.0
        if 0.6 < ratio < 1.6:
            break
        strength *= min(max(ratio, 0.2), 5.0)
    return strength


def _sampled(transcripts: Sequence[Transcript]) -> list[float]:
    return [x for each in transcripts for x in compress(each.logprobs, each.loss_mask)]


def _trained(trainer: "EpisodeTrainer", transcripts: Sequence[Transcript]) -> list[float]:
    transcripts = [transcript for transcript in transcripts if any(transcript.loss_mask)]
    rows = zip(transcripts, trainer.logprobs(transcripts), strict=True)
    return [x for each, row in rows for x in compress(row, each.loss_mask)]


def _distance(first: list[float], second: list[float]) -> float:
    return statistics.fmean([abs(a - b) for a, b in zip(first, second, strict=True)] or [0.0])
