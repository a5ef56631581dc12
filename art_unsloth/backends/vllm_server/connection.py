"""Checking a run's vLLM server before any weights load, and getting through its outages."""

import json
import logging
import secrets
import shlex
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from http import HTTPStatus
from importlib.util import find_spec
from pathlib import Path, PurePath
from typing import Any

from art_unsloth.backends.hardware import (
    MIN_COMPUTE_CAPABILITY,
    VLLM_MIN_CONTEXT,
    Gpu,
    nvidia_gpus,
    showing,
)
from art_unsloth.backends.vllm_server.client import Client, OutageError, shared_adapter
from art_unsloth.backends.vllm_server.server_process import (
    KEY_VARIABLE,
    SAMPLER_VARIABLE,
    VllmServer,
    engine_options,
    find_vllm,
    lora_buffer_rank,
    vllm_serve,
)
from art_unsloth.config import Config
from art_unsloth.errors import InputError, Problem, RunError, collecting
from art_unsloth.extras import install_command

logger = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0
RUNTIME_LORA_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
_URL_KEY = "grpo.vllm_server_base_url"


class Connection:
    """The server that a run samples from. It is started here, unless the run names its URL."""

    def __init__(self, config: Config, context_length: int, cleanup: ExitStack) -> None:
        self.grpo, self.cleanup = config.grpo, cleanup
        self._config, self._context_length = config, context_length
        self._lifetime = cleanup.enter_context(ExitStack())
        self._own: VllmServer | None = None
        if url := self.grpo.vllm_server_base_url:
            self.client = Client.of(url, self.grpo.vllm_server_timeout)
        else:
            self._start()

    def patiently(self, attempt: Callable[[], None], progress: Callable[[], int] = int) -> None:
        """Retry `attempt` until it works, or until `progress` has stood still for the timeout."""
        reached, deadline, pause = -1, None, _FIRST_PAUSE
        may_restart = True
        while True:
            try:
                if deadline is not None:  # a restarted server may hold another model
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
        fix = "Restart the server, then resume the run. Raise this setting to wait longer."
        if self._own:
            cause += f" Its log ends:\n{self._own.log_end()}"
            fix = "Resume the run. If it lacked memory, lower model.gpu_memory_utilization."
        return RunError(cause, fix, "grpo.vllm_server_timeout")


def sampler_options(config: Config, context_length: int, gpu: Gpu | None = None) -> list[str]:
    options = engine_options(config, max(context_length, VLLM_MIN_CONTEXT), gpu)
    # No request can lift the cap on new tokens that a model's generation_config.json may set.
    return [*options, "--generation-config", "vllm"]


def require_usable_server(config: Config, context_length: int) -> None:
    """Raises InputError with all that is wrong with the server, or with starting one."""
    grpo = config.grpo
    problems: list[Problem] = []
    with tempfile.TemporaryDirectory(prefix="art-unsloth-") as scratch:
        if not grpo.vllm_server_base_url:
            with collecting(problems, "grpo.vllm_server_gpu"):
                _require_gpu(config)
            with collecting(problems, "grpo.vllm_mode"):
                _require_packages(config)
            with collecting(problems), shared_adapter(grpo, Path(scratch)):
                pass
        else:
            client = Client.of(grpo.vllm_server_base_url, grpo.vllm_server_timeout)
            try:
                cards = model_cards(client)
                with collecting(problems):
                    require_model(cards, config, context_length)
                with collecting(problems):
                    _require_adapters(client, config, Path(scratch))
            except OutageError as outage:
                command = ["vllm", "serve", config.model.name]
                command += sampler_options(config, context_length)
                raise InputError(
                    f"No vLLM server answers at {client.url}: {outage}.",
                    f"Correct the address, or start one there and wait until it is up: "
                    f"{SAMPLER_VARIABLE}=0 {RUNTIME_LORA_VARIABLE}=1 {shlex.join(command)}",
                    _URL_KEY,
                ) from None
    if problems:
        raise InputError.of(problems)


def model_cards(client: Client) -> list[dict[str, Any]]:
    """The entries of /v1/models for the base model, one for each of its names."""
    answer = client.ask("/v1/models")
    if answer.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        cause = f"The server refuses {KEY_VARIABLE}." if client.key else "The server wants a key."
        raise InputError(cause, f"Export its key as {KEY_VARIABLE}.", _URL_KEY)
    listed = answer.body.get("data")
    cards = [c for c in listed if isinstance(c, dict)] if isinstance(listed, list) else []
    if not (cards := [card for card in cards if isinstance(card.get("max_model_len"), int)]):
        raise OutageError(answer.complaint or "its list of models is not like vLLM's")
    return cards


def require_model(cards: list[dict[str, Any]], config: Config, context_length: int) -> None:
    problems, name = [], config.model.name
    # Compare only the last part, as the server's path may differ. The guard compares the weights.
    served = [str(card.get(field)) for card in cards for field in ("root", "id")]
    if PurePath(name).name.lower() not in {PurePath(each).name.lower() for each in served}:
        fix = (
            f"Start it with {name}. If these are the same weights, give it "
            f"--served-model-name {shlex.quote(name)}."
        )
        problems.append(Problem(f"The server holds another model, {served[0]}.", fix, _URL_KEY))
    needed = max(context_length, VLLM_MIN_CONTEXT)
    if (context := cards[0]["max_model_len"]) < needed:
        problems.append(
            Problem(
                f"The run needs a context of {needed} tokens, and the server has {context}.",
                f"Start it with --max-model-len {needed}, or lower grpo.max_completion_length, "
                "eval.max_completion_length and model.max_seq_length.",
                _URL_KEY,
            )
        )
    if problems:
        raise InputError.of(problems)


def _require_adapters(client: Client, config: Config, scratch: Path) -> None:
    """Offer the server an adapter without weights. Its error shows if a real one would load."""
    with shared_adapter(config.grpo, scratch) as shared:
        settings = {"peft_type": "LORA", "bias": "none", **config.lora.model_dump()}
        (shared.path / "adapter_config.json").write_text(json.dumps(settings))
        answer = client.post("/v1/load_lora_adapter", shared.load_request)
    if "No adapter found" in answer.complaint or "Permission denied" in answer.complaint:
        raise InputError(
            f"The server cannot see the adapters' folder as {PurePath(shared.server_path).parent}.",
            "Name a folder that the trainer can write and the server can read. If it is mounted "
            "elsewhere there, give that path as grpo.vllm_server_adapter_dir.",
            "grpo.vllm_adapter_dir",
        )
    if answer.status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
        fix = f"Start it with {RUNTIME_LORA_VARIABLE}=1 in its environment, and --enable-lora."
        raise InputError("The server cannot load adapters at run time.", fix, _URL_KEY)
    if "LoRA is not enabled" in answer.complaint:
        raise InputError("The server has LoRA off.", "Start it with --enable-lora.", _URL_KEY)
    if "max_lora_rank" in answer.complaint:
        fix = f"Start it with --max-lora-rank {lora_buffer_rank(config.lora.r)}, or lower lora.r."
        raise InputError(f"The server takes no adapter of rank {config.lora.r}.", fix, "lora.r")


def _require_gpu(config: Config) -> None:
    gpus, index = nvidia_gpus(), config.grpo.vllm_server_gpu
    otherwise = f"name a running server as {_URL_KEY}, or set grpo.vllm_mode to colocate."
    if index >= len(gpus):
        seen = {0: "no NVIDIA GPU", 1: "only one GPU"}.get(len(gpus), f"{len(gpus)} GPUs")
        first = "Count them from 0" if len(gpus) > 1 else "Make a second GPU visible"
        cause = f"There is no GPU {index} to start the vLLM server on: this process sees {seen}."
        raise InputError(cause, f"{first}, {otherwise}")
    if index == 0 and config.model.device != "cpu":
        raise InputError("GPU 0 is the trainer's.", f"Choose another, {otherwise}")
    if not gpus[index].is_supported:
        cause = f"{gpus[index].name} is below compute capability {MIN_COMPUTE_CAPABILITY}."
        raise InputError(cause, f"Choose another, {otherwise}")


def _require_packages(config: Config) -> None:
    find_vllm()
    if config.model.load_in_4bit and not find_spec("vllm_bnb_plugin"):
        cause = "vLLM needs vllm-bnb-plugin for 4-bit weights."
        raise InputError(cause, f"Run `{install_command('gpu')}`.", "model.load_in_4bit")
