"""Sampling from a vLLM server, with the adapter as it is when a session begins."""

import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from art_unsloth.backends import adapter
from art_unsloth.backends.choice import wider_type_advice
from art_unsloth.backends.model_info import WEIGHTS_FILE
from art_unsloth.backends.vllm_server.client import (
    Body,
    HttpReply,
    OutageError,
    SharedAdapter,
    shared_adapter,
)
from art_unsloth.backends.vllm_server.connection import Connection
from art_unsloth.errors import InputError, OverflowedError, RunError
from art_unsloth.types import Request, Sample, Sampling, StreamingSampler

# A field that a request leaves out is filled from the server's generation_config.
_PLAIN_SAMPLING = {
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "ignore_eos": True,  # so that only our stop tokens end a reply
    "watermarking": False,
}


class ServerSampler(StreamingSampler):
    """The server's log-probs are raw, which means from before temperature, top-p and top-k."""

    def __init__(
        self,
        server: Connection,
        model: Any,
        stop_ids: Collection[int],
        scratch: Path,
        pad_id: int | None,
    ) -> None:
        """A reply ends before `pad_id`, for a trainer that cannot have it in a transcript."""
        self._server, self._model, self._scratch = server, model, scratch
        self._stop_ids = sorted(stop_ids) + ([] if pad_id is None else [pad_id])
        self._pad_id = pad_id
        self._shared: SharedAdapter | None = None
        self._is_loaded = False
        self._spent: list[str] = []  # adapters that the server may still list
        server.cleanup.callback(self._unload_spent)

    @contextmanager
    def session(self) -> Iterator[None]:
        with shared_adapter(self._server.grpo, self._scratch) as shared:
            adapter.save(self._model, shared.path)
            # safetensors keeps its file from other users, and the server may run as one.
            shutil.copymode(shared.path / "adapter_config.json", shared.path / WEIGHTS_FILE)
            self._shared, self._is_loaded = shared, False
            try:
                yield
            finally:
                self._shared = None
                self._spent.append(shared.name)
                self._unload_spent()

    def stream(
        self,
        take: Callable[[], Sequence[Request]],
        sampling: Sampling,
        answer: Callable[[Request, Sample], None],
    ) -> None:
        shared, unanswered, answered = self._shared, dict[int, Request](), list[int]()
        assert shared, "sample inside a session"

        def receive(key: int, reply: HttpReply) -> None:
            sample = self._as_sample(unanswered[key], reply)
            answer(unanswered.pop(key), sample)
            answered.append(key)

        def sample_the_rest() -> None:
            again = list(unanswered.values())  # after an outage

            def more() -> dict[int, Body]:
                new = {id(request): request for request in [*again, *take()]}
                again.clear()
                unanswered.update(new)
                return {key: self._body(shared, request, sampling) for key, request in new.items()}

            if not self._is_loaded:
                self._load(shared)
            self._is_loaded = False  # after any failure, it may have restarted
            self._server.client.post_each("/v1/completions", more, receive)
            self._is_loaded = True

        self._server.patiently(sample_the_rest, lambda: len(answered))

    def _load(self, shared: SharedAdapter) -> None:
        answer = self._server.client.post("/v1/load_lora_adapter", shared.load_request)
        if "already been loaded" not in answer.complaint:
            _require_success(answer, "the adapter")

    def _unload_spent(self) -> None:
        """If an outage keeps an adapter from being unloaded, the next session tries again."""
        with suppress(OutageError):
            for name in list(self._spent):
                answer = self._server.client.ask("/v1/unload_lora_adapter", {"lora_name": name})
                if not answer.is_transient_failure:
                    self._spent.remove(name)

    def _body(self, shared: SharedAdapter, request: Request, sampling: Sampling) -> Body:
        return {
            "model": shared.name,
            "prompt": request.token_ids,
            "max_tokens": request.max_tokens,
            "seed": request.seed,
            "stop_token_ids": self._stop_ids,
            "stop": [*request.stop],
            "structured_outputs": request.grammar and {"json": request.grammar.schema},
            "logprobs": 0,
            "return_token_ids": True,
            **_PLAIN_SAMPLING,
            **sampling.settings,
        }

    def _as_sample(self, request: Request, answer: HttpReply) -> Sample:
        if "not JSON compliant" in answer.complaint:  # how it fails to send a log-prob of NaN
            raise OverflowedError("The server's log-probs are not finite.", wider_type_advice())
        _require_success(answer, "a request")
        try:
            choice = answer.body["choices"][0]
            if (reason := choice["finish_reason"]) not in ("stop", "length"):
                raise OutageError(f"a reply ended with {reason}")
            drawn = zip(choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True)
            pairs = [(int(token), float(logprob)) for token, logprob in drawn]
        except (LookupError, TypeError, ValueError):
            cause = "The server's answer lacks the token ids or their log-probs."
            fix = "Use the vLLM that requirements.txt names, and no proxy that edits its answers."
            raise RunError(cause, fix, "grpo.vllm_server_base_url") from None
        if reason == "length" and len(pairs) < request.max_tokens:
            raise InputError(
                f"The server cut a reply off at {len(pairs)} tokens of {request.max_tokens}.",
                "Start it with --generation-config vllm, and without a max_new_tokens of its own.",
                "grpo.vllm_server_base_url",
            )
        if pairs and pairs[-1][0] == self._pad_id:
            pairs.pop()
        return Sample([token for token, _ in pairs], [logprob for _, logprob in pairs], reason)


def _require_success(answer: HttpReply, what: str) -> None:
    # Not found: a restart has lost the adapter, or a network folder does not show it yet.
    if answer.is_transient_failure or answer.status == HTTPStatus.NOT_FOUND:
        raise OutageError(answer.complaint)
    if answer.status != HTTPStatus.OK:
        fix = "Run `check` with the same settings, which tests the server."
        raise RunError(f"The vLLM server refuses {what}: {answer.complaint}.", fix)
