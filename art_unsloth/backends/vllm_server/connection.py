"""The server of a run, its own or another's, and getting through its outages."""

import logging
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack

from art_unsloth.backends.hardware import nvidia_gpus, showing
from art_unsloth.backends.vllm_server.client import Client, OutageError
from art_unsloth.backends.vllm_server.inspecting import (
    RUNTIME_LORA_VARIABLE,
    model_cards,
    require_model,
    sampler_options,
)
from art_unsloth.backends.vllm_server.launching import VllmServer, vllm_serve
from art_unsloth.config import Config
from art_unsloth.errors import RunError

logger = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0


class Connection:
    def __init__(self, config: Config, context_length: int, cleanup: ExitStack) -> None:
        self.grpo = config.grpo
        self._config, self._context_length = config, context_length
        self._lifetime = cleanup.enter_context(ExitStack())
        self._own: VllmServer | None = None
        if url := self.grpo.vllm_server_base_url:
            self.client = Client.of(url, self.grpo.vllm_server_timeout)
        else:
            self._start()

    def patiently(self, attempt: Callable[[], None], progress: Callable[[], int] = int) -> None:
        """Tries until it works, or until `progress` has stood still for the timeout."""
        reached, deadline, pause = -1, None, _FIRST_PAUSE
        may_restart = True
        while True:
            try:
                if deadline is not None:  # what came back may not be what went away
                    require_model(model_cards(self.client), self._config, self._context_length)
                attempt()
                break
            except OutageError as outage:
                seconds = self.grpo.vllm_server_timeout
                if deadline is None:
                    logger.warning(
                        "The vLLM server fails (%s). Retrying for %g s.", outage, seconds
                    )
                if deadline is None or progress() > reached:
                    reached, deadline = progress(), time.monotonic() + seconds
                if may_restart and self._own and not self._own.is_running():
                    logger.warning("It has ended. Its log ends:\n%s", self._own.log_end())
                    self._start()
                    may_restart, deadline = False, time.monotonic() + seconds
                elif (left := deadline - time.monotonic()) > 0:
                    time.sleep(min(pause, left))
                    pause = min(2 * pause, _LONGEST_PAUSE)
                else:
                    raise self._lasting(outage) from None
        if deadline is not None:
            logger.info("The vLLM server is back.")

    def _start(self) -> None:
        self._lifetime.close()
        config, index = self._config, self.grpo.vllm_server_gpu
        gpu = nvidia_gpus()[index]
        logger.info("Starting vLLM on GPU %d, %s. That can take some minutes.", index, gpu.name)
        self._own = self._lifetime.enter_context(
            vllm_serve(
                config.model.name,
                sampler_options(config, self._context_length, gpu),
                key=secrets.token_hex(16),
                environment={RUNTIME_LORA_VARIABLE: "1", **showing([gpu])},
            )
        )
        self.client = Client.of(self._own.url, self.grpo.vllm_server_timeout, self._own.key)

    def _lasting(self, outage: OutageError) -> RunError:
        seconds = self.grpo.vllm_server_timeout
        cause = f"The vLLM server at {self.client.url} has failed for {seconds:g} s: {outage}."
        fix = "Bring it back, then resume the run. A higher value waits longer."
        if self._own:
            cause += f" Its log ends:\n{self._own.log_end()}"
            fix = "Resume the run. If it lacked memory, lower model.gpu_memory_utilization."
        return RunError(cause, fix, "grpo.vllm_server_timeout")
