"""Drawing tokens from logits, and a sampler that works with any Transformers model."""

import random
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch.nn.utils.rnn import pad_sequence

from art_unsloth.backends.choice import wider_type_advice
from art_unsloth.errors import OverflowedError
from art_unsloth.types import Request, Sample, Sampling, Transcript


class Drawing(Protocol):
    """Picks a batch's tokens, and decides when each row is done."""

    def advance(self, logits: torch.Tensor) -> list[int]: ...

    def last_tokens(self) -> list[int]: ...


class Draws:
    """The samples of a batch as they grow. Each has its own random stream, whatever the batch."""

    def __init__(self, requests: Sequence[Request], sampling: Sampling, stop_ids: Collection[int]):
        self.samples = [Sample([], [], "length") for _ in requests]
        self.live = list(range(len(requests)))
        self._requests, self._sampling, self._stop_ids = requests, sampling, stop_ids
        self._streams = [random.Random(request.seed) for request in requests]
        self._followers = [each.grammar and each.grammar.follower() for each in requests]

    def advance(self, logits: torch.Tensor) -> list[int]:
        """Add a token to each live sample. Returns the rows of `logits` that stay live."""
        for row, index in enumerate(self.live):
            if follower := self._followers[index]:
                banned = follower.banned(self.samples[index].token_ids, logits.shape[1])
                logits[row, torch.from_numpy(banned)] = -torch.inf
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
        """Generate the replies, and yield after each token."""

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Sample]:
        draws = Draws(requests, sampling, self._stop_ids)
        for _ in self.steps(requests, draws):
            pass
        return draws.samples


def draw(
    logits: torch.Tensor, sampling: Sampling, uniforms: list[float]
) -> tuple[list[int], list[float]]:
    """Draw a token for each row by inverse transform sampling, from one random number a row."""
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
    """In vLLM's order: min-p, then top-k, then top-p."""
    vocabulary, peak = probabilities.shape[-1], probabilities.amax(-1, keepdim=True)
    probabilities = probabilities * (probabilities >= sampling.min_p * peak)
    likeliest, tokens = probabilities.topk(min(sampling.top_k or vocabulary, vocabulary))
    before = likeliest.cumsum(-1) - likeliest
    kept = likeliest * (before < sampling.top_p * likeliest.sum(-1, keepdim=True))
    return torch.zeros_like(probabilities).scatter_(1, tokens, kept)


class PlainPolicy(StepwiseSampler):
    """Sampling and log-probs through Transformers' own forward pass, for any architecture."""

    def __init__(self, model: Any, stop_ids: Collection[int]) -> None:
        super().__init__(stop_ids)
        self._model = model

    @contextmanager
    def session(self) -> Iterator[None]:
        was_training = self._model.training
        self._model.eval()
        try:
            yield
        finally:
            self._model.train(was_training)

    @torch.no_grad()
    def steps(self, requests: Sequence[Request], draws: Drawing) -> Iterator[None]:
        """Each distinct prompt is computed once, and a finished row leaves the batch."""
        device = self._model.device
        prompts = {ids: i for i, ids in enumerate({tuple(r.token_ids): 0 for r in requests})}
        tokens = pad_sequence([torch.tensor(ids) for ids in prompts], True, -1, "left").to(device)
        mask = (tokens >= 0).long()
        output = self._forward(tokens.clamp(min=0), mask, cache=None)
        rows = [prompts[tuple(request.token_ids)] for request in requests]
        logits = output.logits[rows, -1]
        while staying := draws.advance(logits):
            yield
            rows = [rows[row] for row in staying]
            if rows != list(range(len(mask))):
                output.past_key_values.reorder_cache(torch.tensor(rows, device=device))
            mask = torch.nn.functional.pad(mask[rows], (0, 1), value=1)
            tokens = torch.tensor(draws.last_tokens(), device=device)[:, None]
            output = self._forward(tokens, mask, output.past_key_values)
            logits, rows = output.logits[:, -1], list(range(len(rows)))

    def _forward(self, tokens: torch.Tensor, mask: torch.Tensor, cache: Any) -> Any:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        return self._model(
            input_ids=tokens,
            attention_mask=mask,
            position_ids=positions,
            past_key_values=cache,
            use_cache=True,
            logits_to_keep=1,
        )

    def split(self, transcripts: Sequence[Any], most_tokens: int) -> list[list[Any]]:
        """One transcript a pass, so nothing is padded and only one rollout's logits are held."""
        return [[transcript] for transcript in transcripts]

    def logprobs(self, transcripts: Sequence[Transcript], temperature: float) -> torch.Tensor:
        """The log-probs of the sampled tokens, one transcript after another."""
        rows = []
        for transcript in transcripts:
            ids = transcript.prompt_ids + transcript.completion_ids
            tokens = torch.tensor(ids, device=self._model.device)
            sampled = tokens.new_tensor(transcript.loss_mask).nonzero()[:, 0]
            sampled += len(transcript.prompt_ids)
            output = self._model(
                input_ids=tokens[None], logits_to_keep=sampled - 1, use_cache=False
            )
            logprobs = (output.logits[0].float() / temperature).log_softmax(-1)
            rows.append(logprobs.gather(1, tokens[sampled, None])[:, 0])
        return torch.cat(rows)
