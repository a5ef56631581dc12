"""The values that bitsandbytes' 4-bit weights stand for."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import Conv1D

from art_unsloth.deploy.export.model import Model, skeleton


def unpack(packed: torch.Tensor, state: dict[str, torch.Tensor]) -> torch.Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    return dequantize_4bit(packed, QuantState.from_dict(state, packed.device)).float()


def as_trained(base: Model, dtype: torch.dtype, cache: Path) -> Model:
    """Rounded to NF4 as loading with load_in_4bit does: every linear layer but the head.

    Packing is slow, and each weight is read several times, so the packed ones are kept in `cache`.
    """
    from bitsandbytes.functional import quantize_4bit

    modules = skeleton(base.config)
    is_transposed = {
        f"{name}.weight": isinstance(module, Conv1D)
        for name, module in modules.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and module is not modules.get_output_embeddings()
    }

    def turned(name: str, weight: torch.Tensor) -> torch.Tensor:
        return weight.T.contiguous() if is_transposed[name] else weight

    def read(name: str) -> torch.Tensor:
        if name not in is_transposed:
            return base.read(name)
        if not (file := cache / f"{name}.nf4").exists():
            weight = turned(name, base.read(name).to(dtype))
            packed, state = quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
            save_file({"packed": packed, **state.as_dict(packed=True)}, file)
        saved = load_file(file)
        return turned(name, unpack(saved.pop("packed"), saved))

    return replace(base, read=read)
