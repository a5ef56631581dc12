"""Loaded inside `vllm serve` on a GPU without bfloat16.

The bitsandbytes plugin multiplies 4-bit weights in bfloat16 whatever the model's type, and such a
GPU only emulates that. Importing this module makes it multiply in the model's own type.
"""

from typing import Any

import torch
from vllm_bnb_plugin.quantization import linear


class Extension:
    """What --worker-extension-cls names, so that each of vLLM's workers imports this module."""


def _multiply(_self: Any, layer: Any, x: torch.Tensor, bias: Any = None) -> torch.Tensor:
    weight, rows = layer.weight, x.reshape(-1, x.shape[-1])
    width = sum(state.shape[0] for state in weight.bnb_quant_state.values())
    product = rows.new_empty(rows.shape[0], width)
    linear.apply_bnb_4bit(rows, weight, weight.bnb_shard_offsets, product)
    product = product.view(*x.shape[:-1], width)
    return product if bias is None else product + bias


linear.BitsAndBytesLinearMethod._apply_4bit_weight = _multiply
