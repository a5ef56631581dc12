"""`serve`: listen on a port, load the run, and answer requests until told to stop."""

import logging
import signal
import socket
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass
from typing import Literal, Protocol

import uvicorn

from art_unsloth.backends.hardware import nvidia_gpus, pin_gpus, runs_on_cpu
from art_unsloth.backends.model_info import Architecture, StartAdapter
from art_unsloth.config import Config
from art_unsloth.deploy.as_measured import measured_decoding, system_prompt_of
from art_unsloth.deploy.serve import KEY_VARIABLE
from art_unsloth.errors import InputError, RunError
from art_unsloth.rollout.api import is_loopback, listen, url_of
from art_unsloth.rollout.api.app import AccessGuard, build_app
from art_unsloth.rollout.api.protocol import (
    ChatRequest,
    Generation,
    ModelInfo,
    Reply,
    Responder,
    Token,
    generations_for,
)
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.runs.trained import Trained
from art_unsloth.thinking import without_tags

logger = logging.getLogger(__name__)

Dtype = Literal["float32", "bfloat16", "float16"]

_MOST_THOUGHTS = 10_000
_GRACE_SECONDS = 3  # how long replies in progress may go on after Ctrl-C
# vLLM does not start unless one whole context fits beside the weights, even on a small GPU.
_USUAL_CONTEXT = {"vllm": 4096, "torch": 8192}
_WIDEST_IN_FLOAT32 = 1024  # a hidden size: models of up to about 0.6B parameters, or 2.4 GB


def serve(
    trained: Trained,
    announce: Callable[[str], None],
    host: str,
    port: int,
    api_key: str | None,
    backend: str,
    context_length: int | None,
    dtype: Dtype | None,
) -> None:
    """`announce` gets the base URL once the model is loaded. Returns on Ctrl-C or SIGTERM."""
    if not api_key and not is_loopback(host):
        cause = f"--host {host} lets other machines in, so it needs an API key."
        raise InputError(cause, f"Set {KEY_VARIABLE} or give --api-key, or leave --host out.")
    if api_key and not all("!" <= char <= "~" for char in api_key):
        cause = "The API key has a space or a character that clients cannot send."
        raise InputError(cause, "Use ASCII letters, digits and signs.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The port is taken first, so that one in use is reported before minutes of loading.
    with suppress(KeyboardInterrupt), listen(host, port) as listener:
        served = Served.load(trained, backend, context_length, dtype)
        logger.info("Loading %s on the %s backend.", served.base_name, served.backend)
        with _engine(served) as engine:
            logger.info(
                "Serving %s (trained) and %s (base), with a context of %d tokens. Ctrl-C ends it.",
                *(served.trained_name, served.base_name, served.context_length),
            )
            if served.system_prompt:
                logger.info("A request with no system message gets the run's system prompt.")
            if not is_loopback(host):
                logger.warning("The connection is not encrypted, and the key travels over it.")
            announce(f"{url_of(host, listener)}/v1")
            ApiServer(served, engine, api_key).answer(listener)


@dataclass(frozen=True)
class Served(ModelInfo):
    """Adds what an engine needs in order to load the run. It holds no weights."""

    backend: str
    config: Config
    adapter: StartAdapter

    @classmethod
    def load(
        cls, trained: Trained, backend: str, context_length: int | None, dtype: Dtype | None = None
    ) -> "Served":
        config = trained.config()
        model = config.model
        pin_gpus()
        if backend == "vllm" and not nvidia_gpus():
            cause = "vLLM needs an NVIDIA GPU, and nvidia-smi shows none."
            raise InputError(cause, "Run `doctor` to see why, or use --backend torch.")
        architecture = Architecture.load(model.source)
        if backend == "auto":
            did_without = model.device == "cpu" or model.sampler == "torch"
            did_without |= architecture.needs_portable_backend
            backend = "torch" if did_without or not nvidia_gpus() else "vllm"
        adapter = StartAdapter.load(str(trained.adapter), config.lora)
        config.lora = adapter.lora
        if model.device != "cpu":  # the run may come from another machine
            model.device = "auto"
        is_small = 0 < architecture.sizes.get("hidden_size", 0) <= _WIDEST_IN_FLOAT32
        if dtype or (model.dtype == "auto" and is_small and runs_on_cpu(model.device)):
            # In 16 bits, a batch's size changes the rounding enough to reword greedy replies.
            model.dtype = dtype or "float32"
        native = architecture.context_length
        if context_length and native and context_length > native:
            fix = f"Set --context-length to {native} or less."
            raise InputError(f"The model's context ends at {native} tokens.", fix)
        of_the_run = model.max_seq_length or 2 * config.grpo.max_completion_length
        wanted = context_length or max(_USUAL_CONTEXT[backend], of_the_run)
        chat = ChatFormat.of(model)
        return cls(
            chat=chat,
            trained_name=trained.name + "-trained" * (trained.name == model.name),
            # An agent may ask for the base model by name, and was answered by the trained one.
            base_name=model.name + "-base" * bool(config.env.agent or config.env.command),
            system_prompt=system_prompt_of(trained, config),
            sampling=measured_decoding(trained, config, chat),
            context_length=min(wanted, native or wanted),
            vocabulary_size=architecture.sizes.get("vocab_size"),
            thinking_budget=model.thinking_budget,
            backend=backend,
            config=config,
            adapter=adapter,
        )


class Engine(Protocol):
    def generate(self, generation: Generation) -> AsyncGenerator[list[Token], None]:
        """As `Responder.generate`."""

    def failure(self) -> RunError | None:
        """Returns the reason if the engine can no longer answer any request."""


def _engine(served: Served) -> AbstractContextManager[Engine]:
    if served.backend == "vllm":
        from art_unsloth.deploy.serve.vllm_engine import vllm_engine

        logger.info("vLLM takes minutes to start. --backend torch starts sooner, but is slower.")
        return vllm_engine(served)
    from art_unsloth.deploy.serve.portable_engine import PortableEngine  # loads torch

    return closing(PortableEngine(served))


class _ServedResponder(Responder):
    def __init__(self, model: ModelInfo, engine: Engine) -> None:
        super().__init__([model.trained_name, model.base_name], model.context_length)
        self.chat, self._model, self._engine = model.chat, model, engine
        self.thinking_budget, self._thoughts = model.thinking_budget, dict[str, str]()

    def record(self, generation: Generation, reply: Reply) -> None:
        """Most frameworks drop the thought before a call. Training kept it in the context."""
        if reply.calls and reply.thinking:
            self._thoughts[reply.calls[0].id] = without_tags(reply.thinking)
            if len(self._thoughts) > _MOST_THOUGHTS:
                del self._thoughts[next(iter(self._thoughts))]

    def generations(self, request: ChatRequest) -> list[Generation]:
        for message in request.messages:
            for call in message.tool_calls[:1]:
                message.reasoning_content = message.reasoning_content or self._thoughts.get(
                    call["id"]
                )
        return generations_for(request, self._model)

    def generate(self, generation: Generation) -> AsyncGenerator[list[Token], None]:
        return self._engine.generate(generation)


class ApiServer(uvicorn.Server):
    """Uvicorn's server, which here also stops when the engine has failed."""

    def __init__(self, model: ModelInfo, engine: Engine, key: str | None) -> None:
        responder = _ServedResponder(model, engine)
        app = AccessGuard(build_app(lambda _key: responder), key)
        config = uvicorn.Config(app, log_level="warning", ws="none", lifespan="off")
        config.timeout_graceful_shutdown = _GRACE_SECONDS
        super().__init__(config)
        self._engine = engine

    def answer(self, listener: socket.socket) -> None:
        # Uvicorn would log an error for each reply that is cut short when the server stops.
        logging.getLogger("uvicorn.error").addFilter(lambda _: not self.should_exit)
        self.run([listener])
        if failure := self._engine.failure():
            raise failure

    async def on_tick(self, counter: int) -> bool:
        self.should_exit |= self._engine.failure() is not None
        return await super().on_tick(counter)
