"""The portable backend: loading its model, choosing the tuned or plain path, and its trainers."""

import ctypes
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from art_unsloth.backends.arguments import trl_arguments
from art_unsloth.backends.backend import Backend
from art_unsloth.backends.decoding import PlainPolicy
from art_unsloth.backends.hardware import GIB, cpu_has_fast_bfloat16, nvidia_gpus, ram_gib
from art_unsloth.backends.memory import Budget, can_prepack, is_tuned
from art_unsloth.backends.portable.decoder import Decoder
from art_unsloth.backends.portable.sampler import TreeSampler
from art_unsloth.backends.portable.tree import TreeLogprobs
from art_unsloth.backends.supervised import IGNORED, SupervisedTrainer, sft_arguments
from art_unsloth.backends.trainer import EpisodeTrainer, LossInputs
from art_unsloth.config import Config
from art_unsloth.config.schema import ModelSettings
from art_unsloth.errors import InputError
from art_unsloth.model_files import pretrained
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.types import Rollout, Sampler, Transcript

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_TOWERS = r".*_tower\..*"
LogprobSource = PlainPolicy | TreeLogprobs

_SUPERVISED_TREE_TOKENS = 2048  # bounds a tree's attention mask; the batch size bounds the rest


class PortableBackend(Backend):
    def __init__(self, config: Config, chat: ChatFormat, scratch: Path, budget: Budget) -> None:
        if "unsloth" in sys.modules:
            raise InputError(
                "Unsloth has patched this process, so the torch backend cannot run in it.",
                "Start a new process, and do not import unsloth there.",
                "model.backend",
            )
        transformers.logging.set_verbosity_error()
        if not sys.stderr.isatty():
            transformers.logging.disable_progress_bar()
        self._scratch, self._pass_tokens = scratch, budget.pass_tokens
        self._device = _pick_device(config.model)
        self._dtype = _pick_dtype(config.model, self._device)
        if self._device == "cpu":
            _tune_memory()
        self.tokenizer = AutoTokenizer.from_pretrained(**pretrained(config.model.source))
        base = _load_model(config.model, self._device, self._dtype)
        torch.manual_seed(config.grpo.seed)
        # Gemma also loads the towers with which it sees and hears, and text never reaches those.
        towers = _TOWERS if any("_tower" in name for name, _ in base.named_modules()) else None
        lora = LoraConfig(task_type="CAUSAL_LM", exclude_modules=towers, **config.lora.model_dump())
        self.model = get_peft_model(base, lora)

        plain = PlainPolicy(self.model, chat.stop_ids)
        self.sampler: Sampler = plain
        self._logprobs: LogprobSource = plain
        if is_tuned(base.config.to_dict()) and config.model.attn_implementation == "auto":
            decoder = Decoder(base, prepack=self._can_prepack(base))
            self.sampler = TreeSampler(decoder, chat.stop_ids)
            if not config.lora.lora_dropout:
                self._logprobs, self.shares_prompts = TreeLogprobs(decoder, budget.recompute), True
        if budget.recompute and self._logprobs is plain:
            base.gradient_checkpointing_enable({"use_reentrant": False})

    def make_trainer(self, config: Config) -> "PortableTrainer":
        arguments = trl_arguments(config.grpo, self._scratch, **self._hardware(config))
        return PortableTrainer(
            self._logprobs, self.model, self.tokenizer, config.grpo, arguments, self._pass_tokens
        )

    def make_supervised_trainer(
        self, config: Config, transcripts: Sequence[Transcript], steps: int
    ) -> "PortableSupervisedTrainer":
        arguments = sft_arguments(config, steps, self._scratch, **self._hardware(config))
        return PortableSupervisedTrainer(
            self._logprobs, self.model, self.tokenizer, transcripts, arguments
        )

    def _hardware(self, config: Config) -> dict[str, Any]:
        optim: str = config.grpo.optim
        optim = optim if self._device == "cuda" else optim.removeprefix("paged_")  # pages a GPU's
        return {
            "use_cpu": self._device == "cpu",
            "optim": optim if "8bit" in optim else "adamw_torch_fused",
            "fp16": self._dtype == torch.float16 and self._device == "cuda",  # scales the loss
            "bf16": False,
            "gradient_checkpointing": False,
        }

    def _can_prepack(self, model: Any) -> bool:
        return (
            self._device == "cpu"
            and torch.backends.mkldnn.is_available()
            and (self._dtype == torch.float32 or self._dtype == _pick_dtype(ModelSettings(), "cpu"))
            and can_prepack(model.num_parameters() * self._dtype.itemsize, ram_gib() * GIB)
        )


def _tune_memory() -> None:
    # oneDNN keeps a kernel for each size of batch, and a thousand of them take a gigabyte.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "128")
    # glibc would hand each large tensor back to the kernel, and fault its pages in again.
    with suppress(OSError, AttributeError):  # another C library
        mallopt = ctypes.CDLL("libc.so.6").mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**30)


def _pick_device(settings: ModelSettings) -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    present = accelerator.type if accelerator else "cpu"
    if settings.device not in ("auto", "cpu", present):
        fix = "Run `doctor` to see why, or set it to auto."
        raise InputError(f"torch sees no {settings.device} device.", fix, "model.device")
    if settings.device == "auto" and present == "cpu" and nvidia_gpus():
        fix = "Run `doctor` to see why, or set it to cpu."
        raise InputError("There is an NVIDIA GPU, and torch cannot use it.", fix, "model.device")
    return present if settings.device == "auto" else settings.device


def _pick_dtype(settings: ModelSettings, device: str) -> torch.dtype:
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    if device == "cpu":
        return torch.bfloat16 if cpu_has_fast_bfloat16() else torch.float32
    if device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.bfloat16


def _load_model(settings: ModelSettings, device: str, dtype: torch.dtype) -> Any:
    options: dict[str, Any] = {"output_loading_info": True}
    if settings.attn_implementation != "auto":
        options["attn_implementation"] = settings.attn_implementation
    if settings.load_in_4bit:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    try:
        model, loaded = AutoModelForCausalLM.from_pretrained(
            **pretrained(settings.source),
            dtype=dtype,
            device_map={"": device},
            trust_remote_code=False,
            **options,
        )
    except ImportError as error:
        fix = "Install it, or set model.attn_implementation to auto."
        raise InputError(f"The model needs a package that is missing: {error}", fix) from error
    if missing := sorted(loaded["missing_keys"]):  # Transformers would fill them in at random
        cause = f"The files of {settings.name} lack {len(missing)} weights, such as {missing[0]}."
        raise InputError(cause, "Download or save the model again.", "model.name")
    if settings.load_in_4bit and device == "cpu":
        for weight in model.parameters():  # a view into the 16-bit file would keep it in RAM
            weight.data = weight.data if hasattr(weight, "quant_state") else weight.data.clone()
    for module in model.modules():
        # Left on, a forward pass on a CPU repacks the 4-bit weights, and later gradients are wrong.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
        # The model's own dropout would make the trained log-probs differ from the sampled ones.
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


class PortableTrainer(EpisodeTrainer):
    """Gives TRL's loss our own log-probs, because TRL computes its own with a Triton kernel."""

    def __init__(self, source: LogprobSource, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._source = source

    def split(self, transcripts: Sequence[Any]) -> list[list[Any]]:
        return self._source.split(transcripts, self.pass_tokens)

    def forward_logprobs(self, inputs: LossInputs) -> torch.Tensor:
        sampled = self._source.logprobs(inputs["transcripts"], self.temperature)
        mask = inputs["tool_mask"].bool()
        return sampled.new_zeros(mask.shape).masked_scatter(mask, sampled)

    def compute_loss(self, model: Any, inputs: LossInputs, *_: Any, **__: Any) -> torch.Tensor:
        self._logprobs = self.forward_logprobs(inputs)
        sampled = [x for t in inputs["transcripts"] for x in compress(t.logprobs, t.loss_mask)]
        if sampled:
            trained = self._logprobs.detach()[inputs["tool_mask"].bool()]
            gaps = (trained - trained.new_tensor(sampled)).abs()
            self._metrics["train"]["sampler_gap"] += gaps.tolist()
        return super().compute_loss(model, inputs)

    def will_measure_gap(self, rollouts: list[Rollout]) -> bool:
        has_dropout = self.model.peft_config["default"].lora_dropout > 0
        return bool(self._teaching(rollouts)) and not has_dropout

    def _get_per_token_logps_and_entropies(self, *_: Any, **__: Any) -> Any:
        # TRL would only log the entropies; the run estimates entropy from the samples instead.
        return self._logprobs, torch.zeros_like(self._logprobs), None


class PortableSupervisedTrainer(SupervisedTrainer):
    def __init__(self, source: LogprobSource, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._source = source

    def compute_loss(
        self,
        model: Any,
        inputs: LossInputs,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> torch.Tensor:
        ids, trained = inputs["input_ids"], inputs["labels"] != IGNORED
        # The tokens that all rows start with, such as the list of tools, are the shared prompt.
        shared = max(1, int(((ids == ids[0]) & ~trained).all(0).long().cumprod(0).sum()))
        transcripts = [
            Transcript(row[:shared].tolist(), row[shared:end].tolist(), mask[shared:end].tolist())
            for row, mask, end in zip(
                ids, trained.long(), inputs["attention_mask"].sum(1), strict=True
            )
        ]
        parts = self._source.split(transcripts, _SUPERVISED_TREE_TOKENS)
        total = torch.cat([self._source.logprobs(part, 1.0) for part in parts]).sum()
        return -total / (trained.sum() if num_items_in_batch is None else num_items_in_batch)
