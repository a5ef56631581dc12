"""Building and calling decode_step.c. Where that cannot be done, sampling stays with torch."""

import ctypes
import functools
import hashlib
import logging
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from art_unsloth.backends.hardware import cache_folder, cpu_has_fast_bfloat16
from art_unsloth.backends.portable.tuned.decoder import Decoder

logger = logging.getLogger(__name__)

_SOURCE = Path(__file__).with_name("decode_step.c")
_FLAGS = ["-O3", "-fopenmp", "-shared", "-fPIC", "-fno-strict-aliasing", "-mavx512bf16", "-mfma"]
_ROWS = _BLOCK = 16
_MAX_HEAD, _MAX_RANK = 256, 512


@functools.cache
def _library() -> ctypes.CDLL | None:
    digest = hashlib.sha256(_SOURCE.read_bytes() + repr(_FLAGS).encode()).hexdigest()[:16]
    built = cache_folder() / f"decode_step-{digest}.so"
    try:
        if not built.exists():
            built.parent.mkdir(parents=True, exist_ok=True)
            partial = built.with_suffix(f".{os.getpid()}")
            # gcc, because its OpenMP shares torch's threads, and another's would fight them.
            subprocess.run(
                ["gcc", *_FLAGS, _SOURCE, "-o", partial], check=True, capture_output=True
            )
            partial.replace(built)
        return ctypes.CDLL(str(built))
    except (OSError, subprocess.CalledProcessError):
        logger.info("With gcc 10 or newer installed, sampling would be about twice as fast.")
        return None


def can_decode_natively(decoder: Decoder) -> bool:
    linears = [base for layer in decoder.projections for each in layer for base in each.bases]
    return (
        decoder.is_prepacked
        and decoder.dtype == torch.bfloat16
        and cpu_has_fast_bfloat16()
        and decoder.head_size % 32 == 0
        and decoder.head_size <= _MAX_HEAD
        and all(linear.out_features % _BLOCK == 0 for linear in linears)
        and _library() is not None
    )


class NativeDecoder:
    """With the adapter as it is when this is made."""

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
        decoder, library = self._decoder, _library()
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
            down = self._address(pad(lora[0], (0, 0, 0, spare)).bfloat16())
            up = self._address(pad(lora[1], (0, spare)).bfloat16())
        biases = 0 if bias is None else self._address(bias.float())
        return [self._address(weight), down, up, biases, *weight.shape, rank]

    def _address(self, tensor: Tensor) -> int:
        self._held.append(tensor.contiguous())
        return self._held[-1].data_ptr()


def _pointer(tensor: Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())
