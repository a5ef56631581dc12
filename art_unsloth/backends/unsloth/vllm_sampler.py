"""Sampling with the vLLM engine that Unsloth built on the trainer's own weights."""

import itertools
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from art_unsloth.errors import InputError
from art_unsloth.types import Request, Sample, Sampling, StreamingSampler


class VllmSampler(StreamingSampler):
    def __init__(self, model: Any, stop_ids: Collection[int], pad_id: int, scratch: Path) -> None:
        self._model, self._engine = model, model.vllm_engine
        self._stop_ids, self._pad_id = stop_ids, pad_id
        self._scratch, self._numbers = scratch, itertools.count()
        self._lora_request = None
        self._engine_config = self._engine.llm_engine.vllm_config.model_config
        logging.getLogger("vllm").setLevel(logging.WARNING)  # or it reports every sleep and wake

    @contextmanager
    def session(self) -> Iterator[None]:
        """One wake-up for all turns of a batch: sleeping drops the prefix cache."""
        # Each request has a new id, and holds the adapter's tensors without a trip to the disk.
        # vLLM scales them in place once they are in its dtype, so they have to stay float32.
        self._lora_request = self._model.load_lora(str(self._scratch), load_tensors=True)
        if self._engine.llm_engine.is_sleeping():
            self._engine.wake_up()
        try:
            yield
        finally:
            self._lora_request = None
            self.sleep()

    def sleep(self) -> None:
        can_sleep = self._engine_config.enable_sleep_mode  # Unsloth turns it off for vision models
        if can_sleep and not self._engine.llm_engine.is_sleeping():
            self._engine.sleep(level=2)  # patched by Unsloth to keep the shared weights

    def stream(
        self,
        take: Callable[[], Sequence[Request]],
        sampling: Sampling,
        answer: Callable[[Request, Sample], None],
    ) -> None:
        engine, running = self._engine.llm_engine, dict[str, Request]()
        try:
            while (new := take()) or running:
                self._require_room(new)
                for request in new:
                    running[name := f"episode-{next(self._numbers)}"] = request
                    prompt = tokens_input(request.token_ids)
                    wanted = self._parameters(request, sampling)
                    # Without the LoRA request, vLLM samples the base model.
                    engine.add_request(name, prompt, wanted, lora_request=self._lora_request)
                for output in engine.step():
                    if output.finished:
                        answer(running.pop(output.request_id), self._as_sample(output.outputs[0]))
        finally:
            if running:
                engine.abort_request(list(running))

    def _require_room(self, requests: Sequence[Request]) -> None:
        """vLLM would end such a reply early, as if it had reached its own limit."""
        needed = max((len(r.token_ids) + r.max_tokens for r in requests), default=0)
        if needed > (context := self._engine_config.max_model_len):
            raise InputError(
                f"An episode may take {needed} tokens, and the context holds {context}: "
                "its environment opens with more text than the task's prompt.",
                f"Set it to {needed} or more.",
                "model.max_seq_length",
            )

    def _parameters(self, request: Request, sampling: Sampling) -> SamplingParams:
        return SamplingParams(
            max_tokens=request.max_tokens,
            seed=request.seed,
            **sampling.settings,
            stop_token_ids=[*self._stop_ids, self._pad_id],
            logprobs=0,
            stop=[*request.stop],
            detokenize=bool(request.stop),
            structured_outputs=request.grammar and StructuredOutputsParams(request.grammar.schema),
            output_kind=RequestOutputKind.FINAL_ONLY,
        )

    def _as_sample(self, output: Any) -> Sample:
        tokens = list(output.token_ids)
        # Unsloth's loss takes the pad token for padding, so a reply ends where it draws one.
        if tokens and tokens[-1] == self._pad_id:
            tokens.pop()
        logprobs = [
            ranked[token].logprob for token, ranked in zip(tokens, output.logprobs, strict=False)
        ]
        return Sample(tokens, logprobs, "length" if output.finish_reason == "length" else "stop")
