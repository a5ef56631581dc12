"""What a model's config.json says about it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from art_unsloth.config.schema import PROJECTIONS
from art_unsloth.errors import InputError, describe
from art_unsloth.model_files import pretrained, read_model_json

_WITH_LLAMA_PROJECTIONS = {"llama", "qwen2", "qwen3", "mistral", "gemma", "gemma2", "smollm3"}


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
    def context_length(self) -> int | None:
        return self.config.get("max_position_embeddings") or self.config.get("n_positions")

    @property
    def lacks_weights(self) -> bool:
        folder = Path(self.name)
        return folder.is_dir() and not any(
            f.suffix in (".safetensors", ".bin") for f in folder.iterdir()
        )

    def linear_layers(self) -> list[str]:
        """The names that lora.target_modules can take."""
        if self.config["model_type"] in _WITH_LLAMA_PROJECTIONS:
            return list(PROJECTIONS)
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM, Conv1D

        try:
            with torch.device("meta"):
                config = AutoConfig.from_pretrained(
                    **pretrained(self.name), trust_remote_code=False
                )
                model = AutoModelForCausalLM.from_config(config)
        except ValueError as error:
            cause = f"Transformers cannot run {self.name} as a causal language model: "
            fix = "Choose a chat model such as Qwen2.5 or Llama 3.1."
            raise InputError(cause + describe(error).splitlines()[0], fix, "model.name") from error
        names = [
            name.rpartition(".")[2]
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear | Conv1D)
            and module is not model.get_output_embeddings()
        ]
        return list(dict.fromkeys(names))
