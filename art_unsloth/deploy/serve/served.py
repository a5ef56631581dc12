"""What is known about the served run before any weights are loaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from art_unsloth.backends.hardware import nvidia_gpus, pin_gpus, runs_on_cpu
from art_unsloth.backends.model_info import Architecture, StartAdapter
from art_unsloth.config import Config
from art_unsloth.deploy.as_measured import measured_decoding, system_prompt_of
from art_unsloth.errors import InputError
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.runs.trained import Trained
from art_unsloth.types import Sampling

Backend = Literal["vllm", "torch"]
Dtype = Literal["float32", "bfloat16", "float16"]

# vLLM does not start unless one whole context fits beside the weights, also on a small GPU.
_USUAL_CONTEXT: dict[Backend, int] = {"vllm": 4096, "torch": 8192}
_WIDEST_IN_FLOAT32 = 1024  # hidden size: models of up to about 0.6B parameters, or 2.4 GB


@dataclass(frozen=True)
class Served:
    backend: Backend
    config: Config
    chat: ChatFormat
    sampling: Sampling  # for what a request leaves open
    adapter: StartAdapter
    trained_name: str
    context_length: int
    vocabulary_size: int | None

    @classmethod
    def load(
        cls, trained: Trained, backend: str, context_length: int | None, dtype: Dtype | None = None
    ) -> "Served":
        config = trained.config()
        pin_gpus()
        chosen = _choose_backend(backend, config)
        adapter = StartAdapter.load(str(trained.adapter), config.lora)
        config.lora = adapter.lora
        if config.model.device != "cpu":  # the run may come from another machine
            config.model.device = "auto"
        architecture = Architecture.load(config.model.source)
        if dtype:
            config.model.dtype = dtype
        elif config.model.dtype == "auto" and _is_small_and_on_cpu(config, architecture):
            # In 16 bits, a batch's size changes the rounding enough to reword greedy replies.
            config.model.dtype = "float32"
        chat = ChatFormat.load(config.model.source)
        config.data.system_prompt = system_prompt_of(trained, config)
        return cls(
            chosen,
            config,
            chat,
            measured_decoding(trained, config, chat),
            adapter,
            trained.name + "-trained" * (trained.name == config.model.name),
            _context(context_length, config, architecture, _USUAL_CONTEXT[chosen]),
            architecture.config.get("vocab_size"),
        )

    @property
    def base_name(self) -> str:
        return self.config.model.name

    @property
    def adapter_folder(self) -> Path:
        return self.adapter.weights.parent


def _choose_backend(asked: str, config: Config) -> Backend:
    does_without = config.model.device == "cpu" or config.model.sampler == "torch"
    if asked == "torch" or (asked == "auto" and does_without):
        return "torch"
    if nvidia_gpus():
        return "vllm"
    if asked == "vllm":
        cause = "vLLM needs an NVIDIA GPU, and nvidia-smi shows none."
        raise InputError(cause, "Run `doctor` to see why, or use --backend torch.")
    return "torch"


def _is_small_and_on_cpu(config: Config, architecture: Architecture) -> bool:
    is_small = 0 < architecture.config.get("hidden_size", 0) <= _WIDEST_IN_FLOAT32
    return is_small and runs_on_cpu(config.model.device)


def _context(asked: int | None, config: Config, architecture: Architecture, usual: int) -> int:
    native = architecture.context_length
    if asked and native and asked > native:
        fix = f"Set --context-length to {native} or less."
        raise InputError(f"The model's context ends at {native} tokens.", fix)
    of_the_run = config.model.max_seq_length or 2 * config.grpo.max_completion_length
    wanted = asked or max(usual, of_the_run)
    return min(wanted, native or wanted)
