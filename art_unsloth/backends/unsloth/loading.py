"""Loading a model with Unsloth, and refusing each fallback that it would take in silence."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from bitsandbytes import functional
from unsloth import FastLanguageModel, is_bfloat16_supported
from unsloth.models import loader

from art_unsloth.backends.choice import USE_TORCH_SAMPLER
from art_unsloth.backends.hardware import VLLM_MIN_CONTEXT
from art_unsloth.backends.unsloth.importing import FIX, MEND_VLLM
from art_unsloth.config import Config
from art_unsloth.config.schema import ModelSettings
from art_unsloth.errors import InputError
from art_unsloth.model_files import download_model, hub_commit

_NO_ENGINE = "Unsloth did not start vLLM for this model and GPU, and would sample slowly."


def load_base(
    config: Config, context_length: int, recompute: str | bool, sequences: int
) -> tuple[Any, Any]:
    """The model without an adapter, and its tokenizer."""
    context_length = max(context_length, VLLM_MIN_CONTEXT)
    _require_support(config.model)
    with _quantising_for_the_gpu():
        model, tokenizer = _from_pretrained(config, context_length, recompute, sequences)
    if config.colocates_vllm:
        _require_engine(model, context_length)
    _require_4bit(model, config.model)
    return model, tokenizer


@contextmanager
def _quantising_for_the_gpu() -> Iterator[None]:
    """vLLM multiplies in the type that a weight had before it was quantised.

    That is bfloat16 for most models, which an older GPU only emulates. Unsloth corrects the type
    of weights that are stored in 4 bits, but of others only after vLLM has captured its graphs.
    """
    quantize = functional.quantize_4bit

    def for_float16(*arguments: Any, **options: Any) -> tuple[torch.Tensor, Any]:
        packed, state = quantize(*arguments, **options)
        state.dtype = torch.float16
        return packed, state

    if not is_bfloat16_supported():
        functional.quantize_4bit = for_float16
    try:
        yield
    finally:
        functional.quantize_4bit = quantize


def _from_pretrained(
    config: Config, context_length: int, recompute: str | bool, sequences: int
) -> tuple[Any, Any]:
    settings, utilization = config.model, config.model.gpu_memory_utilization
    engine = {
        "fast_inference": True,
        "max_lora_rank": config.lora.r,
        "max_num_seqs": sequences,
        **({} if utilization is None else {"gpu_memory_utilization": utilization}),
    }
    try:
        return FastLanguageModel.from_pretrained(
            _name_or_folder(settings),
            use_exact_model_name=True,  # or it loads a 4-bit copy of its own choosing
            load_in_4bit=bool(settings.load_in_4bit),
            # Left unset, Unsloth matches the trainer's precision to a GPU without bfloat16.
            dtype=None if settings.dtype == "auto" else getattr(torch, settings.dtype),
            max_seq_length=context_length,
            use_gradient_checkpointing=recompute,
            random_state=config.grpo.seed,
            # Left to itself, Unsloth may spread the model over the server's GPU too.
            **(engine if config.colocates_vllm else {"device_map": {"": 0}}),
        )
    except TypeError as error:  # with no engine, Unsloth hands vLLM's options to the model
        if "max_num_seqs" not in str(error):
            raise
        raise InputError(_NO_ENGINE, MEND_VLLM, "model.sampler") from error
    except RuntimeError as error:
        if "one instance per process" in str(error):
            cause = "vLLM still holds the model of an earlier run, and takes one model a process."
            raise InputError(cause, "Start a new process for each run.", "model.backend") from error
        if "expandable_segments" in str(error):
            cause = "Unsloth was imported before the run, with an allocator that vLLM cannot use."
            fix = "Start a new process, and leave importing unsloth to the run."
            raise InputError(cause, fix, "model.backend") from error
        raise


def _name_or_folder(settings: ModelSettings) -> str:
    """With vLLM, Unsloth ignores a revision. So an older commit is handed over as a folder."""
    if settings.source == settings.name or hub_commit(settings.name) == settings.revision:
        return settings.name
    return str(download_model(settings.source))


def _require_support(settings: ModelSettings) -> None:
    """Before any weights load: 16-bit ones would run out of memory, and hide the cause."""
    if settings.load_in_4bit and not loader.ALLOW_BITSANDBYTES:
        cause = "bitsandbytes does not work on this GPU, so Unsloth would load 16-bit weights."
        raise InputError(cause, FIX, "model.load_in_4bit")
    if settings.dtype == "bfloat16" and not is_bfloat16_supported():
        cause = "This GPU has no bfloat16, so Unsloth would take float16 instead."
        raise InputError(cause, "Set it to auto or float16.", "model.dtype")


def _require_4bit(model: Any, settings: ModelSettings) -> None:
    is_4bit = any(type(module).__name__ == "Linear4bit" for module in model.modules())
    if settings.load_in_4bit and not is_4bit:
        cause = f"Unsloth did not load {settings.name} in 4 bits."
        fix = "Set it to false if the model is already quantised in another format."
        raise InputError(cause, fix, "model.load_in_4bit")


def _require_engine(model: Any, context_length: int) -> None:
    if getattr(model, "vllm_engine", None) is None:
        raise InputError(_NO_ENGINE, MEND_VLLM, "model.sampler")
    granted = model.vllm_engine.llm_engine.vllm_config.model_config.max_model_len
    if granted < context_length:
        raise InputError(
            f"The run needs a context of {context_length} tokens, and the GPU's free memory "
            f"left vLLM with {granted}.",
            "Close other programs on the GPU, raise model.gpu_memory_utilization, or lower "
            f"grpo.max_completion_length and model.max_seq_length. {USE_TORCH_SAMPLER}",
            "model.max_seq_length",
        )
