"""Differentiable log-probs of a group of transcripts, as one tree."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from art_unsloth.backends.portable.tuned.decoder import Attend, Decoder
from art_unsloth.backends.portable.tuned.linear import Projection
from art_unsloth.backends.portable.tuned.tree import TokenTree
from art_unsloth.types import Transcript

# Attention over a tree's branches is dense, so its cost grows with their total length squared.
_BRANCH_TOKENS_PER_TREE = 1024
_LOGITS_PER_CHUNK = 2**23


class TreeLogprobs:
    def __init__(self, decoder: Decoder, recompute: bool) -> None:
        self._decoder, self._recompute = decoder, recompute

    def split(self, transcripts: Sequence[Any], limit: int) -> list[list[Any]]:
        """Runs of transcripts with one prompt."""
        parts: list[list[Any]] = []
        tokens = 0
        for transcript in transcripts:
            tokens += len(transcript.completion_ids)
            if (
                parts
                and parts[-1][0].prompt_ids == transcript.prompt_ids
                and len(parts[-1]) < limit
                and tokens <= _BRANCH_TOKENS_PER_TREE
            ):
                parts[-1].append(transcript)
            else:
                parts.append([transcript])
                tokens = 0
        return parts

    def logprobs(self, transcripts: Sequence[Transcript], temperature: float) -> Tensor:
        """Of the sampled tokens, one transcript after another."""
        decoder = self._decoder
        tree = TokenTree(len(transcripts))
        trunk, nodes, targets = 0, [], []
        for row, transcript in enumerate(transcripts):
            path = tree.insert(row, (transcript.prompt_ids + transcript.completion_ids)[:-1])
            trunk = trunk or len(path)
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
            _tree_attention(tree, trunk, decoder),
            decoder.adapter(),
            recompute=self._recompute and torch.is_grad_enabled(),
        )
        chosen = torch.tensor([nodes, targets], dtype=torch.long, device=decoder.device)
        return _ChosenLogprobs.apply(hidden[chosen[0]], chosen[1], decoder.head, temperature)


def _tree_attention(tree: TokenTree, trunk: int, decoder: Decoder) -> Attend:
    """The first transcript is an ordinary causal sequence; only the branches need a mask."""
    mask = tree.visibility(trunk, len(tree)).to(decoder.device, decoder.dtype).log()
    sharing = decoder.heads // decoder.kv_heads

    def attend(_layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        q = queries.transpose(0, 1)[None]
        k, v = (each.transpose(0, 1).repeat_interleave(sharing, 0)[None] for each in (keys, values))
        output = scaled_dot_product_attention(
            q[:, :, :trunk], k[:, :, :trunk], v[:, :, :trunk], is_causal=True
        )
        if len(mask):
            output = torch.cat(
                [output, scaled_dot_product_attention(q[:, :, trunk:], k, v, mask)], 2
            )
        return output[0].transpose(0, 1).flatten(1)

    return attend


class _ChosenLogprobs(torch.autograd.Function):
    """The head is frozen, so each chunk's gradient can be taken at once and its logits dropped."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, targets: Tensor, head: Projection, temperature: float
    ) -> Tensor:
        logprobs = hidden.new_empty(len(hidden), dtype=torch.float32)
        ctx.slopes = torch.empty_like(hidden)
        size = max(1, _LOGITS_PER_CHUNK // head.out_features)
        for start in range(0, len(hidden), size):
            chunk = slice(start, start + size)
            every = head(hidden[chunk]).float().div_(temperature).log_softmax(-1)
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
