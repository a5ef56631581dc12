"""Drawing the next tokens from logits."""

import random
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Protocol

import torch

from art_unsloth.backends.choice import wider_type_advice
from art_unsloth.errors import OverflowedError
from art_unsloth.types import Request, Sample, Sampling


class Drawing(Protocol):
    """What picks a batch's tokens, and decides when each row is done."""

    def advance(self, logits: torch.Tensor) -> list[int]: ...

    def last_tokens(self) -> list[int]: ...


class Draws:
    """The samples of a batch as they grow. Each has its own random stream, whatever the batch."""

    def __init__(self, requests: Sequence[Request], sampling: Sampling, stop_ids: Collection[int]):
        self.samples = [Sample([], [], "length") for _ in requests]
        self.live = list(range(len(requests)))
        self._requests, self._sampling, self._stop_ids = requests, sampling, stop_ids
        self._streams = [random.Random(request.seed) for request in requests]

    def advance(self, logits: torch.Tensor) -> list[int]:
        """Add a token to each live sample. Returns the rows of `logits` that stay live."""
        uniforms = [self._streams[index].random() for index in self.live]
        tokens, logprobs = draw(logits, self._sampling, uniforms)
        staying = []
        for row, index in enumerate(self.live):
            sample = self.samples[index]
            sample.token_ids.append(tokens[row])
            sample.logprobs.append(logprobs[row])
            if tokens[row] in self._stop_ids:
                sample.finish_reason = "stop"
            elif len(sample.token_ids) < self._requests[index].max_tokens:
                staying.append(row)
        self.live = [self.live[row] for row in staying]
        return staying

    def last_tokens(self) -> list[int]:
        return [self.samples[index].token_ids[-1] for index in self.live]


class StepwiseSampler(ABC):
    """A sampler that a server can also drive, token by token."""

    def __init__(self, stop_ids: Collection[int]) -> None:
        self._stop_ids = stop_ids

    @abstractmethod
    def steps(self, requests: Sequence[Request], draws: Drawing) -> Iterator[None]:
        """Pauses after each token."""

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Sample]:
        draws = Draws(requests, sampling, self._stop_ids)
        for _ in self.steps(requests, draws):
            pass
        return draws.samples


def draw(
    logits: torch.Tensor, sampling: Sampling, uniforms: list[float]
) -> tuple[list[int], list[float]]:
    """By the inverse of the cumulative distribution, which needs one random number a row."""
    logits = logits.float()
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    probabilities = logits.softmax(-1)
    if sampling.truncates:
        probabilities = _truncated(probabilities, sampling)
    cumulative = probabilities.cumsum(-1)
    mass = cumulative[:, -1:]
    if not mass.isfinite().all():
        fix = f"Lower grpo.learning_rate. {wider_type_advice()}"
        raise OverflowedError("The model's logits are not finite.", fix)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        # Points in (0, mass], so the search never lands on a token of probability 0.
        points = mass * mass.new_tensor([1 - uniform for uniform in uniforms])[:, None]
        tokens = torch.searchsorted(cumulative, points)
    logprobs = (probabilities.gather(1, tokens) / mass).log()
    return tokens[:, 0].tolist(), logprobs[:, 0].tolist()


def _truncated(probabilities: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    vocabulary = probabilities.shape[-1]
    likeliest, tokens = probabilities.topk(min(sampling.top_k or vocabulary, vocabulary))
    before = likeliest.cumsum(-1) - likeliest
    kept = likeliest * (before < sampling.top_p * likeliest.sum(-1, keepdim=True))
    return torch.zeros_like(probabilities).scatter_(1, tokens, kept)
