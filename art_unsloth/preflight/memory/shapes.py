"""The sizes of a model's matrices."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from art_unsloth.backends.portable.sizes import is_tuned


@dataclass(frozen=True)
class Shape:
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool
    is_tuned: bool = True
    is_quantised: bool = False  # already, as Unsloth's -bnb-4bit copies are

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Shape | None":
        """None if the config does not describe a dense decoder in the usual words."""
        sizes = config.get("text_config") or config
        try:
            hidden, heads = int(sizes["hidden_size"]), int(sizes["num_attention_heads"])
            shape = cls(
                hidden,
                int(sizes["intermediate_size"]),
                int(sizes["num_hidden_layers"]),
                heads,
                sizes.get("num_key_value_heads") or heads,
                sizes.get("head_dim") or hidden // heads,
                int(sizes["vocab_size"]),
                sizes.get("tie_word_embeddings", config["model_type"].startswith("gemma")),
                is_tuned(config),
                bool((config.get("quantization_config") or {}).get("load_in_4bit")),
            )
        except (KeyError, TypeError, ValueError, ZeroDivisionError):
            return None
        return None if any("experts" in key and sizes[key] for key in sizes) else shape

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        return {
            "q_proj": (self.hidden, queries),
            "k_proj": (self.hidden, keys),
            "v_proj": (self.hidden, keys),
            "o_proj": (queries, self.hidden),
            "gate_proj": (self.hidden, self.intermediate),
            "up_proj": (self.hidden, self.intermediate),
            "down_proj": (self.intermediate, self.hidden),
        }

    @property
    def linear_parameters(self) -> int:
        return self.layers * sum(rows * columns for rows, columns in self.projections.values())

    @property
    def head_parameters(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def embedding_parameters(self) -> int:
        return self.head_parameters * (1 if self.tied else 2)

    @property
    def cached_values_a_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_size

    def lora_parameters(self, rank: int, targets: Collection[str]) -> int:
        """A layer with another name, such as a fused one, is counted as a wide one."""
        wide = (self.hidden, self.intermediate)
        return (
            self.layers * rank * sum(sum(self.projections.get(name, wide)) for name in set(targets))
        )


_LLAMA_8B = Shape(4096, 14336, 32, 32, 8, 128, 128256, tied=False)
# Kept here so that the shipped presets are planned with no network.
KNOWN_SHAPES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": Shape(576, 1536, 30, 9, 3, 64, 49152, tied=True),
    "Qwen/Qwen2.5-0.5B-Instruct": Shape(896, 4864, 24, 14, 2, 64, 151936, tied=True),
    "Qwen/Qwen2.5-1.5B-Instruct": Shape(1536, 8960, 28, 12, 2, 128, 151936, tied=True),
    "Qwen/Qwen2.5-3B-Instruct": Shape(2048, 11008, 36, 16, 2, 128, 151936, tied=True),
    "Qwen/Qwen2.5-7B-Instruct": Shape(3584, 18944, 28, 28, 4, 128, 152064, tied=False),
    "meta-llama/Llama-3.1-8B-Instruct": _LLAMA_8B,
    "unsloth/Llama-3.1-8B-Instruct": _LLAMA_8B,
}
