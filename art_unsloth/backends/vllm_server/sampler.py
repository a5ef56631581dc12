"""Sampling from a vLLM server, with the adapter as it is when a session begins."""

import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from art_unsloth.backends import adapter
from art_unsloth.backends.choice import wider_type_advice
from art_unsloth.backends.start_adapter import WEIGHTS_FILE
from art_unsloth.backends.vllm_server.client import Answer, Body, OutageError
from art_unsloth.backends.vllm_server.connection import Connection
from art_unsloth.backends.vllm_server.shared_folder import Parcel, new_parcel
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
    """Its log-probs are raw: from before temperature, top-p and top-k."""

    def __init__(
        self,
        server: Connection,
        model: Any,
        stop_ids: Collection[int],
        scratch: Path,
        cleanup: ExitStack,
        pad_id: int | None = None,
    ) -> None:
        """A reply ends before `pad_id`, for a trainer that cannot have it in a transcript."""
        self._server, self._model, self._scratch = server, model, scratch
        self._stop_ids = sorted(stop_ids) + ([] if pad_id is None else [pad_id])
        self._pad_id = pad_id
        self._parcel: Parcel | None = None
        self._is_loaded = False
        self._spent: list[str] = []  # adapters that the server may still list
        cleanup.callback(self._unload_spent)

    @contextmanager
    def session(self) -> Iterator[None]:
        with new_parcel(self._server.grpo, self._scratch) as parcel:
            adapter.save(self._model, parcel.path)
            # safetensors keeps its file from other users, and the server may run as one.
            shutil.copymode(parcel.path / "adapter_config.json", parcel.path / WEIGHTS_FILE)
            self._parcel, self._is_loaded = parcel, False
            try:
                yield
            finally:
                self._parcel = None
                self._spent.append(parcel.name)
                self._unload_spent()

    def stream(
        self,
        take: Callable[[], Sequence[Request]],
        sampling: Sampling,
        answer: Callable[[Request, Sample], None],
    ) -> None:
        parcel, unanswered, answered = self._parcel, dict[int, Request](), list[int]()
        assert parcel, "sample inside a session"

        def receive(key: int, reply: Answer) -> None:
            sample = self._as_sample(unanswered[key], reply)
            answer(unanswered.pop(key), sample)
            answered.append(key)

        def sample_the_rest() -> None:
            again = list(unanswered.values())  # after an outage

            def more() -> dict[int, Body]:
                new = {id(request): request for request in [*again, *take()]}
                again.clear()
                unanswered.update(new)
                return {key: self._body(parcel, request, sampling) for key, request in new.items()}

            if not self._is_loaded:
                self._load(parcel)
            self._is_loaded = False  # after any failure, it may have restarted
            self._server.client.post_each("/v1/completions", more, receive)
            self._is_loaded = True

        self._server.patiently(sample_the_rest, lambda: len(answered))

    def _load(self, parcel: Parcel) -> None:
        answer = self._server.client.post("/v1/load_lora_adapter", parcel.load_request)
        if "already been loaded" not in answer.complaint:
            _require_success(answer, "the adapter")

    def _unload_spent(self) -> None:
        """What an outage leaves listed is tried again after the next session."""
        with suppress(OutageError):
            for name in list(self._spent):
                answer = self._server.client.ask("/v1/unload_lora_adapter", {"lora_name": name})
                if not answer.is_passing_failure:
                    self._spent.remove(name)

    def _body(self, parcel: Parcel, request: Request, sampling: Sampling) -> Body:
        return {
            "model": parcel.name,
            "prompt": request.token_ids,
            "max_tokens": request.max_tokens,
            "seed": request.seed,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "stop_token_ids": self._stop_ids,
            "logprobs": 0,
            "return_token_ids": True,
            **_PLAIN_SAMPLING,
        }

    def _as_sample(self, request: Request, answer: Answer) -> Sample:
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
            fix = "Serve with the vLLM that requirements.txt names, and pass its answers on whole."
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


def _require_success(answer: Answer, what: str) -> None:
    # Not found: a restart has lost the adapter, or a network folder does not show it yet.
    if answer.is_passing_failure or answer.status == HTTPStatus.NOT_FOUND:
        raise OutageError(answer.complaint)
    if not answer.ok:
        fix = "Run `check` with the same settings, which tries the server."
        raise RunError(f"The vLLM server refuses {what}: {answer.complaint}.", fix)
