"""Loading a model with Unsloth, and refusing each fallback that it would take in silence."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from unsloth import FastLanguageModel, is_bfloat16_supported
from unsloth.models import loader

from art_unsloth.backends.hardware import VLLM_MOST_SEQUENCES
from art_unsloth.backends.supervised import SupervisedTrainer, sft_arguments
from art_unsloth.backends.trainer import EpisodeTrainer, Inputs, trl_arguments
from art_unsloth.backends.unsloth.importing import MEND
from art_unsloth.backends.unsloth.sampler import VllmSampler
from art_unsloth.config import Config
from art_unsloth.config.schema import ModelSettings
from art_unsloth.errors import InputError
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.types import Sampler, Transcript

# Short probes are sampled before the run, whatever the length of its own episodes.
_MIN_CONTEXT = 32
_NO_ENGINE = "Unsloth did not start vLLM for this model and card, and would sample slowly."


class UnslothBackend:
    def __init__(
        self,
        config: Config,
        chat: ChatFormat,
        context_length: int,
        scratch: Path,
        server_sampler: Callable[[Any, int], Sampler] | None = None,
    ) -> None:
        """With `server_sampler`, which takes the model and its pad token, no engine starts here."""
        self._scratch = scratch
        # Given to loading, the adapter and the trainer alike, as each has a default of its own.
        self._recompute: str | bool = config.model.gradient_checkpointing is not False and "unsloth"
        context_length = max(context_length, _MIN_CONTEXT)
        _require_support(config.model)
        with_engine = server_sampler is None
        base, self.tokenizer = _load(config, context_length, self._recompute, with_engine)
        if with_engine:
            _require_engine(base, context_length)
        _require_4bit(base, config.model)
        self.model = FastLanguageModel.get_peft_model(
            base,
            **config.lora.model_dump(),
            use_gradient_checkpointing=self._recompute,
            random_state=config.grpo.seed,
            temporary_location=str(scratch),
        )
        self.tokenizer.pad_token = _pick_pad_token(chat, self.tokenizer.pad_token)
        pad_id = self.tokenizer.pad_token_id
        self.sampler = (
            server_sampler(self.model, pad_id)
            if server_sampler
            else VllmSampler(self.model, chat.stop_ids, pad_id, scratch)
        )

    def make_trainer(self, config: Config) -> "UnslothTrainer":
        arguments = trl_arguments(config.grpo, self._scratch, **self._hardware(config))
        trainer = UnslothTrainer(self.model, self.tokenizer, config.grpo, arguments)
        # Unsloth leaves the model set up for its own generation, which vLLM does here.
        self.model.for_training()
        return trainer

    def make_supervised_trainer(
        self, config: Config, transcripts: Sequence[Transcript], steps: int
    ) -> SupervisedTrainer:
        if isinstance(self.sampler, VllmSampler):
            self.sampler.sleep()  # Unsloth's GRPO trainer sees to this, but not its SFT trainer
        arguments = sft_arguments(config, steps, self._scratch, **self._hardware(config))
        trainer = SupervisedTrainer(self.model, self.tokenizer, transcripts, arguments)
        self.model.for_training()
        return trainer

    def _hardware(self, config: Config) -> dict[str, Any]:
        return {
            "optim": "adamw_8bit" if config.grpo.optim == "auto" else config.grpo.optim,
            "gradient_checkpointing": bool(self._recompute),
        }


class UnslothTrainer(EpisodeTrainer):
    def __init__(self, *arguments: Any) -> None:
        if not EpisodeTrainer.__mro__[1].__name__.startswith("Unsloth"):
            cause = "Unsloth did not patch TRL's GRPOTrainer, so its kernels would go unused."
            raise InputError(cause, MEND, "model.backend")
        super().__init__(*arguments)

    def forward_logprobs(self, inputs: Inputs) -> torch.Tensor:
        ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
        mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1)
        width = inputs["completion_ids"].shape[1]
        return self._get_per_token_logps_and_entropies(self.model, ids, mask, width)[0]

    def align(self, logprobs: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        """Unsloth moves the prompts' padding to the right, and widens its result to match."""
        padding = (1 - inputs["prompt_mask"]).sum(1, keepdim=True)
        columns = torch.arange(inputs["completion_ids"].shape[1], device=padding.device)
        return logprobs.gather(1, columns + padding.max() - padding)


def _require_support(settings: ModelSettings) -> None:
    """Before any weights load: 16-bit ones would run out of memory, and hide the cause."""
    if settings.load_in_4bit and not loader.ALLOW_BITSANDBYTES:
        cause = "bitsandbytes does not work on this card, so Unsloth would load 16-bit weights."
        raise InputError(cause, MEND, "model.load_in_4bit")
    if settings.dtype == "bfloat16" and not is_bfloat16_supported():
        cause = "This card has no bfloat16, so Unsloth would take float16 instead."
        raise InputError(cause, "Set it to auto or float16.", "model.dtype")


def _load(
    config: Config, context_length: int, recompute: str | bool, with_engine: bool
) -> tuple[Any, Any]:
    settings, utilization = config.model, config.model.gpu_memory_utilization
    engine = {
        "fast_inference": True,
        "max_lora_rank": config.lora.r,
        "max_num_seqs": VLLM_MOST_SEQUENCES,
        **({} if utilization is None else {"gpu_memory_utilization": utilization}),
    }
    try:
        return FastLanguageModel.from_pretrained(
            settings.name,
            use_exact_model_name=True,  # or it loads a 4-bit copy of its own choosing
            load_in_4bit=settings.load_in_4bit,
            # Left unset, Unsloth matches the trainer's precision to a card without bfloat16.
            dtype=None if settings.dtype == "auto" else getattr(torch, settings.dtype),
            max_seq_length=context_length,
            use_gradient_checkpointing=recompute,
            random_state=config.grpo.seed,
            # Left to itself, Unsloth may spread the model over the server's card too.
            **(engine if with_engine else {"device_map": {"": 0}}),
        )
    except TypeError as error:  # with no engine, Unsloth hands vLLM's options to the model
        if "max_num_seqs" not in str(error):
            raise
        raise InputError(_NO_ENGINE, MEND, "model.backend") from error
    except RuntimeError as error:
        if "one instance per process" not in str(error):
            raise
        cause = "vLLM still holds the model of an earlier run, and takes one model a process."
        raise InputError(cause, "Start a new process for each run.", "model.backend") from error


def _require_4bit(model: Any, settings: ModelSettings) -> None:
    is_4bit = any(type(module).__name__ == "Linear4bit" for module in model.modules())
    if settings.load_in_4bit and not is_4bit:
        cause = f"Unsloth did not load {settings.name} in 4 bits."
        fix = "Set it to false if the model is already quantised in another format."
        raise InputError(cause, fix, "model.load_in_4bit")


def _require_engine(model: Any, context_length: int) -> None:
    if getattr(model, "vllm_engine", None) is None:
        raise InputError(_NO_ENGINE, MEND, "model.backend")
    granted = model.vllm_engine.llm_engine.vllm_config.model_config.max_model_len
    if granted < context_length:
        raise InputError(
            f"The run needs a context of {context_length} tokens, and the card's free memory "
            f"left vLLM with {granted}.",
            "Close other programs on the card, raise model.gpu_memory_utilization, or lower "
            "grpo.max_completion_length and model.max_seq_length.",
            "model.max_seq_length",
        )


def _pick_pad_token(chat: ChatFormat, current: str | None) -> str:
    """Unsloth rebuilds its masks from the pad token, so no transcript may hold it."""
    exchange = [{"role": "user", "content": "?"}]
    used = {*chat.stop_ids, *chat.prompt_ids(exchange), *chat.observation_ids(exchange, None)}
    free = [t for t, id_ in chat.special_ids.items() if id_ not in used and t not in chat.template]
    if not free:
        raise InputError(
            "The tokenizer has no special token to spare for padding, which Unsloth needs.",
            "Add a pad token to the model, or --set model.backend=torch.",
            "model.name",
        )
    return current if current in free else max(free, key=chat.special_ids.__getitem__)
