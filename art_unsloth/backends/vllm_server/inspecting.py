"""What would keep a server from sampling for a run, found before any weights load."""

import json
import shlex
import tempfile
from http import HTTPStatus
from importlib.util import find_spec
from pathlib import Path, PurePath
from typing import Any

from art_unsloth.backends.hardware import (
    MIN_COMPUTE_CAPABILITY,
    VLLM_MIN_CONTEXT,
    Gpu,
    nvidia_gpus,
)
from art_unsloth.backends.vllm_server.client import Client, OutageError
from art_unsloth.backends.vllm_server.launching import (
    KEY_VARIABLE,
    SAMPLER_VARIABLE,
    engine_options,
    find_vllm,
    lora_buffer_rank,
)
from art_unsloth.backends.vllm_server.shared_folder import new_parcel
from art_unsloth.config import Config
from art_unsloth.errors import InputError, Problem, collecting
from art_unsloth.extras import install_command

RUNTIME_LORA_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
_URL_KEY = "grpo.vllm_server_base_url"


def sampler_options(config: Config, context_length: int, card: Gpu | None = None) -> list[str]:
    options = engine_options(config, max(context_length, VLLM_MIN_CONTEXT), card)
    # No request can lift the cap on new tokens that a model's generation_config.json may set.
    return [*options, "--generation-config", "vllm"]


def require_usable_server(config: Config, context_length: int) -> None:
    """Raises InputError with all that is wrong with the server, or with starting one."""
    grpo = config.grpo
    problems: list[Problem] = []
    with tempfile.TemporaryDirectory(prefix="art-unsloth-") as scratch:
        if not grpo.vllm_server_base_url:
            with collecting(problems, "grpo.vllm_server_gpu"):
                _require_card(config)
            with collecting(problems, "grpo.vllm_mode"):
                _require_packages(config)
            with collecting(problems), new_parcel(grpo, Path(scratch)):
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
    """The base model under each of its names."""
    answer = client.ask("/v1/models")
    if answer.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        cause = f"The server refuses {KEY_VARIABLE}." if client.key else "The server wants a key."
        raise InputError(cause, f"Export its key as {KEY_VARIABLE}.", _URL_KEY)
    listed = answer.body.get("data")
    cards = [c for c in listed if isinstance(c, dict)] if isinstance(listed, list) else []
    if not (cards := [card for card in cards if isinstance(card.get("max_model_len"), int)]):
        raise OutageError(answer.complaint or "what is there does not list its model as vLLM does")
    return cards


def require_model(cards: list[dict[str, Any]], config: Config, context_length: int) -> None:
    problems, name = [], config.model.name
    # Only the last part, as a folder may lie elsewhere there. The guard compares the weights.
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
    """Offers an adapter's settings without weights. How far vLLM gets with it tells the rest."""
    with new_parcel(config.grpo, scratch) as parcel:
        settings = {"peft_type": "LORA", "bias": "none", **config.lora.model_dump()}
        (parcel.path / "adapter_config.json").write_text(json.dumps(settings))
        answer = client.post("/v1/load_lora_adapter", parcel.load_request)
    if "No adapter found" in answer.complaint or "Permission denied" in answer.complaint:
        raise InputError(
            f"The server cannot see the adapters' folder as {PurePath(parcel.server_path).parent}.",
            "Name a folder that the trainer can write and the server can read. If it is mounted "
            "elsewhere there, give that path as grpo.vllm_server_adapter_dir.",
            "grpo.vllm_adapter_dir",
        )
    if answer.status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
        fix = f"Start it with {RUNTIME_LORA_VARIABLE}=1 in its environment, and --enable-lora."
        raise InputError("The server takes no adapters while it runs.", fix, _URL_KEY)
    if "LoRA is not enabled" in answer.complaint:
        raise InputError("The server has LoRA off.", "Start it with --enable-lora.", _URL_KEY)
    if "max_lora_rank" in answer.complaint:
        fix = f"Start it with --max-lora-rank {lora_buffer_rank(config.lora.r)}, or lower this."
        raise InputError(f"The server takes no adapter of rank {config.lora.r}.", fix, "lora.r")


def _require_card(config: Config) -> None:
    cards, index = nvidia_gpus(), config.grpo.vllm_server_gpu
    otherwise = f"name a running server as {_URL_KEY}, or set grpo.vllm_mode to colocate."
    if index >= len(cards):
        seen = {0: "no NVIDIA card", 1: "only one card"}.get(len(cards), f"{len(cards)} cards")
        first = "Count them from 0" if len(cards) > 1 else "Make a second card visible"
        cause = f"There is no card {index} to start the vLLM server on: this process sees {seen}."
        raise InputError(cause, f"{first}, {otherwise}")
    if index == 0 and config.model.device != "cpu":
        raise InputError("Gpu 0 is the trainer's.", f"Choose another, {otherwise}")
    if not cards[index].is_supported:
        cause = f"{cards[index].name} is below compute capability {MIN_COMPUTE_CAPABILITY}."
        raise InputError(cause, f"Choose another, {otherwise}")


def _require_packages(config: Config) -> None:
    find_vllm()
    if config.model.load_in_4bit and not find_spec("vllm_bnb_plugin"):
        cause = "vLLM needs vllm-bnb-plugin for 4-bit weights."
        raise InputError(cause, f"Run `{install_command('gpu')}`.", "model.load_in_4bit")
