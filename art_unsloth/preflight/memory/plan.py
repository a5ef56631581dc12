"""What a memory plan is made from (the model's shape, the work and the device), and its result."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from art_unsloth.backends.hardware import GIB
from art_unsloth.backends.memory import Budget, is_tuned

TIGHT_FROM = 0.85  # a larger share of the memory is "tight", as the plan may be 15% too low

_GEMMA3_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "vocab_size": 262208,
}

Verdict = Literal["fits", "tight", "does not fit"]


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
    is_quantised: bool = False  # stored in 4 bits, as Unsloth's -bnb-4bit copies are
    other_linear: int = 0  # the parameters that a plain decoder of these sizes would not have
    other_embeddings: int = 0
    uncached_layers: int = 0  # they have a state of a fixed size, or share another's cache

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Shape | None":
        """Returns None unless config.json describes a dense decoder with the usual keys."""
        sizes = config.get("text_config") or config
        if config["model_type"] == "gemma3":  # Google's files leave out what Transformers assumes
            sizes = _GEMMA3_DEFAULTS | sizes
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
                sizes.get(
                    "tie_word_embeddings",
                    config.get("tie_word_embeddings", config["model_type"].startswith("gemma")),
                ),
                is_tuned(config),
                bool((config.get("quantization_config") or {}).get("load_in_4bit")),
            )
            shape = replace(shape, **_extras(shape, config, sizes))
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
        a_layer = sum(rows * columns for rows, columns in self.projections.values())
        return self.layers * a_layer + self.other_linear

    @property
    def head_parameters(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def embedding_parameters(self) -> int:
        return self.head_parameters * (1 if self.tied else 2) + self.other_embeddings

    @property
    def cached_values_a_token(self) -> int:
        return 2 * (self.layers - self.uncached_layers) * self.kv_heads * self.head_size

    def lora_parameters(self, rank: int, targets: Collection[str]) -> int:
        """A layer with another name, such as a fused one, is counted as a wide one."""
        wide = (self.hidden, self.intermediate)
        return (
            self.layers * rank * sum(sum(self.projections.get(name, wide)) for name in set(targets))
        )


def _extras(shape: Shape, config: dict[str, Any], sizes: dict[str, Any]) -> dict[str, Any]:
    """What Qwen3.5, Gemma 3 and Gemma 4 have besides."""
    hidden, queries = shape.hidden, shape.heads * shape.head_size
    linear = embeddings = uncached = 0
    if config["model_type"].startswith("qwen3_5"):
        uncached = sizes["layer_types"].count("linear_attention")
        keys, values = (
            sizes[f"linear_num_{x}_heads"] * sizes[f"linear_{x}_head_dim"] for x in ("key", "value")
        )
        attention = 2 * queries + 2 * shape.kv_heads * shape.head_size
        linear += hidden * uncached * (2 * keys + 3 * values - attention)
        linear += hidden * (shape.layers - uncached) * queries  # the gate on the others' output
    if config["model_type"].startswith("gemma4"):
        uncached, own = sizes["num_kv_shared_layers"], sizes["hidden_size_per_layer_input"]
        embeddings = sizes["vocab_size_per_layer_input"] * shape.layers * own
        linear += 3 * hidden * shape.layers * own
        linear += 3 * hidden * shape.intermediate * uncached * sizes["use_double_wide_mlp"]
    for name in ("vision_config", "audio_config") * config["model_type"].startswith("gemma"):
        if tower := config.get(name):
            linear += 14 * tower["num_hidden_layers"] * tower["hidden_size"] ** 2  # roughly
    return {"other_linear": linear, "other_embeddings": embeddings, "uncached_layers": uncached}


_LLAMA_8B = Shape(4096, 14336, 32, 32, 8, 128, 128256, tied=False)
# Kept here so that the shipped presets are planned with no network.
KNOWN_SHAPES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": Shape(576, 1536, 30, 9, 3, 64, 49152, tied=True),
    "Qwen/Qwen2.5-0.5B-Instruct": Shape(896, 4864, 24, 14, 2, 64, 151936, tied=True),
    "Qwen/Qwen2.5-1.5B-Instruct": Shape(1536, 8960, 28, 12, 2, 128, 151936, tied=True),
    "Qwen/Qwen2.5-3B-Instruct": Shape(2048, 11008, 36, 16, 2, 128, 151936, tied=True),
    "Qwen/Qwen2.5-7B-Instruct": Shape(3584, 18944, 28, 28, 4, 128, 152064, tied=False),
    "Qwen/Qwen3-1.7B": Shape(2048, 6144, 28, 16, 8, 128, 151936, tied=True),
    "Qwen/Qwen3-4B": Shape(2560, 9728, 36, 32, 8, 128, 151936, tied=True),
    "meta-llama/Llama-3.1-8B-Instruct": _LLAMA_8B,
    "unsloth/Llama-3.1-8B-Instruct": _LLAMA_8B,
}


@dataclass(frozen=True)
class Target:
    backend: Literal["unsloth", "torch"]
    memory: Literal["VRAM", "RAM"]
    capacity_gib: float


@dataclass(frozen=True)
class Load:
    """What the plan needs to know besides the settings."""

    shape: Shape
    target: Target
    prompt_tokens: int  # in the longest prompt
    transcript_tokens: int = 0  # in the longest transcript, if there is supervised training
    has_grpo: bool = True
    evaluated: int = 0  # the number of held-out tasks
    mean_prompt_tokens: int = 0  # if it is known
    evaluation_tokens: int = 0  # in the longest evaluated episode, with its prompt


@dataclass(frozen=True)
class Item:
    name: str
    bytes: float
    phase: Literal["always", "sampling", "update"] = "always"


@dataclass(frozen=True)
class Plan:
    """What a run holds while it samples and while it updates, and whether that fits."""

    target: Target
    items: list[Item]
    trainable_parameters: int
    budget: Budget | None = None  # a vLLM server has none
    is_4bit: bool = True
    sequences: int | None = None  # how many of full length the sampler can hold at once
    vllm_reserved_gib: float | None = None
    is_share_too_large: bool = False  # vLLM's share leaves too little for the trainer

    @property
    def peak_gib(self) -> float:
        """The least that the run needs. vLLM goes on to fill its share with more cache."""
        return sum(item.bytes for item in self.at_peak()) / GIB

    def at_peak(self) -> list[Item]:
        phases = [
            [i for i in self.items if i.phase in ("always", p)] for p in ("update", "sampling")
        ]
        return max(phases, key=lambda items: sum(item.bytes for item in items))

    @property
    def verdict(self) -> Verdict:
        share = self.peak_gib / self.target.capacity_gib
        if share > 1 or self.sequences == 0 or self.is_share_too_large:
            return "does not fit"
        return "tight" if share > TIGHT_FROM else "fits"

    @property
    def headline(self) -> str:
        target = self.target
        estimated = "an estimated " if target.memory == "VRAM" else "about "
        amount = f"{self.peak_gib:.1f} of {target.capacity_gib:.1f} GiB"
        line = f"it needs {estimated}{amount} of {target.memory}"
        if self.vllm_reserved_gib is None:
            return line
        share = f"vLLM's share of {self.vllm_reserved_gib:.1f} GiB"
        if self.is_share_too_large:
            return f"{line}, and {share} leaves too little for the trainer"
        return f"{line}, and {share} holds {self.sequences} full-length sequences at once"

    def as_dict(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "headline": self.headline,
            "backend": self.target.backend,
            "memory": self.target.memory,
            "is_estimate": self.target.memory == "VRAM",
            "capacity_gib": round(self.target.capacity_gib, 2),
            "peak_gib": round(self.peak_gib, 2),
            "items": [
                {
                    "name": i.name,
                    "gib": round(i.bytes / GIB, 3),
                    "phase": i.phase,
                    "at_peak": i in self.at_peak(),
                }
                for i in self.items
            ],
            "trainable_parameters": self.trainable_parameters,
            "load_in_4bit": self.is_4bit,
            "budget": self.budget and asdict(self.budget),
            "vllm_sequences": None if self.vllm_reserved_gib is None else self.sequences,
            "vllm_reserved_gib": self.vllm_reserved_gib and round(self.vllm_reserved_gib, 2),
        }
