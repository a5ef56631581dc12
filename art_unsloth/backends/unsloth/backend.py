"""The Unsloth backend. Wherever Unsloth would fall back in silence, it stops the run instead."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from bitsandbytes import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from unsloth import FastLanguageModel, is_bfloat16_supported
from unsloth.models import loader
from unsloth.models._decode_graphs import rl_generation

from art_unsloth.backends.arguments import trl_arguments
from art_unsloth.backends.backend import Backend
from art_unsloth.backends.choice import USE_TORCH_SAMPLER
from art_unsloth.backends.decoding import Draws
from art_unsloth.backends.hardware import VLLM_MIN_CONTEXT
from art_unsloth.backends.memory import Budget
from art_unsloth.backends.supervised import SupervisedTrainer, sft_arguments
from art_unsloth.backends.trainer import EpisodeTrainer, LossInputs
from art_unsloth.backends.unsloth import FIX, FIX_VLLM
from art_unsloth.config import Config
from art_unsloth.config.schema import ModelSettings
from art_unsloth.errors import InputError
from art_unsloth.model_files import download_model, hub_commit
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.chat_template import QUESTION
from art_unsloth.types import Request, Sample, Sampler, Sampling, Transcript

_NO_ENGINE = "Unsloth did not start vLLM for this model and GPU, and would sample slowly."


class UnslothBackend(Backend):
    def __init__(
        self, config: Config, chat: ChatFormat, context_length: int, scratch: Path, budget: Budget
    ) -> None:
        self._scratch, self._pass_tokens = scratch, budget.pass_tokens
        # The loader, the adapter and the trainer are all given this, as each has its own default.
        self._recompute: str | bool = budget.recompute and "unsloth"
        context_length = max(context_length, VLLM_MIN_CONTEXT)
        _require_support(config.model)
        with _quantising_for_the_gpu():
            base, self.tokenizer = _load(config, context_length, self._recompute, budget.sequences)
        if config.colocates_vllm:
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
        self.sampler: Sampler
        self._put_vllm_to_sleep: Callable[[], None] = lambda: None
        if config.colocates_vllm:
            from art_unsloth.backends.unsloth.vllm_sampler import VllmSampler  # imports vLLM

            self.sampler = VllmSampler(self.model, chat.stop_ids, pad_id, scratch)
            self._put_vllm_to_sleep = self.sampler.sleep
        else:
            self.sampler = TorchSampler(self.model, chat.stop_ids, pad_id, budget.sequences)

    def make_trainer(self, config: Config) -> "UnslothTrainer":
        arguments = trl_arguments(
            config.grpo, self._scratch, config.colocates_vllm, **self._hardware(config)
        )
        trainer = UnslothTrainer(
            self.model, self.tokenizer, config.grpo, arguments, self._pass_tokens
        )
        self.model.for_training()  # Unsloth leaves it set up for TRL's own generation
        return trainer

    def make_supervised_trainer(
        self, config: Config, transcripts: Sequence[Transcript], steps: int
    ) -> SupervisedTrainer:
        self._put_vllm_to_sleep()  # Unsloth's GRPO trainer sees to this, but not its SFT trainer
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
        if not EpisodeTrainer.__bases__[-1].__name__.startswith("Unsloth"):
            cause = "Unsloth did not patch TRL's GRPOTrainer, so its kernels would go unused."
            raise InputError(cause, FIX, "model.backend")
        super().__init__(*arguments)

    def forward_logprobs(self, inputs: LossInputs) -> torch.Tensor:
        ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1)
        mask = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1)
        width = inputs["completion_ids"].shape[1]
        return self._get_per_token_logps_and_entropies(self.model, ids, mask, width)[0]

    def align(self, logprobs: torch.Tensor, inputs: LossInputs) -> torch.Tensor:
        """Unsloth moves the prompts' padding to the right, and widens its result to match."""
        padding = (1 - inputs["prompt_mask"]).sum(1, keepdim=True)
        columns = torch.arange(inputs["completion_ids"].shape[1], device=padding.device)
        return logprobs.gather(1, columns + padding.max() - padding)


def _pick_pad_token(chat: ChatFormat, current: str | None) -> str:
    """Unsloth rebuilds its masks from the pad token, so no transcript may hold it."""
    used, source = {*chat.stop_ids, *chat.prompt_ids([QUESTION])}, chat.template.source
    free = [t for t, id_ in chat.special_ids.items() if id_ not in used and t not in source]
    if not free:
        raise InputError(
            "The tokenizer has no special token to spare for padding, which Unsloth needs.",
            "Add a pad token to the model, or --set model.backend=torch.",
            "model.name",
        )
    return current if current in free else max(free, key=chat.special_ids.__getitem__)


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


def _load(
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
        raise InputError(_NO_ENGINE, FIX_VLLM, "model.sampler") from error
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
    """Checked before loading, as 16-bit weights would run out of memory and hide the cause."""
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
        raise InputError(_NO_ENGINE, FIX_VLLM, "model.sampler")
    granted = model.vllm_engine.llm_engine.vllm_config.model_config.max_model_len
    if granted < context_length:
        raise InputError(
            f"The run needs a context of {context_length} tokens, but the GPU's free memory "
            f"left vLLM with {granted}.",
            "Close other programs on the GPU, raise model.gpu_memory_utilization, or lower "
            f"grpo.max_completion_length and model.max_seq_length. {USE_TORCH_SAMPLER}",
            "model.max_seq_length",
        )


class TorchSampler:
    """Samples from the trainer's own model with Unsloth's decoding kernels, without vLLM."""

    def __init__(self, model: Any, stop_ids: Collection[int], pad_id: int, sequences: int) -> None:
        self._model, self._pad_id, self._sequences = model, pad_id, sequences
        # Unsloth's loss takes the pad token for padding, so a reply ends where it draws one.
        self._stop_ids = {*stop_ids, pad_id}

    @contextmanager
    def session(self) -> Iterator[None]:
        yield

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Sample]:
        """Batches prompts of similar length, since a batch is padded to its longest prompt."""
        order = sorted(range(len(requests)), key=lambda index: len(requests[index].token_ids))
        samples: dict[int, Sample] = {}
        for start in range(0, len(order), self._sequences):
            batch = order[start : start + self._sequences]
            drawn = self._generate([requests[index] for index in batch], sampling)
            samples.update(zip(batch, drawn, strict=True))
        for sample in samples.values():
            if sample.token_ids[-1] == self._pad_id:
                del sample.token_ids[-1], sample.logprobs[-1]
        return [samples[index] for index in range(len(requests))]

    def _generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Sample]:
        """`generate` only runs the model. `Draws` picks the tokens, each row by its own seed."""
        draws, device = Draws(requests, sampling, self._stop_ids), self._model.device
        prompts = [torch.tensor(request.token_ids) for request in requests]
        ids = pad_sequence(prompts, True, -1, "left").to(device)

        def leave_only_the_drawn_token(_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            draws.advance(logits[draws.live])
            drawn = ids.new_tensor([[sample.token_ids[-1]] for sample in draws.samples])
            return torch.zeros_like(logits).scatter_(1, drawn, 1.0)

        def is_done(*_: Any, **__: Any) -> torch.Tensor:
            return torch.full([len(requests)], not draws.live, device=device)

        # The model's own settings would change the logits, as Qwen's repetition penalty does.
        self._model.get_base_model().generation_config = GenerationConfig()
        self._model.train()  # so Unsloth frees its cache afterwards, and gets ready to train again
        with rl_generation():  # replays each token's kernels as a CUDA graph, where Unsloth can
            self._model.generate(
                input_ids=ids.masked_fill(ids < 0, self._pad_id),
                attention_mask=(ids >= 0).long(),
                max_length=ids.shape[1] + max(request.max_tokens for request in requests),
                do_sample=False,
                pad_token_id=self._pad_id,
                logits_processor=LogitsProcessorList([leave_only_the_drawn_token]),
                stopping_criteria=StoppingCriteriaList([is_done]),
            )
        return draws.samples
