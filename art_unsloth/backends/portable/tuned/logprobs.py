"""Differentiable log-probs of a group of transcripts, as one tree."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from art_unsloth.backends.portable.sizes import LOGITS_PER_CHUNK
from art_unsloth.backends.portable.tuned.attention import tree_attention
from art_unsloth.backends.portable.tuned.decoder import Decoder
from art_unsloth.backends.portable.tuned.linear import Projection
from art_unsloth.backends.portable.tuned.tree import TokenTree
from art_unsloth.types import Transcript


class TreeLogprobs:
    def __init__(self, decoder: Decoder, recompute: bool) -> None:
        self._decoder, self._recompute = decoder, recompute

    def split(self, transcripts: Sequence[Any], most_tokens: int) -> list[list[Any]]:
        """Runs of transcripts with one prompt, which counts once."""
        parts: list[list[Any]] = []
        tokens = 0
        for transcript in transcripts:
            tokens += len(transcript.completion_ids)
            if parts and parts[-1][0].prompt_ids == transcript.prompt_ids and tokens <= most_tokens:
                parts[-1].append(transcript)
            else:
                parts.append([transcript])
                tokens = len(transcript.prompt_ids) + len(transcript.completion_ids)
        return parts

    def logprobs(self, transcripts: Sequence[Transcript], temperature: float) -> Tensor:
        """Of the sampled tokens, one transcript after another."""
        decoder = self._decoder
        tree = TokenTree(len(transcripts))
        paths, nodes, targets = [], [], []
        for row, transcript in enumerate(transcripts):
            path = tree.insert(row, (transcript.prompt_ids + transcript.completion_ids)[:-1])
            paths.append(path)
            before = path[len(transcript.prompt_ids) - 1 :]
            for node, token, mask in zip(
                before, transcript.completion_ids, transcript.loss_mask, strict=True
            ):
                if mask:
                    nodes.append(node)
                    targets.append(token)
        hidden = decoder.forward(
            tree.tokens,
            tree.positions,
            tree_attention(paths, decoder),
            decoder.adapter(),
            recompute=self._recompute and torch.is_grad_enabled(),
        )
        chosen = torch.tensor([nodes, targets], dtype=torch.long, device=decoder.device)
        return _ChosenLogprobs.apply(hidden[chosen[0]], chosen[1], decoder.head, temperature)


class _ChosenLogprobs(torch.autograd.Function):
    """The head is frozen, so each chunk's gradient can be taken at once and its logits dropped."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, targets: Tensor, head: Projection, temperature: float
    ) -> Tensor:
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        ctx.slopes = torch.empty_like(hidden)
        size = max(1, LOGITS_PER_CHUNK // head.out_features)
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            every = head(hidden[chunk]).float()
            every = (every if temperature == 1 else every.div_(temperature)).log_softmax(-1)
            chosen = every.gather(1, targets[chunk, None])
            logprobs[chunk] = chosen[:, 0]
            if ctx.needs_input_grad[0]:
                # The slope of log p(target) in the logits is one-hot minus the probabilities.
                surplus = every.exp_().scatter_(1, targets[chunk, None], chosen.expm1())
                ctx.slopes[chunk] = head.input_gradient(surplus.to(hidden.dtype)) / -temperature
        return logprobs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return (ctx.slopes * gradient[:, None]).to(ctx.slopes.dtype), None, None, None
