"""TRL's GRPOTrainer, fed with rollouts that were played and scored outside it.

TRL, or Unsloth's rewrite of it, keeps the loss, the optimizer, the schedule and the checkpoints.
Unsloth rewrites GRPOTrainer as it is imported, so it must be imported before this module.
"""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer

from art_unsloth.backends import adapter
from art_unsloth.backends.stepping import Stepping
from art_unsloth.config.training_schema import GrpoSettings
from art_unsloth.types import Rollout, Transcript, derive_seed

LossInputs = dict[str, Any]
CLIPPED = "importance_sampling/clipped"


@dataclass(frozen=True)
class Batch:
    """A step's backward passes, or one process's share of them."""

    step: int
    groups: list[list[Rollout]] | None  # what can teach; None goes over the last ones again
    tokens: int  # of the whole step, for the loss's divisor
    loss_scaler: dict[str, Any] | None  # float16's


@dataclass
class _TrainedSegment(Transcript):
    advantage: float = 0.0
    weight: float = 1.0
    is_constrained: bool = False


class EpisodeTrainer(Stepping, GRPOTrainer):
    """The backends differ in how they compute log-probs, and in how they batch for it."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        grpo: GrpoSettings,
        arguments: GRPOConfig,
        pass_tokens: int,
    ) -> None:
        self.grpo, self.pass_tokens = grpo, pass_tokens
        self._corrects = arguments.vllm_importance_sampling_correction
        # The rows only make TRL's loop turn, and its reward function is never reached.
        placeholders = Dataset.from_dict({"prompt": [""] * grpo.groups_per_step})
        with adapter.kept_in_float32(model):
            super().__init__(
                model=model,
                processing_class=tokenizer,
                args=arguments,
                train_dataset=placeholders,
                reward_funcs=[_scored_elsewhere],
            )
        self.take_over()
        self.beta = self.args.beta = grpo.beta
        self._reference = adapter.snapshot(model) if grpo.beta else {}
        self._groups: list[list[Rollout]] | None = None
        self._passes: list[LossInputs] = []

    def update(
        self, groups: list[list[Rollout]], backward: Callable[[Batch], torch.Tensor] | None = None
    ) -> dict[str, float]:
        """One optimizer step, inside `running`. The same list again goes over the same rollouts."""
        teaching, tokens, scaler = None, 0, self.accelerator.scaler
        if groups is not self._groups:
            self._groups, teaching = groups, [self._teaching(group) for group in groups]
            tokens = sum(r.sampled_tokens for group in groups for r in self._unmasked(group))
        batch = Batch(self.state.global_step, teaching, tokens, scaler and scaler.state_dict())
        self._next_backward = functools.partial(backward or self.backward, batch)
        metrics, measured = self.take_step(), self.measured
        wanted = ["clip_ratio/region_mean"] * (self.grpo.num_iterations > 1)
        wanted += [*["kl"] * bool(self.beta), "sampler_gap", CLIPPED]
        means = {name: statistics.fmean(measured[name]) for name in wanted if measured[name]}
        measured.clear()
        return means | metrics

    @property
    def measured(self) -> dict[str, list[float]]:
        """What the loss has noted since the last step was logged."""
        return self._metrics["train"]

    def logprobs(self, transcripts: Sequence[Transcript]) -> list[list[float]]:
        """What the loss would see for each completion token; 0 where it is masked."""
        rows = []
        for part in self.split(transcripts):
            inputs = self._tensors(part)
            aligned = self.align(self._frozen_logprobs(inputs), inputs) * inputs["tool_mask"]
            rows += [aligned[i, : len(t.completion_ids)].tolist() for i, t in enumerate(part)]
        return rows

    @contextmanager
    def at_temperature(self, temperature: float) -> Iterator[None]:
        own, self.temperature = self.grpo.temperature, temperature
        try:
            yield
        finally:
            self.temperature = own

    def split(self, transcripts: Sequence[Any]) -> list[list[Any]]:
        """The transcripts of each backward pass, in their order."""
        parts: list[list[Any]] = []
        for transcript in transcripts:
            if parts and _padded_tokens([*parts[-1], transcript]) <= self.pass_tokens:
                parts[-1].append(transcript)
            else:
                parts.append([transcript])
        return parts

    def will_measure_gap(self, rollouts: list[Rollout]) -> bool:
        """Whether the update on these will log `sampler_gap`."""
        return False

    def forward_logprobs(self, inputs: LossInputs) -> torch.Tensor:
        """The completions' log-probs, in the layout that the loss takes them in."""
        raise NotImplementedError

    def align(self, logprobs: torch.Tensor, inputs: LossInputs) -> torch.Tensor:
        """From the loss's own layout to that of `completion_ids`."""
        return logprobs

    def training_step(self, *_: Any, **__: Any) -> torch.Tensor:
        self._step += 1
        return self._next_backward()

    def backward(self, batch: Batch) -> torch.Tensor:
        """Adds to the gradient, and returns the loss. Call it inside `running`."""
        model = self.model_wrapped
        if batch.loss_scaler:
            self.accelerator.scaler.load_state_dict(batch.loss_scaler)
        if batch.groups is not None:
            self._prepare_passes([r for group in batch.groups for r in group], batch.tokens)
        torch.manual_seed(derive_seed(self.grpo.seed, "dropout", batch.step))
        model.train()
        use_vllm = bool(self.use_vllm)
        self.use_vllm: bool = self._corrects  # the loss asks for both
        total = torch.zeros((), device=self.args.device)
        if not self._passes:  # a zero gradient, not none: AdamW's momentum must still move on
            corners = [weight.flatten()[0] for weight in adapter.parameters(model).values()]
            self.accelerator.backward(0 * torch.stack(corners).sum())
        for inputs in self._passes:
            # grpo and dr_grpo average over the pass and then divide by this. Scaling the loss
            # instead would not do: Unsloth's backward ignores its incoming gradient.
            shares = self.grpo.rollouts_per_step / len(inputs["advantages"]) / inputs["weight"]
            self.current_gradient_accumulation_steps = shares if "grpo" in self.loss_type else 1
            with self.compute_loss_context_manager():
                loss = self.compute_loss(model, inputs)
            self.accelerator.backward(loss)
            total = total + loss.detach()
        self.current_gradient_accumulation_steps, self.use_vllm = 1, use_vllm
        return total.detach()

    def _prepare_passes(self, rollouts: list[Rollout], tokens: int) -> None:
        segments = [
            # grpo averages over each segment, so those of an episode have to share its one weight.
            _TrainedSegment(
                x.prompt_ids,
                x.completion_ids,
                x.loss_mask,
                x.logprobs,
                r.advantage,
                weight,
                r.is_constrained,
            )
            for r in rollouts
            for x in r.segments
            if any(x.loss_mask)
            for weight in [sum(x.loss_mask) / r.sampled_tokens if self.loss_type == "grpo" else 1]
        ]
        self._passes = [
            self._tensors(part) | {"weight": weight}
            for weight, alike in itertools.groupby(segments, lambda segment: segment.weight)
            for part in self.split([*alike])
        ]
        for inputs in self._passes:
            advantages = [segment.advantage for segment in inputs["transcripts"]]
            inputs["advantages"] = torch.tensor(advantages, device=self.args.device)
            inputs["num_items_in_batch"] = torch.tensor(tokens, device=self.args.device)
            if self.grpo.num_iterations > 1 or self._corrects:
                inputs["old_per_token_logps"] = self._frozen_logprobs(inputs)
            if self._corrects:
                self._add_correction(inputs)
        if self.beta:
            with adapter.swapped(self.model, self._reference):
                for inputs in self._passes:
                    inputs["ref_per_token_logps"] = self._frozen_logprobs(inputs)

    def _add_correction(self, inputs: LossInputs) -> None:
        """TRL's loss takes the ratio, and Unsloth's works it out from the sampler's log-probs."""
        own, mask = self.align(inputs["old_per_token_logps"], inputs), inputs["tool_mask"].bool()
        sampled = own.clone()
        for row, segment in enumerate(inputs["transcripts"]):
            if not segment.is_constrained:  # a grammar is a part of the policy, and no error
                sampled[row, : len(segment.logprobs)] = own.new_tensor(segment.logprobs)
        ratio, most = ((own - sampled) * mask).exp(), self.grpo.vllm_importance_sampling_clip_max
        inputs["sampling_per_token_logps"] = sampled
        inputs["importance_sampling_ratio"] = ratio.clamp(max=most)
        self.measured[CLIPPED] += (ratio > most)[mask].tolist()

    def _unmasked(self, rollouts: list[Rollout]) -> list[Rollout]:
        masking = self.grpo.mask_truncated_completions
        return [r for r in rollouts if not (masking and r.stop_reason == "token_limit")]

    def _teaching(self, rollouts: list[Rollout]) -> list[Rollout]:
        """Without KL, no advantage means no gradient. The others still count in the divisor."""
        return [
            r for r in self._unmasked(rollouts) if r.sampled_tokens and (r.advantage or self.beta)
        ]

    def _tensors(self, transcripts: Sequence[Transcript]) -> LossInputs:
        def padded(rows: list[list[int]], value: int, side: str = "right") -> torch.Tensor:
            tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
            return pad_sequence(tensors, True, value, side).to(self.args.device)

        pad = self.processing_class.pad_token_id
        prompts = [transcript.prompt_ids for transcript in transcripts]
        completions = [transcript.completion_ids for transcript in transcripts]
        return {
            "transcripts": transcripts,
            "prompt_ids": padded(prompts, pad, "left"),
            "prompt_mask": padded([[1] * len(ids) for ids in prompts], 0, "left"),
            "completion_ids": padded(completions, pad),
            "completion_mask": padded([[1] * len(ids) for ids in completions], 0),
            "tool_mask": padded([transcript.loss_mask for transcript in transcripts], 0),
        }

    def _frozen_logprobs(self, inputs: LossInputs) -> torch.Tensor:
        with torch.no_grad(), adapter.without_dropout(self.model):
            return self.forward_logprobs(inputs)


def _padded_tokens(transcripts: Sequence[Transcript]) -> int:
    prompt = max(len(transcript.prompt_ids) for transcript in transcripts)
    completion = max(len(transcript.completion_ids) for transcript in transcripts)
    return len(transcripts) * (prompt + completion)


def _scored_elsewhere(**_: Any) -> list[float]:
    raise AssertionError("rollouts reach the trainer already scored")
