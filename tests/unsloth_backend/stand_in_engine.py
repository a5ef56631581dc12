"""Stands where `vllm.LLM` would, as the real engine takes a third of a second a token here.

It lays its weights out as vLLM does, so Unsloth's loader shares them as it would on a GPU. It
knows the adapter only through the request it is handed, which vLLM's own code reads.
"""

import copy
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from safetensors.torch import load_file
from torch import nn
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from vllm import CompletionOutput, EngineArgs, SamplingParams
from vllm.config import CacheConfig, LoRAConfig
from vllm.logprobs import Logprob
from vllm.lora import request as lora_requests
from vllm.lora.lora_model import LoRAModel
from vllm.lora.peft_helper import PEFTHelper

_FUSED = {
    "self_attn": {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "o_proj": ("o_proj",)},
    "mlp": {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)},
}


class StandInEngine:
    started: ClassVar[list] = []

    def __init__(self, **options):
        self.arguments = arguments = EngineArgs(**options)
        if arguments.enable_sleep_mode and self.started:
            raise AssertionError("CuMem allocator can only be used for one instance per process.")
        assert arguments.logprobs_mode == "processed_logprobs"
        CacheConfig(gpu_memory_utilization=arguments.gpu_memory_utilization)
        self._lora_config = LoRAConfig(max_lora_rank=arguments.max_lora_rank)
        self.network = Network(arguments)
        self.events, self._queued = [], {}
        self.adapters = {}  # by id, as in vLLM: a request with a known id is not read again
        self.asleep = False
        worker = SimpleNamespace(model_runner=SimpleNamespace(model=self.network))
        core = SimpleNamespace(model_executor=SimpleNamespace(driver_worker=worker))
        self.llm_engine = SimpleNamespace(
            engine_core=SimpleNamespace(engine_core=core),
            vllm_config=SimpleNamespace(model_config=arguments, lora_config=self._lora_config),
            is_sleeping=lambda: self.asleep,
            add_request=self._add_request,
            step=self._step,
            abort_request=lambda _: self._queued.clear(),
        )
        self.started.append(self)

    def sleep(self, level=1):
        assert self.arguments.enable_sleep_mode, "the engine was started without sleep mode"
        if not self.asleep:
            self.events.append("sleep")
        self.asleep = True

    def wake_up(self, tags=None):
        if self.asleep:
            self.events.append("wake")
        self.asleep = False

    def generate(self, *_, **__):
        """Unsloth wraps this, and the sampler drives the engine itself."""
        raise NotImplementedError

    def _add_request(self, request_id, prompt, params, lora_request=None):
        assert not self.asleep, "a sleeping engine has no cache to generate with"
        self.events += ["generate"] * (self.events[-1:] != ["generate"])  # they trickle in
        self._queued[request_id] = (
            prompt["prompt_token_ids"],
            params,
            self.read_adapter(lora_request),
        )

    @torch.no_grad()
    def _step(self):
        queued, self._queued = self._queued, {}
        return [
            SimpleNamespace(request_id=name, finished=True, outputs=[self._complete(*request)])
            for name, request in queued.items()
        ]

    def read_adapter(self, request):
        if request is None:
            return {}
        assert isinstance(request, lora_requests.LoRARequest)
        if request.lora_int_id not in self.adapters:
            helper = PEFTHelper.from_dict(request.config)
            helper.validate_legal(self._lora_config)
            read = LoRAModel.from_lora_tensors(
                request.lora_int_id, request.lora_tensors, helper, None, self.arguments.dtype
            )
            self.adapters[request.lora_int_id] = {
                name: lora.optimize() for name, lora in read.loras.items()
            }
        return self.adapters[request.lora_int_id]

    def _complete(self, prompt, wanted, loras):
        assert isinstance(wanted, SamplingParams)
        assert wanted.logprobs <= self.arguments.max_logprobs
        room = self.arguments.max_model_len - len(prompt)
        if room <= 0:
            raise ValueError("The decoder prompt is longer than the maximum model length")
        generator = torch.Generator().manual_seed(wanted.seed)
        tokens, logprobs, reason = [], [], "length"
        while reason == "length" and len(tokens) < min(wanted.max_tokens, room):
            processed = _processed(self.network(prompt + tokens, loras), wanted)
            token = int(processed.exp().multinomial(1, generator=generator))
            tokens.append(token)
            logprobs.append({token: Logprob(float(processed[token]))})
            reason = "stop" if token in wanted.stop_token_ids else "length"
        return CompletionOutput(0, "", tokens, None, logprobs, finish_reason=reason)


def _processed(logits, wanted):
    ranked, order = (logits / (wanted.temperature or 1e-6)).sort(descending=True)
    if wanted.top_k > 0:
        ranked[wanted.top_k :] = -torch.inf
    if wanted.top_p < 1:
        probabilities = ranked.softmax(0)
        ranked[probabilities.cumsum(0) - probabilities >= wanted.top_p] = -torch.inf
    return ranked.log_softmax(0)[order.argsort()]


class Network(nn.Module):
    """Qwen2, Qwen3 or Llama, by hand, because Unsloth has patched Transformers' classes."""

    def __init__(self, arguments):
        super().__init__()
        self.config = config = AutoConfig.from_pretrained(arguments.model)
        stored = load_file(Path(arguments.model) / "model.safetensors")
        self._dtype = arguments.dtype
        # What the model computes with: float32, and dequantised where it is held in 4 bits.
        self.weights = {name: weight.float() for name, weight in stored.items()}
        self.model = nn.Module()
        self.model.layers = nn.ModuleList(nn.Module() for _ in range(config.num_hidden_layers))
        for index, layer in enumerate(self.model.layers):
            for block, projections in _FUSED.items():
                layer.add_module(block, nn.Module())
                for fused, parts in projections.items():
                    names = [f"model.layers.{index}.{block}.{part}" for part in parts]
                    module = self._fuse(names, stored, arguments.quantization == "bitsandbytes")
                    layer.set_submodule(f"{block}.{fused}", module)
        for name, weight in stored.items():
            if "_proj" not in name:
                self.set_submodule(name.removesuffix(".weight"), _holding(weight.to(self._dtype)))

    def _fuse(self, names, stored, in_4bit):
        shards, states = [stored[f"{name}.weight"] for name in names], {}
        sizes = [len(shard) for shard in shards]
        for i, name in enumerate(names if in_4bit else []):
            shards[i], states[i] = quantize_4bit(
                shards[i], compress_statistics=True, quant_type="nf4"
            )
            exact = copy.copy(states[i])
            exact.dtype = torch.float32
            self.weights[f"{name}.weight"] = dequantize_4bit(shards[i], exact)
        module = _holding(torch.cat(shards) if in_4bit else torch.cat(shards).to(self._dtype))
        module.output_sizes = sizes
        if in_4bit:
            module.weight.bnb_quant_state = states
            module.weight.bnb_shard_offsets = torch.tensor([0, *map(len, shards)]).cumsum(0)
        if f"{names[0]}.bias" in stored:
            bias = torch.cat([stored[f"{name}.bias"] for name in names])
            module.bias = nn.Parameter(bias.to(self._dtype))
        return module

    def forward(self, ids, loras):
        config, weights = self.config, self.weights
        width = config.hidden_size // config.num_attention_heads

        def linear(x, name):
            y = nn.functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))
            lora = loras.get(name)
            return y + x @ lora.lora_a.float().T @ lora.lora_b.float().T if lora else y

        def norm(x, name):
            scale = weights[f"{name}.weight"]
            return nn.functional.rms_norm(x, scale.shape, scale, config.rms_norm_eps)

        def rotate(x):
            first, second = x.chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

        angles = torch.arange(len(ids))[:, None] * _frequencies(config, width)
        cos, sin = angles.cos(), angles.sin()
        embeddings = weights["model.embed_tokens.weight"]
        x = embeddings[ids]
        for index in range(config.num_hidden_layers):
            at = f"model.layers.{index}"
            h = norm(x, f"{at}.input_layernorm")
            q, k, v = (
                linear(h, f"{at}.self_attn.{part}_proj").unflatten(1, (-1, width)).transpose(0, 1)
                for part in "qkv"
            )
            if config.model_type == "qwen3":
                q, k = norm(q, f"{at}.self_attn.q_norm"), norm(k, f"{at}.self_attn.k_norm")
            attended = nn.functional.scaled_dot_product_attention(
                rotate(q), rotate(k), v, is_causal=True, enable_gqa=True
            )
            x = x + linear(attended.transpose(0, 1).flatten(1), f"{at}.self_attn.o_proj")
            h = norm(x, f"{at}.post_attention_layernorm")
            gate = nn.functional.silu(linear(h, f"{at}.mlp.gate_proj"))
            x = x + linear(gate * linear(h, f"{at}.mlp.up_proj"), f"{at}.mlp.down_proj")
        return weights.get("lm_head.weight", embeddings) @ norm(x[-1], "model.norm")


def _holding(weight):
    module = nn.Module()
    module.weight = nn.Parameter(weight, requires_grad=False)
    return module


def _frequencies(config, width):
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        return rope["rope_theta"] ** -(torch.arange(0, width, 2) / width)
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)[0]
