"""Log-probs of a group of transcripts, held as a tree so that a shared prompt is computed once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from art_unsloth.backends.memory import LOGITS_PER_CHUNK, MOST_SPELLED_OUT_SCORES
from art_unsloth.backends.portable.decoder import Attend, Decoder, Projection
from art_unsloth.types import Transcript

ROOT = -1
_LONGEST_MASKED = 640


class TokenTree:
    """Token sequences, with each shared prefix stored once. A node's ancestors come before it."""

    def __init__(self, rows: int) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self._creators: list[int] = []  # the row that added each node
        self._children: dict[tuple[int, int], int] = {}
        self._on_path = np.zeros((rows, 256), dtype=bool)

    def __len__(self) -> int:
        return len(self.tokens)

    def insert(self, row: int, tokens: Sequence[int], fresh_from: int = 0) -> list[int]:
        """Make `tokens` the row's whole sequence. Returns their nodes."""
        self._on_path[row] = False
        path = [ROOT]
        for token in tokens[:-1]:
            path.append(self.extend(row, path[-1], token))
        return [*path[1:], self.extend(row, path[-1], tokens[-1], fresh_from)]

    def extend(self, row: int, parent: int, token: int, fresh_from: int = 0) -> int:
        """The node for `token` after `parent`. One numbered below `fresh_from` is not reused."""
        node = self._children.get((parent, token), ROOT)
        if node < fresh_from:
            node = self._children[parent, token] = len(self.tokens)
            self.tokens.append(token)
            self.positions.append(0 if parent == ROOT else self.positions[parent] + 1)
            self._creators.append(row)
            if node == self._on_path.shape[1]:
                self._on_path = np.pad(self._on_path, ((0, 0), (0, node)))
        self._on_path[row, node] = True
        return node

    def path_of(self, node: int) -> np.ndarray:
        """A mask of this new node and its ancestors. It is only valid up to the node itself."""
        return self._on_path[self._creators[node]]

    def visibility(self, start: int, end: int) -> torch.Tensor:
        """For each node from `start` to `end`, a mask of itself and its ancestors."""
        not_later = np.arange(end) <= np.arange(start, end)[:, None]
        return torch.from_numpy(self._on_path[self._creators[start:end], :end] & not_later)


class TreeLogprobs:
    def __init__(self, decoder: Decoder, recompute: bool) -> None:
        self._decoder, self._recompute = decoder, recompute

    def split(self, transcripts: Sequence[Any], most_tokens: int) -> list[list[Any]]:
        """Split into passes of transcripts that share a prompt, whose tokens count only once."""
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
        """The log-probs of the sampled tokens, one transcript after another."""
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


def tree_attention(paths: list[list[int]], decoder: Decoder) -> Attend:
    """Attention in which the nodes that a transcript added attend along that transcript's path."""
    branches, known = [], 0
    for path in paths:
        if own := sum(node >= known for node in path):
            branches.append((path, own))
            known += own
    # The first branch holds the shared prompt. Batched with it, the others would be padded to it.
    bundles = [_Bundle(each, decoder) for each in (branches[:1], branches[1:]) if each]

    def attend(_layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return torch.cat([bundle.attend(queries, keys, values) for bundle in bundles])

    return attend


class _Bundle:
    """Branches of the tree whose attention is computed as one padded batch."""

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
