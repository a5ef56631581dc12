"""Llama's and Qwen's forward pass over a flat list of tokens, on the model's own weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

Lora = tuple[Tensor, Tensor]  # A and B, transposed and scaled, so that the term is x @ A @ B

_onednn = torch.ops.mkldnn
# Takes a layer's number and its queries, keys and values, each [tokens, heads, size], and returns
# [tokens, heads * size]. Only this function knows which token may attend to which.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
Adapter = list[list[Lora | None]]


class Projection:
    """Linear layers that share their input, run as one.

    The LoRA term is never merged into the weights, where bfloat16 would round a small one away.
    """

    def __init__(self, modules: Sequence[Any], dtype: torch.dtype, prepack: bool) -> None:
        self._modules, self._dtype = modules, dtype
        self.bases = [getattr(module, "base_layer", module) for module in modules]
        self.out_features: int = sum(base.out_features for base in self.bases)
        self._dense: list[Tensor] = []
        if prepack:  # for a few rows, a CPU is 1.5 to 4 times as fast on oneDNN's blocked layout
            self._dense = [_dense_weight(base).to(dtype) for base in self.bases]  # copies if 4-bit
            self._packed = _onednn._reorder_linear_weight(torch.cat(self._dense), 16)
            biases = [base.bias for base in self.bases]
            self._bias = None if biases[0] is None else torch.cat(biases).to(dtype)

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
        each = zip(self._dense, self.bases, self._modules, strict=True)
        return [(weight, base.bias, _adapter_of(module)) for weight, base, module in each]

    def __call__(self, x: Tensor, lora: Lora | None = None) -> Tensor:
        term = None if lora is None else x @ lora[0] @ lora[1]
        if self._dense:
            if torch.is_grad_enabled():
                return _ThroughPacked.apply(x, term, self)
            return self.packed_product(x, term)
        outputs = [base(x) for base in self.bases]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
        return output if term is None else output + term

    def input_gradient(self, gradient: Tensor) -> Tensor:
        """The input's gradient through the frozen weights alone."""
        weights = self._dense or [_dense_weight(base) for base in self.bases]
        parts = gradient.split([len(weight) for weight in weights], -1)
        total = parts[0] @ weights[0]
        for part, weight in zip(parts[1:], weights[1:], strict=True):
            total.addmm_(part, weight)
        return total

    def packed_product(self, x: Tensor, term: Tensor | None) -> Tensor:
        if term is None:
            return _onednn._linear_pointwise.default(x, self._packed, self._bias, "none", [], "")
        # The term is added before the result is rounded, so that even a tiny one counts.
        return _onednn._linear_pointwise.binary(x, term, self._packed, self._bias, "add")


class _ThroughPacked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, term: Tensor | None, layer: Projection) -> Tensor:
        ctx.layer = layer
        return layer.packed_product(x, term)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        for_x, for_term, _ = ctx.needs_input_grad
        x_gradient = ctx.layer.input_gradient(gradient) if for_x else None
        return x_gradient, gradient if for_term else None, None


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


class Decoder:
    def __init__(self, model: Any, prepack: bool) -> None:
        self._body = model.model
        self.device: torch.device = model.device
        self.dtype: torch.dtype = self._body.embed_tokens.weight.dtype
        self.heads: int = model.config.num_attention_heads
        self.kv_heads: int = model.config.num_key_value_heads
        self.head_size: int = self._body.layers[0].self_attn.head_dim
        self.is_prepacked = prepack
        self.head = Projection([model.lm_head], self.dtype, prepack)
        # Qwen2's biases make its attention scores so large that bfloat16 would round them badly.
        has_biases = self._body.layers[0].self_attn.k_proj.bias is not None
        self.spells_out_attention = prepack and self.dtype == torch.bfloat16 and not has_biases
        self._root_width = model.config.hidden_size**0.5
        self.epsilon = torch.tensor(
            model.config.rms_norm_eps**0.5 * self._root_width, device=self.device
        )
        self._final_norm = self._body.norm.weight.float() * self._root_width
        self.norms, self.projections = [], []
        for layer in self._body.layers:
            attention, mlp = layer.self_attn, layer.mlp
            fused = [
                [attention.q_proj, attention.k_proj, attention.v_proj],
                [attention.o_proj],
                [mlp.gate_proj, mlp.up_proj],
                [mlp.down_proj],
            ]
            self.projections.append([Projection(each, self.dtype, prepack) for each in fused])
            norms = (layer.input_layernorm, layer.post_attention_layernorm)
            self.norms.append([norm.weight.float() * self._root_width for norm in norms])
        self.layers = len(self.projections)
        # Qwen3 normalises each query and key. Each layer's weights have a row for every head.
        self.head_norms = [
            torch.cat(
                [
                    own.q_norm.weight.expand(self.heads, -1),
                    own.k_norm.weight.expand(self.kv_heads, -1),
                ]
            ).float()
            for own in (layer.self_attn for layer in self._body.layers)
            if hasattr(own, "q_norm")
        ]
        self._head_epsilon: float = model.config.rms_norm_eps

    def adapter(self) -> Adapter:
        """The model's LoRA weights as they are now, in the form that `forward` takes."""
        return [[projection.lora() for projection in layer] for layer in self.projections]

    def forward(
        self,
        tokens: list[int],
        positions: list[int],
        attend: Attend,
        adapter: Adapter,
        recompute: bool = False,
    ) -> Tensor:
        """Each token's last hidden state, ready for `head`."""
        hidden, cos, sin = self.embed(tokens, positions, self.dtype)
        for index, loras in enumerate(adapter):
            inputs = (index, hidden, cos, sin, attend, loras)
            if recompute:
                hidden = checkpoint(self._layer, *inputs, use_reentrant=False)
            else:
                hidden = self._layer(*inputs)
        return self.finish(hidden)

    def embed(
        self, tokens: list[int], positions: list[int], dtype: torch.dtype
    ) -> tuple[Tensor, ...]:
        """The float32 embeddings, and the cosines and sines of their positions."""
        hidden = self._body.embed_tokens.weight[torch.tensor(tokens, device=self.device)].float()
        angles = self._body.rotary_emb(hidden, torch.tensor([positions], device=self.device))
        cos, sin = (each[0, :, None].to(dtype) for each in angles)
        sin[..., : self.head_size // 2] *= -1  # so that rotating is a roll and two products
        return hidden, cos, sin

    def finish(self, hidden: Tensor) -> Tensor:
        return self._normalised(hidden, self._final_norm)

    def _layer(
        self,
        index: int,
        hidden: Tensor,
        cos: Tensor,
        sin: Tensor,
        attend: Attend,
        loras: list[Lora | None],
    ) -> Tensor:
        to_heads, from_heads, up, down = self.projections[index]
        before_attention, before_mlp = self.norms[index]
        heads = to_heads(self._normalised(hidden, before_attention), loras[0])
        heads = heads.view(len(hidden), -1, self.head_size)
        plain, values = heads.split_with_sizes([self.heads + self.kv_heads, self.kv_heads], 1)
        if self.head_norms:
            plain = functional.rms_norm(plain.float(), [self.head_size], eps=self._head_epsilon)
            plain = (plain * self.head_norms[index]).to(self.dtype)
        rotated = torch.addcmul(plain * cos, plain.roll(self.head_size // 2, -1), sin)
        queries, keys = rotated.split_with_sizes([self.heads, self.kv_heads], 1)
        hidden = hidden + from_heads(attend(index, queries, keys, values), loras[1])
        gate, raised = up(self._normalised(hidden, before_mlp), loras[2]).chunk(2, -1)
        return hidden + down(functional.silu(gate) * raised, loras[3])

    def _normalised(self, hidden: Tensor, weight: Tensor) -> Tensor:
        normalise = _RmsNorm.apply if torch.is_grad_enabled() else _RmsNorm.forward
        return normalise(hidden, weight, self.epsilon)[0].to(self.dtype)


class _RmsNorm(torch.autograd.Function):
    """Takes half the operations of torch's RMSNorm, which a CPU does not fuse. Frozen weight."""

    @staticmethod
    def forward(hidden: Tensor, weight: Tensor, epsilon: Tensor) -> tuple[Tensor, Tensor]:
        inverse = (
            torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).hypot_(epsilon).reciprocal_()
        )
        return (hidden * inverse).mul_(weight), inverse

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs[:2], output[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> Any:
        hidden, weight, inverse = ctx.saved_tensors
        scaled = (gradient * weight).mul_(inverse)
        along = torch.linalg.vecdot(scaled, hidden)[:, None] * inverse.square()
        return scaled.addcmul_(hidden, along, value=-1), None, None
