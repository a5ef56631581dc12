"""Attention over a tree of transcripts, for training."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from art_unsloth.backends.portable.sizes import MOST_SPELLED_OUT_SCORES
from art_unsloth.backends.portable.tuned.decoder import Attend, Decoder

_LONGEST_MASKED = 640


def tree_attention(paths: list[list[int]], decoder: Decoder) -> Attend:
    """A transcript's own nodes, which are the tree's next ones, attend along its path."""
    branches, known = [], 0
    for path in paths:
        if own := sum(node >= known for node in path):
            branches.append((path, own))
            known += own
    # The first holds the shared prompt, and would pad all the others to its length.
    bundles = [_Bundle(each, decoder) for each in (branches[:1], branches[1:]) if each]

    def attend(_layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return torch.cat([bundle.attend(queries, keys, values) for bundle in bundles])

    return attend


class _Bundle:
    def __init__(self, branches: list[tuple[list[int], int]], decoder: Decoder) -> None:
        def padded(rows: list[Sequence[int]]) -> Tensor:
            return pad_sequence([torch.tensor(row) for row in rows], True).to(decoder.device)

        self._decoder = decoder
        self._keys = padded([path for path, _ in branches])
        self._queries = padded([path[-own:] for path, own in branches])
        self._real = padded([[1] * own for _, own in branches]).flatten().nonzero()[:, 0]
        count, length = self._keys.shape
        # A lone sequence needs no mask, which for a long one would be large.
        self._is_causal = count == 1 and self._queries.shape[1] == length
        self._is_causal &= not decoder.spells_out_attention or length > _LONGEST_MASKED
        if not self._is_causal:
            positions = padded([range(len(path) - own, len(path)) for path, own in branches])
            positions = positions.repeat_interleave(decoder.heads // decoder.kv_heads, 1)
            visible = torch.arange(length, device=decoder.device) <= positions[:, None, :, None]
            self._mask = visible.to(decoder.dtype).log()

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        count, kv_heads, size = len(self._keys), keys.shape[1], keys.shape[2]
        q = queries.index_select(0, self._queries.flatten())
        k, v = (
            each.index_select(0, self._keys.flatten())
            .view(count, -1, kv_heads, size)
            .transpose(1, 2)
            for each in (keys, values)
        )
        if self._is_causal:
            k, v = (each.repeat_interleave(q.shape[1] // kv_heads, 1) for each in (k, v))
            output = scaled_dot_product_attention(q.transpose(0, 1)[None], k, v, is_causal=True)
            return output[0].transpose(0, 1).flatten(1)
        rows = q.view(count, self._queries.shape[1], kv_heads, -1).transpose(1, 2)
        output = self._masked(rows.reshape(count, kv_heads, -1, size), k, v)
        return (
            output.reshape(rows.shape)
            .transpose(1, 2)
            .reshape(len(q), -1)
            .index_select(0, self._real)
        )

    def _masked(self, rows: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """The query heads that share a key head come as extra rows of one head."""
        scores = rows.shape[:3].numel() * keys.shape[2]
        if not self._decoder.spells_out_attention or scores > MOST_SPELLED_OUT_SCORES:
            return scaled_dot_product_attention(rows, keys, values, self._mask)
        # On a CPU, the fused kernel gains nothing from bfloat16, and plain products do.
        logits = (rows * rows.shape[3] ** -0.5) @ keys.transpose(2, 3)
        return logits.add_(self._mask).softmax(-1) @ values
