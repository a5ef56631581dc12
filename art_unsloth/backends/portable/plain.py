"""Sampling and log-probs through Transformers' own forward pass, for any architecture."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from art_unsloth.backends.drawing import Drawing, StepwiseSampler
from art_unsloth.types import Request, Transcript


class PlainPolicy(StepwiseSampler):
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
        """One at a time: nothing is padded, and only one rollout's logits are ever held."""
        return [[transcript] for transcript in transcripts]

    def logprobs(self, transcripts: Sequence[Transcript], temperature: float) -> torch.Tensor:
        """Of the sampled tokens, one transcript after another."""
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
