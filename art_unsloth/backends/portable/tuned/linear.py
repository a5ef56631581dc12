"""Frozen matrices and their LoRA terms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Lora = tuple[Tensor, Tensor]  # A and B, transposed and scaled, so that the term is x @ A @ B

_onednn = torch.ops.mkldnn


class Projection:
    """Linear layers that share their input, run as one.

    The LoRA term is never merged into the weights, where bfloat16 would round a small one away.
    """

    def __init__(self, modules: Sequence[Any], dtype: torch.dtype, prepack: bool) -> None:
        self._modules, self._dtype = modules, dtype
        self.bases = [getattr(module, "base_layer", module) for module in modules]
        self._packed = _PackedWeight(self.bases, dtype) if prepack else None
        self.out_features: int = sum(base.out_features for base in self.bases)

    def lora(self) -> Lora | None:
        pairs = [_adapter_of(module) for module in self._modules]
        if not any(pairs):
            return None
        downs = [pair[0] for pair in pairs if pair]
        ups = [
            pair[1] if pair else downs[0].new_zeros(base.out_features, 0)
            for pair, base in zip(pairs, self.bases, strict=True)
        ]
        return torch.cat(downs).to(self._dtype).T, torch.block_diag(*ups).to(self._dtype).T

    def parts(self) -> list[tuple[Tensor, Tensor | None, tuple[Tensor, Tensor] | None]]:
        """Each prepacked layer's unquantised weight, its bias, and its A and scaled B."""
        assert self._packed
        each = zip(self._packed.dense, self.bases, self._modules, strict=True)
        return [(weight, base.bias, _adapter_of(module)) for weight, base, module in each]

    def __call__(self, x: Tensor, lora: Lora | None = None) -> Tensor:
        term = None if lora is None else x @ lora[0] @ lora[1]
        if self._packed is not None:
            if torch.is_grad_enabled():
                return _ThroughPacked.apply(x, term, self._packed)
            return self._packed.forward(x, term)
        outputs = [base(x) for base in self.bases]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
        return output if term is None else output + term

    def input_gradient(self, gradient: Tensor) -> Tensor:
        """Of the frozen part."""
        if self._packed is not None:
            return self._packed.backward(gradient)
        return _through(gradient, [_dense_weight(base) for base in self.bases])


class _PackedWeight:
    """In oneDNN's blocked layout, which a CPU multiplies a few rows by 1.5 to 4 times as fast."""

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype) -> None:
        self.dense = [_dense_weight(layer).to(dtype) for layer in layers]  # no copy, unless 4-bit
        self._weight = _onednn._reorder_linear_weight(torch.cat(self.dense), 16)
        biases = [layer.bias for layer in layers]
        self._bias = None if biases[0] is None else torch.cat(biases).to(dtype)

    def forward(self, x: Tensor, term: Tensor | None) -> Tensor:
        if term is None:
            return _onednn._linear_pointwise.default(x, self._weight, self._bias, "none", [], "")
        # Added before the result is rounded, so that a term of any size still counts.
        return _onednn._linear_pointwise.binary(x, term, self._weight, self._bias, "add")

    def backward(self, gradient: Tensor) -> Tensor:
        return _through(gradient, self.dense)


def _through(gradient: Tensor, weights: list[Tensor]) -> Tensor:
    return gradient @ (weights[0] if len(weights) == 1 else torch.cat(weights))


class _ThroughPacked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, term: Tensor | None, weight: _PackedWeight) -> Tensor:
        ctx.weight = weight
        return weight.forward(x, term)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        for_x, for_term, _ = ctx.needs_input_grad
        return (
            ctx.weight.backward(gradient) if for_x else None,
            gradient if for_term else None,
            None,
        )


def _adapter_of(module: Any) -> tuple[Tensor, Tensor] | None:
    if not hasattr(module, "lora_A"):
        return None
    up = module.lora_B["default"].weight * module.scaling["default"]
    return module.lora_A["default"].weight, up


def _dense_weight(layer: Any) -> Tensor:
    if (state := getattr(layer.weight, "quant_state", None)) is None:
        return layer.weight.detach()
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(layer.weight.data, state)
