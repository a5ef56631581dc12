"""The Unsloth backend: its adapter, its pad token and its trainers."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from unsloth import FastLanguageModel

from art_unsloth.backends.backend import Backend
from art_unsloth.backends.budget import Budget
from art_unsloth.backends.supervised import SupervisedTrainer, sft_arguments
from art_unsloth.backends.trainer import EpisodeTrainer, Inputs, trl_arguments
from art_unsloth.backends.unsloth.importing import FIX
from art_unsloth.backends.unsloth.loading import load_base
from art_unsloth.backends.unsloth.torch_sampler import TorchSampler
from art_unsloth.config import Config
from art_unsloth.errors import InputError
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.types import Sampler, Transcript


class UnslothBackend(Backend):
    def __init__(
        self,
        config: Config,
        chat: ChatFormat,
        context_length: int,
        scratch: Path,
        budget: Budget,
        server_sampler: Callable[[Any, int], Sampler] | None = None,
    ) -> None:
        """With `server_sampler`, which takes the model and its pad token, no engine starts here."""
        self._scratch, self._pass_tokens = scratch, budget.pass_tokens
        # Given to loading, the adapter and the trainer alike, as each has a default of its own.
        self._recompute: str | bool = budget.recompute and "unsloth"
        base, self.tokenizer = load_base(config, context_length, self._recompute, budget.sequences)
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
        if server_sampler:
            self.sampler = server_sampler(self.model, pad_id)
        elif config.colocates_vllm:
            from art_unsloth.backends.unsloth.vllm_sampler import VllmSampler  # imports vLLM

            self.sampler = VllmSampler(self.model, chat.stop_ids, pad_id, scratch)
            self._put_vllm_to_sleep = self.sampler.sleep
        else:
            self.sampler = TorchSampler(self.model, chat.stop_ids, pad_id, budget.sequences)

    def make_trainer(self, config: Config) -> "UnslothTrainer":
        arguments = trl_arguments(config.grpo, self._scratch, **self._hardware(config))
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
