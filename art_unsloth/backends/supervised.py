"""TRL's SFTTrainer, fed with the ids and the mask that the episode loop would have made."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from art_unsloth.backends import adapter
from art_unsloth.backends.arguments import exact_arguments
from art_unsloth.backends.stepping import Stepping
from art_unsloth.config import Config
from art_unsloth.types import Transcript

IGNORED = -100


def sft_arguments(config: Config, steps: int, scratch: Path, **hardware: Any) -> SFTConfig:
    sft = config.sft
    update = {
        "per_device_train_batch_size": sft.per_device_train_batch_size,
        "gradient_accumulation_steps": sft.gradient_accumulation_steps,
        "learning_rate": sft.learning_rate,
        "warmup_steps": sft.warmup_steps,
        "lr_scheduler_type": sft.lr_scheduler_type,
        "max_steps": steps,
        "loss_type": "nll",
        "dataset_kwargs": {"skip_prepare_dataset": True},  # it would tokenize and cut them
        "packing": False,
        "padding_free": False,
    }
    return exact_arguments(SFTConfig, config.grpo, scratch, update, hardware)


class SupervisedTrainer(Stepping, SFTTrainer):
    def __init__(
        self, model: Any, tokenizer: Any, transcripts: Sequence[Transcript], arguments: SFTConfig
    ) -> None:
        with adapter.kept_in_float32(model):
            super().__init__(
                model=model,
                processing_class=tokenizer,
                args=arguments,
                train_dataset=Dataset.from_list([_labelled(each) for each in transcripts]),
            )
        self.take_over()

    def update(self) -> dict[str, float]:
        """One optimizer step on the next batch, inside `running`."""
        metrics = self.take_step()
        self._metrics["train"].clear()
        return metrics

    def mean_logprob(self, *transcripts: Transcript) -> float:
        """Of the assistant's tokens. The transcripts are run as one batch."""
        inputs = self._prepare_inputs(self.data_collator([*map(_labelled, transcripts)]))
        with (
            torch.no_grad(),
            adapter.without_dropout(self.model),
            self.compute_loss_context_manager(),
        ):
            return -float(self.compute_loss(self.model, inputs))


def _labelled(transcript: Transcript) -> dict[str, list[int]]:
    pairs = zip(transcript.completion_ids, transcript.loss_mask, strict=True)
    labels = [IGNORED] * len(transcript.prompt_ids) + [i if mask else IGNORED for i, mask in pairs]
    return {"input_ids": transcript.prompt_ids + transcript.completion_ids, "labels": labels}
