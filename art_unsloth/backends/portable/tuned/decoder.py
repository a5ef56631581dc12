"""The Llama and Qwen2 forward pass over a flat list of tokens, on the model's own weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from art_unsloth.backends.portable.tuned.linear import Lora, Projection

# From a layer's number and its queries, keys and values, each [tokens, heads, size], to
# [tokens, heads * size]. It alone knows which token may see which.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
Adapter = list[list[Lora | None]]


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
        rotated = torch.addcmul(plain * cos, plain.roll(self.head_size // 2, -1), sin)
        queries, keys = rotated.split_with_sizes([self.heads, self.kv_heads], 1)
        hidden = hidden + from_heads(attend(index, queries, keys, values), loras[1])
        gate, raised = up(self._normalised(hidden, before_mlp), loras[2]).chunk(2, -1)
        return hidden + down(functional.silu(gate) * raised, loras[3])

    def _normalised(self, hidden: Tensor, weight: Tensor) -> Tensor:
        normalise = _RmsNorm.apply if torch.is_grad_enabled() else _RmsNorm.forward
        return normalise(hidden, weight, self.epsilon)[0].to(self.dtype)


class _RmsNorm(torch.autograd.Function):
    """In half the operations of torch's own, which is not fused on a CPU. The weight is frozen."""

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
