"""Sampling from the trainer's own model with Unsloth's decoding kernels, and no vLLM."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from unsloth.models._decode_graphs import rl_generation

from art_unsloth.backends.drawing import Draws
from art_unsloth.types import Request, Sample, Sampling


class TorchSampler:
    def __init__(self, model: Any, stop_ids: Collection[int], pad_id: int, sequences: int) -> None:
        self._model, self._pad_id, self._sequences = model, pad_id, sequences
        # Unsloth's loss takes the pad token for padding, so a reply ends where it draws one.
        self._stop_ids = {*stop_ids, pad_id}

    @contextmanager
    def session(self) -> Iterator[None]:
        yield

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Sample]:
        """In batches of like length, since a batch is padded to its longest prompt."""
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
