"""Stock vLLM as an engine. It listens on a loopback port, with a key that only the front has."""

import json
import os
import secrets
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import openai
from starlette.types import ASGIApp, Scope

from art_unsloth.backends.hardware import free_memory_gib, nvidia_gpus
from art_unsloth.backends.vllm_server.server_process import (
    KEY_VARIABLE,
    VllmServer,
    engine_options,
    vllm_serve,
)
from art_unsloth.errors import RunError
from art_unsloth.rollout.api.app import AccessGuard
from art_unsloth.rollout.api.protocol import ApiError, Generation, Token

if TYPE_CHECKING:  # vLLM's process imports this file, and needs none of the trainer
    from art_unsloth.deploy.serve.server import Served

_TRAINED, _BASE = "trained", "base"  # only the front sees these names
_USUAL_SHARE = 0.92  # vLLM's default
_CUDA_CONTEXT_GIB = 0.75  # what vLLM's own process takes before it looks at the free memory


@contextmanager
def vllm_engine(served: "Served") -> Iterator["VllmEngine"]:
    model, key = served.config.model.name, secrets.token_hex(16)
    with vllm_serve(model, vllm_options(served), key=key) as server:
        yield VllmEngine(server, served.chat.stop_ids)


def vllm_options(served: "Served") -> list[str]:
    lora = {"name": _TRAINED, "path": str(served.adapter.weights.parent)}
    return [
        *engine_options(served.config, served.context_length, *nvidia_gpus()[:1]),
        *([] if served.config.model.gpu_memory_utilization else _share_that_is_free()),
        *("--lora-modules", json.dumps(lora)),  # vLLM misreads name=path if the path has a comma
        *("--served-model-name", _BASE),
        # Otherwise Qwen's own repetition penalty and top-k would apply, which training never had.
        *("--generation-config", "vllm"),
        *("--middleware", f"{VllmGuard.__module__}.{VllmGuard.__name__}"),
        "--disable-uvicorn-access-log",
    ]


def _share_that_is_free() -> list[str]:
    """vLLM wants a share of the whole GPU, and does not start if a desktop uses part of it."""
    for gpu in nvidia_gpus()[:1]:
        if 0 < (free := free_memory_gib(gpu) - _CUDA_CONTEXT_GIB) < _USUAL_SHARE * gpu.memory_gib:
            return ["--gpu-memory-utilization", f"{free / gpu.memory_gib:.3f}"]
    return []


class VllmGuard(AccessGuard):
    """Middleware for vLLM, whose own key leaves routes open. One, /invocations, generates text."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__(app, os.environ[KEY_VARIABLE])

    def refusal(self, scope: Scope) -> ApiError | None:
        return None if scope["path"] == "/health" else super().refusal(scope)


class VllmEngine:
    def __init__(self, server: VllmServer, stop_ids: frozenset[int]) -> None:
        self._server, self._stop_ids = server, stop_ids
        self._client = openai.AsyncOpenAI(
            base_url=f"{server.url}/v1",
            api_key=server.key,
            timeout=None,  # a request may wait long in vLLM's queue
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(trust_env=False),  # no proxy for loopback
        )

    async def generate(self, generation: Generation) -> AsyncGenerator[list[Token], None]:
        try:
            # vLLM stops a reply whose connection closes.
            async with await self._client.post(
                "/completions",
                body=self._body(generation),
                cast_to=object,
                stream=True,
                stream_cls=openai.AsyncStream[dict[str, Any]],
            ) as chunks:
                async for chunk in chunks:
                    for choice in chunk["choices"]:
                        if choice["token_ids"]:
                            yield _tokens(choice, generation.alternatives)
        except openai.BadRequestError as error:
            reason = error.body.get("message") if isinstance(error.body, dict) else error.message
            raise ApiError(f"vLLM refuses the request: {reason}") from error

    def failure(self) -> RunError | None:
        if self._server.is_running():
            return None
        return RunError(
            f"vLLM has ended. This is the end of its log:\n{self._server.log_end()}",
            "If it lacked memory, close other programs on the GPU or lower --context-length. "
            "--backend torch serves without vLLM.",
        )

    def _body(self, generation: Generation) -> dict[str, Any]:
        return {
            "model": _TRAINED if generation.is_trained else _BASE,
            "prompt": generation.token_ids,
            "stream": True,
            "max_tokens": generation.max_tokens,
            **generation.sampling.settings,
            "seed": generation.seed,
            "frequency_penalty": generation.frequency_penalty,
            "presence_penalty": generation.presence_penalty,
            "logit_bias": {str(id_): bias for id_, bias in generation.logit_bias.items()} or None,
            "structured_outputs": generation.grammar and {"json": generation.grammar.schema},
            "logprobs": generation.alternatives,
            "return_tokens_as_token_ids": True,
            "stop_token_ids": sorted(self._stop_ids),  # the end of turn may not be the model's EOS
            "return_token_ids": True,
        }


def _tokens(choice: dict[str, Any], alternatives: int | None) -> list[Token]:
    if alternatives is None:
        return [*map(Token, choice["token_ids"])]
    tokens, given = [], choice["logprobs"]
    for token, logprob, top in zip(
        choice["token_ids"], given["token_logprobs"], given["top_logprobs"], strict=True
    ):
        # vLLM also lists the sampled token, however unlikely it was.
        likeliest = sorted(top.items(), key=lambda pair: -pair[1])[:alternatives]
        pairs = [(int(name.removeprefix("token_id:")), value) for name, value in likeliest]
        tokens.append(Token(token, logprob, pairs))
    return tokens
