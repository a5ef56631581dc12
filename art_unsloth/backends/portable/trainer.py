"""TRL's trainers over log-probs of our own: its only way to get them is a Triton kernel."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from art_unsloth.backends.supervised import IGNORED, SupervisedTrainer
from art_unsloth.backends.trainer import EpisodeTrainer, Inputs
from art_unsloth.types import Rollout, Transcript

_SUPERVISED_TREE_TOKENS = 2048  # bounds a tree's attention mask; the batch size bounds the rest


class LogprobSource(Protocol):
    def split(self, transcripts: Sequence[Any], most_tokens: int) -> list[list[Any]]: ...

    def logprobs(self, transcripts: Sequence[Transcript], temperature: float) -> torch.Tensor: ...


class PortableTrainer(EpisodeTrainer):
    def __init__(self, source: LogprobSource, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._source = source

    def split(self, transcripts: Sequence[Any]) -> list[list[Any]]:
        return self._source.split(transcripts, self.pass_tokens)

    def forward_logprobs(self, inputs: Inputs) -> torch.Tensor:
        sampled = self._source.logprobs(inputs["transcripts"], self.temperature)
        mask = inputs["tool_mask"].bool()
        return sampled.new_zeros(mask.shape).masked_scatter(mask, sampled)

    def compute_loss(self, model: Any, inputs: Inputs, *_: Any, **__: Any) -> torch.Tensor:
        self._logprobs = self.forward_logprobs(inputs)
        sampled = [
            x
            for t in inputs["transcripts"]
            for x, m in zip(t.logprobs, t.loss_mask, strict=False)
            if m
        ]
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
        inputs: Inputs,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> torch.Tensor:
        ids, trained = inputs["input_ids"], inputs["labels"] != IGNORED
        # What the rows open with, such as the list of tools, is their one shared prompt.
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
