"""Sampling with one append-only key-value cache for each tree of episodes."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from art_unsloth.backends.drawing import Drawing, StepwiseSampler
from art_unsloth.backends.portable.sizes import EPISODES_PER_TREE
from art_unsloth.backends.portable.tuned.decoder import Adapter, Decoder
from art_unsloth.backends.portable.tuned.native import NativeDecoder, can_decode_natively
from art_unsloth.backends.portable.tuned.tree import TokenTree
from art_unsloth.types import Request

_TOKENS_PER_PASS = 1024  # bounds the activations and the mask while prompts are read


class _CachedTree(TokenTree):
    def __init__(self, decoder: Decoder) -> None:
        super().__init__(EPISODES_PER_TREE)
        self.computed = 0
        self._decoder = decoder
        shape = (decoder.layers, 2, 1, decoder.kv_heads, 0, decoder.head_size)
        self._cache = torch.empty(shape, dtype=decoder.dtype, device=decoder.device)

    def begin_pass(self, count: int) -> slice:
        """Get ready to compute the next `count` nodes, and return them."""
        start, end = self.computed, self.computed + count
        self._make_room()
        self._new = self._cache[:, :, 0, :, start:end].transpose(2, 3).flatten(0, 1).unbind()
        self._all = self._cache[..., :end, :].flatten(0, 1).unbind()
        # The query heads that share a key head are run as extra rows of one head.
        sharing = self._decoder.heads // self._decoder.kv_heads
        visible = self.visibility(start, end).repeat_interleave(sharing, 0)
        self._mask = visible.to(self._cache).log()
        self.computed = end
        return slice(start, end)

    def claim(self, node: int) -> tuple[Tensor, np.ndarray, int]:
        """For the native step, which fills in the cache itself."""
        self._make_room()
        self.computed = max(self.computed, node + 1)
        return self._cache, self.path_of(node), node

    def _make_room(self) -> None:
        if len(self) > self._cache.shape[4]:
            shape = list(self._cache.shape)
            shape[4] = len(self) + max(256, len(self) // 2)
            old, self._cache = self._cache, self._cache.new_empty(shape)
            self._cache[..., : self.computed, :] = old[..., : self.computed, :]

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        count, kv_heads, size = keys.shape
        self._new[2 * layer].copy_(keys)
        self._new[2 * layer + 1].copy_(values)
        rows = queries.view(count, kv_heads, -1).transpose(0, 1).reshape(1, kv_heads, -1, size)
        output = scaled_dot_product_attention(
            rows, self._all[2 * layer], self._all[2 * layer + 1], self._mask
        )
        return output.reshape(kv_heads, count, -1).transpose(0, 1).reshape(count, -1)


class TreeSampler(StepwiseSampler):
    def __init__(self, decoder: Decoder, stop_ids: Collection[int]) -> None:
        super().__init__(stop_ids)
        self._decoder = decoder
        self.decodes_natively = can_decode_natively(decoder)
        self._adapter: Adapter = []
        self._native: NativeDecoder | None = None
        self._trees: dict[int, _CachedTree] = {}
        self._asked: dict[int, list[int]] = {}

    @contextmanager
    def session(self) -> Iterator[None]:
        with torch.no_grad():
            self._adapter = self._decoder.adapter()
            self._native = NativeDecoder(self._decoder) if self.decodes_natively else None
        try:
            yield
        finally:
            self._adapter, self._trees, self._native = [], {}, None

    @torch.inference_mode()
    def steps(self, requests: Sequence[Request], draws: Drawing) -> Iterator[None]:
        """If it is dropped at a pause, a later call goes on from the cache."""
        self._forget_finished(requests)
        places = [self._place(request.episode) for request in requests]
        tips = [
            tree.insert(row, request.token_ids, fresh_from=tree.computed)[-1]
            for (tree, row), request in zip(places, requests, strict=True)
        ]
        logits = self._logits([tree for tree, _ in places], tips)
        while staying := draws.advance(logits):
            yield
            places = [places[index] for index in staying]
            tips = [
                tree.extend(row, tips[index], token, fresh_from=tree.computed)
                for (tree, row), index, token in zip(
                    places, staying, draws.last_tokens(), strict=True
                )
            ]
            step = self._native_logits if self._native else self._logits
            logits = step([tree for tree, _ in places], tips)

    def _forget_finished(self, requests: Sequence[Request]) -> None:
        """A tree that no request carries on only holds episodes that are over."""
        continued = {
            request.episode // EPISODES_PER_TREE
            for request in requests
            if (before := self._asked.get(request.episode))
            and request.token_ids[: len(before)] == before != request.token_ids
        }
        self._trees = {number: tree for number, tree in self._trees.items() if number in continued}
        self._asked = {k: x for k, x in self._asked.items() if k // EPISODES_PER_TREE in continued}
        self._asked |= {request.episode: request.token_ids for request in requests}

    def _place(self, episode: int) -> tuple[_CachedTree, int]:
        number, row = divmod(episode, EPISODES_PER_TREE)
        if number not in self._trees:
            self._trees[number] = _CachedTree(self._decoder)
        return self._trees[number], row

    def _logits(self, trees: list[_CachedTree], tips: list[int]) -> Tensor:
        """Compute every new node, and return the logits that follow the tips."""
        wanted = set(zip(trees, tips, strict=True))
        states: dict[tuple[_CachedTree, int], Tensor] = {}
        while work := self._next_pass(trees):
            hidden = self._forward(work)
            nodes = [(tree, node) for tree, span in work for node in range(span.start, span.stop)]
            states |= {node: hidden[i] for i, node in enumerate(nodes) if node in wanted}
        return self._decoder.head(
            torch.stack([states[tip] for tip in zip(trees, tips, strict=True)])
        )

    def _native_logits(self, trees: list[_CachedTree], tips: list[int]) -> Tensor:
        """For when the tips are the only new nodes."""
        assert self._native
        wanted = list(zip(trees, tips, strict=True))
        distinct = {tip: row for row, tip in enumerate(dict.fromkeys(wanted))}
        hidden = self._native.step(
            [tree.tokens[node] for tree, node in distinct],
            [tree.positions[node] for tree, node in distinct],
            [tree.claim(node) for tree, node in distinct],
        )
        return self._decoder.head(hidden[[distinct[tip] for tip in wanted]])

    def _next_pass(self, trees: list[_CachedTree]) -> list[tuple[_CachedTree, slice]]:
        work, room = [], _TOKENS_PER_PASS
        for tree in dict.fromkeys(trees):
            if count := min(len(tree) - tree.computed, room):
                work.append((tree, tree.begin_pass(count)))
                room -= count
        return work

    def _forward(self, work: list[tuple[_CachedTree, slice]]) -> Tensor:
        counts = [span.stop - span.start for _, span in work]

        def attend(layer: int, *heads: Tensor) -> Tensor:
            if len(work) == 1:
                return work[0][0].attend(layer, *heads)
            parts = zip(work, *(each.split_with_sizes(counts) for each in heads), strict=True)
            return torch.cat([tree.attend(layer, *own) for (tree, _), *own in parts])

        tokens = [token for tree, span in work for token in tree.tokens[span]]
        positions = [position for tree, span in work for position in tree.positions[span]]
        return self._decoder.forward(tokens, positions, attend, self._adapter)
