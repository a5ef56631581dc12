"""Sampling with one append-only key-value cache for each tree of episodes.

On a suitable CPU, a decoding step is one call into decode_step.c. Elsewhere it goes through torch.
"""

import ctypes
import functools
import hashlib
import logging
import os
import subprocess
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from art_unsloth.backends.decoding import Drawing, StepwiseSampler
from art_unsloth.backends.hardware import cache_folder, cpu_has_fast_bfloat16
from art_unsloth.backends.memory import EPISODES_PER_TREE
from art_unsloth.backends.portable.decoder import Adapter, Decoder
from art_unsloth.backends.portable.tree import TokenTree
from art_unsloth.types import Request

_TOKENS_PER_PASS = 1024  # bounds the activations and the mask while prompts are read
logger = logging.getLogger(__name__)

_SOURCE = Path(__file__).with_name("decode_step.c")
_FLAGS = ["-O3", "-fopenmp", "-shared", "-fPIC", "-fno-strict-aliasing", "-mfma", "-lm"]
_INSTRUCTIONS = {torch.bfloat16: "-mavx512bf16", torch.float32: "-mavx2"}
_ROWS = _BLOCK = 16
_MAX_HEAD, _MAX_RANK = 256, 512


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
        """The caller may stop iterating early. A later call then continues from the cache."""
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
        """Drop each tree that no request continues, as all its episodes are over."""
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
        """Like `_logits`, but in C. The tips have to be the only new nodes."""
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


@functools.cache
def _library(dtype: torch.dtype) -> ctypes.CDLL | None:
    flags = [*_FLAGS, _INSTRUCTIONS[dtype]]
    sources = [file.read_bytes() for file in sorted(_SOURCE.parent.glob("*.[ch]"))]
    digest = hashlib.sha256(repr([sources, flags]).encode()).hexdigest()[:16]
    built = cache_folder() / f"decode_step-{digest}.so"
    try:
        if not built.exists():
            built.parent.mkdir(parents=True, exist_ok=True)
            partial = built.with_suffix(f".{os.getpid()}")
            # gcc, because its OpenMP shares torch's threads, and another's would fight them.
            subprocess.run(["gcc", _SOURCE, *flags, "-o", partial], check=True, capture_output=True)
            partial.replace(built)
        return ctypes.CDLL(str(built))
    except (OSError, subprocess.CalledProcessError):
        logger.info("With gcc 10 or newer installed, sampling would be about twice as fast.")
        return None


def can_decode_natively(decoder: Decoder) -> bool:
    linears = [base for layer in decoder.projections for each in layer for base in each.bases]
    has_avx2 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return (
        decoder.is_prepacked
        and {torch.bfloat16: cpu_has_fast_bfloat16(), torch.float32: has_avx2}.get(
            decoder.dtype, False
        )
        and not decoder.head_norms
        and decoder.head_size % 32 == 0
        and decoder.head_size <= _MAX_HEAD
        and all(linear.out_features % _BLOCK == 0 for linear in linears)
        and _library(decoder.dtype) is not None
    )


class NativeDecoder:
    """Calls decode_step.c, with the adapter as it is when this object is made."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._held: list[Tensor] = []  # C has only their addresses
        self._room = max(b.out_features for each in decoder.projections[0] for b in each.bases)
        self._scratch = torch.zeros(4 * self._room, _ROWS)
        fields: list[int] = []  # those of C's Layer, each 64 bits wide
        for projections, norms in zip(decoder.projections, decoder.norms, strict=True):
            for projection in projections:
                for weight, bias, lora in projection.parts():
                    fields += self._linear(weight, bias, lora)
            fields += map(self._address, norms)
        self._layers = torch.tensor(fields)

    def step(
        self, tokens: list[int], positions: list[int], rows: Sequence[tuple[Tensor, Any, int]]
    ) -> Tensor:
        """As `Decoder.forward`, for tokens whose ancestors are all in the cache.

        A row is its tree's cache, a mask of the nodes on its path, and its own node.
        """
        decoder, library = self._decoder, _library(self._decoder.dtype)
        assert library
        hidden, cos, sin = decoder.embed(tokens, positions, torch.float32)
        angles = torch.cat([cos[:, 0], sin[:, 0]], 1)
        for start in range(0, len(rows), _ROWS):
            some, count = slice(start, start + _ROWS), min(_ROWS, len(rows) - start)
            state, turns = (
                pad(x[some].T, (0, _ROWS - count)).contiguous() for x in (hidden, angles)
            )
            table = torch.tensor(
                [
                    (cache.data_ptr(), path.ctypes.data, cache.shape[4], node)
                    for cache, path, node in rows[some]
                ]
            )
            library.decode_step(
                *(_pointer(self._layers), decoder.layers, _pointer(table), count),
                *(_pointer(state), _pointer(turns), decoder.head_size),
                *(ctypes.c_float(decoder.epsilon.item()), _pointer(self._scratch), self._room),
                torch.get_num_threads(),
            )
            hidden[some] = state.T[:count]
        return decoder.finish(hidden)

    def _linear(
        self, weight: Tensor, bias: Tensor | None, lora: tuple[Tensor, Tensor] | None
    ) -> list[int]:
        down = up = rank = 0
        if lora:
            spare = -len(lora[0]) % _BLOCK
            if (rank := len(lora[0]) + spare) > _MAX_RANK:
                raise ValueError(f"a rank of {rank} would overrun the buffer in C")
            down = self._address(pad(lora[0], (0, 0, 0, spare)).to(self._decoder.dtype))
            up = self._address(pad(lora[1], (0, spare)).to(self._decoder.dtype))
        biases = 0 if bias is None else self._address(bias.float())
        return [self._address(weight), down, up, biases, *weight.shape, rank]

    def _address(self, tensor: Tensor) -> int:
        self._held.append(tensor.contiguous())
        return self._held[-1].data_ptr()


def _pointer(tensor: Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())
