"""A server's life: listen, load, answer until it is told to end."""

import logging
import signal
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

import uvicorn
from starlette.types import ASGIApp

from art_unsloth.deploy.serve import KEY_VARIABLE
from art_unsloth.deploy.serve.addresses import is_loopback, listen, url_of
from art_unsloth.deploy.serve.app import build_app
from art_unsloth.deploy.serve.engine import Engine
from art_unsloth.deploy.serve.served import Dtype, Served
from art_unsloth.errors import InputError
from art_unsloth.runs.trained import Trained

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 3  # for replies in progress


def serve(
    trained: Trained,
    host: str,
    port: int,
    key: str | None,
    backend: str,
    context_length: int | None,
    announce: Callable[[str], None],
    dtype: Dtype | None = None,
) -> None:
    """`announce` gets the base URL once the model is loaded. Returns on Ctrl-C or SIGTERM."""
    _check_key(key, host)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The port comes first, so that one in use is reported before the minutes of loading.
    with suppress(KeyboardInterrupt), listen(host, port) as listener:
        served = Served.load(trained, backend, context_length, dtype)
        logger.info("Loading %s on the %s backend.", served.base_name, served.backend)
        with _engine(served) as engine:
            _describe(served, host)
            announce(f"{url_of(host, listener)}/v1")
            Server(build_app(served, engine, key), engine).answer(listener)


class Server(uvicorn.Server):
    """Also ends when its engine has."""

    def __init__(self, app: ASGIApp, engine: Engine) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                log_level="warning",
                ws="none",
                lifespan="off",
                timeout_graceful_shutdown=_GRACE_SECONDS,
            )
        )
        self._engine = engine

    def answer(self, listener: socket.socket) -> None:
        # Cutting replies short at the end is no error, though each would be logged as one.
        logging.getLogger("uvicorn.error").addFilter(lambda _: not self.should_exit)
        self.run([listener])
        if failure := self._engine.failure():
            raise failure

    async def on_tick(self, counter: int) -> bool:
        self.should_exit |= self._engine.failure() is not None
        return await super().on_tick(counter)


def _check_key(key: str | None, host: str) -> None:
    if not key and not is_loopback(host):
        raise InputError(
            f"--host {host} lets other machines in, so it needs an API key.",
            f"Set {KEY_VARIABLE} or give --api-key, or leave --host alone.",
        )
    if key and not all("!" <= char <= "~" for char in key):
        cause = "The API key has a space or a character that clients cannot send."
        raise InputError(cause, "Use ASCII letters, digits and signs.")


def _engine(served: Served) -> AbstractContextManager[Engine]:
    if served.backend == "vllm":
        from art_unsloth.deploy.serve.vllm_engine import vllm_engine

        logger.info("vLLM takes minutes to start. --backend torch starts sooner, and is slower.")
        return vllm_engine(served)
    from art_unsloth.deploy.serve.portable_engine import portable_engine

    return portable_engine(served)


def _describe(served: Served, host: str) -> None:
    logger.info(
        "Serving %s (trained) and %s (base), with a context of %d tokens. Ctrl-C ends it.",
        *(served.trained_name, served.base_name, served.context_length),
    )
    if served.config.data.system_prompt:
        logger.info("A request with no system message gets the run's.")
    if not is_loopback(host):
        logger.warning("The connection is not encrypted, and the key travels over it.")
