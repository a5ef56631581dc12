"""What the files of a model or an adapter say about it, before any weights are loaded."""

import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from art_unsloth.config.schema import PROJECTIONS, LoraSettings
from art_unsloth.errors import InputError, describe
from art_unsloth.model_files import find_model_file, pretrained, read_model_json
from art_unsloth.runs.files import damaged_files
from art_unsloth.runs.folder import SEEN_TASKS, RunFolder

_WITH_LLAMA_PROJECTIONS = {"llama", "qwen2", "qwen3", "mistral", "smollm3", "qwen3_5"}
_WITH_LLAMA_PROJECTIONS |= {"gemma", "gemma2", "gemma3", "gemma4"}
GGUF_FAMILIES = ("llama", "qwen2", "qwen3", "smollm3")
_LINEAR_ATTENTION = ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")
WEIGHTS_FILE = "adapter_model.safetensors"
_MAX_RANK = 512  # as for lora.r
_KEY = "model.adapter"
_UNSUPPORTED = ("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias")


@dataclass(frozen=True)
class Architecture:
    name: str
    config: dict[str, Any]

    @classmethod
    def load(cls, model: str) -> "Architecture":
        config = read_model_json(model, "config.json")
        if "model_type" not in config:
            raise InputError(
                f"{model} has no config.json with a model_type.",
                "Check the spelling, and name a Transformers model, not an adapter or a GGUF file.",
                "model.name",
            )
        return cls(model, config)

    @property
    def family(self) -> str:
        return self.config["model_type"].removesuffix("_text")

    @property
    def needs_portable_backend(self) -> bool:
        """Unsloth loads these with their vision towers, and its adapters then have other names."""
        is_gemma3 = self.config["model_type"] == "gemma3"
        return is_gemma3 or self.family.startswith(("gemma4", "qwen3_5"))

    @property
    def has_experts(self) -> bool:
        return any(map(self.sizes.get, ("num_experts", "num_local_experts", "n_routed_experts")))

    @property
    def sizes(self) -> dict[str, Any]:
        """Those of its language model, if it also sees or hears."""
        return self.config.get("text_config") or self.config

    @property
    def context_length(self) -> int | None:
        return self.sizes.get("max_position_embeddings") or self.sizes.get("n_positions")

    @property
    def lacks_weights(self) -> bool:
        folder = Path(self.name)
        return folder.is_dir() and not any(
            f.suffix in (".safetensors", ".bin") for f in folder.iterdir()
        )

    def linear_layers(self) -> list[str]:
        """The names that lora.target_modules can take."""
        if self.family in _WITH_LLAMA_PROJECTIONS:
            return [*PROJECTIONS, *_LINEAR_ATTENTION * (self.family == "qwen3_5")]
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM, Conv1D

        try:
            with torch.device("meta"):
                config = AutoConfig.from_pretrained(
                    **pretrained(self.name), trust_remote_code=False
                )
                model = AutoModelForCausalLM.from_config(config)
        except (ValueError, ImportError) as error:
            cause = f"Transformers cannot run {self.name} as a causal language model: "
            fix = "Choose a chat model such as Qwen2.5 or Llama 3.1."
            why = " ".join(describe(error).split()).partition(". ")[0]
            raise InputError(f"{cause}{why.rstrip('.')}.", fix, "model.name") from error
        names = [
            name.rpartition(".")[2]
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear | Conv1D)
            and module is not model.get_output_embeddings()
        ]
        return list(dict.fromkeys(names))


@dataclass(frozen=True)
class StartAdapter:
    """An existing adapter to start from."""

    weights: Path
    lora: LoraSettings
    gain: float  # multiplies its B matrices, so that `lora`'s scale gives the original effect
    base_model: str | None
    is_4bit: bool | None = None  # whether it was trained on 4-bit weights, if its run says
    base_revision: str | None = None

    def seen(self) -> set[str]:
        return seen_tasks(self.weights.parent)

    @classmethod
    def load(cls, source: str, lora: LoraSettings) -> "StartAdapter":
        try:
            if Path(source, "run.json").is_file():
                RunFolder.existing(Path(source))  # it may be of a newer format, or need recovery
            if Path(source, "adapter").is_dir():
                source = str(Path(source, "adapter"))
            config = read_model_json(source, "adapter_config.json")
            weights = find_model_file(source, WEIGHTS_FILE)
        except InputError as error:
            raise type(error)(error.problems[0].cause, error.problems[0].fix, _KEY) from error
        if config.get("peft_type") != "LORA" or weights is None:
            fix = f"Name a finished run, or a folder with adapter_config.json and {WEIGHTS_FILE}."
            raise InputError(f"{source} holds no LoRA adapter.", fix, _KEY)
        if WEIGHTS_FILE in damaged_files(weights.parent):
            cause = f"{weights} has changed since it was saved."
            raise InputError(cause, "Restore it, or take another checkpoint.", _KEY)
        try:
            with safe_open(weights, "numpy") as file:
                names = [name.split(".") for name in list(file.keys())]
        except SafetensorError as error:
            raise InputError(f"{weights} is damaged: {error}", "Save it again.", _KEY) from error
        odd = [key for key in _UNSUPPORTED if config.get(key)]
        odd += [".".join(name) for name in names if name[-2] not in ("lora_A", "lora_B")][:1]
        odd += [f"rank {config['r']}, above {_MAX_RANK}"] if config.get("r", 8) > _MAX_RANK else []
        if odd:
            fix = "Merge it into its base model, and name the result in model.name."
            raise InputError(f"{source} cannot be trained on: it has {odd[0]}.", fix, _KEY)
        rank, targets = config.get("r", 8), {name[-3] for name in names}
        scale = config.get("lora_alpha", 8) / (
            math.sqrt(rank) if config.get("use_rslora") else rank
        )
        alpha = max(1, round(scale * rank))
        changes = {"r": rank, "lora_alpha": alpha}
        if targets != set(lora.target_modules):
            changes["target_modules"] = sorted(targets)
        adopted = lora.model_copy(update=changes)
        base_model = config.get("base_model_name_or_path")
        gain, is_4bit = scale * rank / alpha, _was_4bit(Path(source))
        return cls(weights, adopted, gain, base_model, is_4bit, config.get("revision"))


def seen_tasks(adapter: Path) -> set[str]:
    """The digests of the tasks that the adapter was trained on, from its folder or its run's."""
    found = (folder / SEEN_TASKS for folder in (adapter, *adapter.parents[:3]))
    return next((set(file.read_text().split()) for file in found if file.is_file()), set())


def _was_4bit(adapter: Path) -> bool | None:
    for folder in adapter.resolve().parents[:3]:  # a checkpoint lies deeper than the last adapter
        if (folder / "run.json").is_file():
            with suppress(InputError):
                return bool(RunFolder(folder).settings().model.load_in_4bit)
    return None
