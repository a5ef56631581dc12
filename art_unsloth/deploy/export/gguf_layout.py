"""How llama.cpp names, orders and describes what Transformers has, in both directions."""

import itertools
from typing import Any

import gguf
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from art_unsloth.errors import InputError

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2}
ROPE_DIVISORS = "rope_freqs.weight"
CONVERT_ELSEWHERE = "Export it with --format merged, and convert that with llama.cpp's own script."
# Transformers' settings, and their keys after the architecture's name.
_SIZES = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "vocab_size": "vocab_size",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_HEAD_SIZES = ("attention.key_length", "attention.value_length", "rope.dimension_count")
# Within the context length, dynamic scaling does nothing.
_ROPES = ("default", "dynamic", "llama3", "linear", "yarn")
_YARN_VARIANTS = {"attention_factor", "beta_fast", "beta_slow", "mscale", "truncate"}


def require_supported(config: Any) -> None:
    if config.model_type not in ARCHITECTURES:
        cause = f"GGUF is written for the Llama and Qwen2 architectures, not {config.model_type}."
        raise InputError(cause, CONVERT_ELSEWHERE)
    rope = config.rope_parameters
    oddities = {
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        "sliding-window attention": "sliding_attention" in getattr(config, "layer_types", ()),
        f"rotary scaling of type {rope['rope_type']}": rope["rope_type"] not in _ROPES,
        "a variant of YaRN": any(rope.get(key) is not None for key in _YARN_VARIANTS),
    }
    for oddity in itertools.compress(oddities, oddities.values()):
        raise InputError(f"GGUF is not written for a model with {oddity}.", CONVERT_ELSEWHERE)


def settings_of(config: Any) -> dict[str, int | float | str]:
    rope = config.rope_parameters
    settings = {key: getattr(config, name) for name, key in _SIZES.items()}
    settings |= dict.fromkeys(_HEAD_SIZES, _head_size(config))
    settings["rope.freq_base"] = float(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        settings["rope.scaling.type"] = rope["rope_type"]
        settings["rope.scaling.factor"] = float(rope["factor"])
    if rope["rope_type"] == "yarn":
        settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return settings


def config_from(architecture: str, settings: dict[str, Any], tensors: set[str]) -> Any:
    rope = {
        "rope_type": settings.get("rope.scaling.type", "default"),
        "rope_theta": settings["rope.freq_base"],
        "factor": settings.get("rope.scaling.factor"),
        "original_max_position_embeddings": settings.get("rope.scaling.original_context_length"),
    }
    return AutoConfig.for_model(
        architecture,
        **{name: settings[key] for name, key in _SIZES.items()},
        head_dim=settings[_HEAD_SIZES[0]],
        rope_parameters={key: value for key, value in rope.items() if value is not None},
        tie_word_embeddings="output.weight" not in tensors,
        attention_bias="blk.0.attn_q.bias" in tensors,
        mlp_bias="blk.0.ffn_up.bias" in tensors,
    )


def rope_divisors(config: Any) -> torch.Tensor | None:
    """llama.cpp takes Llama 3's scaling as a tensor: what each plain frequency is divided by."""
    if config.rope_parameters["rope_type"] != "llama3":
        return None
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
    plain = config.rope_parameters["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
    return plain / scaled


def tensor_names(config: Any, names: list[str]) -> dict[str, str]:
    known = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    return {name: str(known.get_name(name, try_suffixes=(".weight", ".bias"))) for name in names}


def reordered(config: Any, name: str, weight: torch.Tensor, back: bool = False) -> torch.Tensor:
    """For Llama, llama.cpp rotates neighbouring features of a head, and Transformers its halves."""
    if config.model_type != "llama" or name.split(".")[-2] not in ("q_proj", "k_proj"):
        return weight
    half = _head_size(config) // 2
    heads = weight.unflatten(0, (-1, half, 2) if back else (-1, 2, half))
    return heads.transpose(1, 2).flatten(0, 2)


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
