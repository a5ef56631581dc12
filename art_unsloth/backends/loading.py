"""The one way to load either backend."""

import atexit
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from art_unsloth.backends.budget import Budget
from art_unsloth.backends.choice import Choice
from art_unsloth.backends.hardware import nvidia_gpus
from art_unsloth.config import Config
from art_unsloth.errors import InputError, describe
from art_unsloth.model_files import name_and_revision
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.types import Sampler

if TYPE_CHECKING:
    from art_unsloth.backends.backend import Backend


def load_backend(
    choice: Choice,
    config: Config,
    chat: ChatFormat,
    context_length: int,
    scratch: Path,
    cleanup: ExitStack | None = None,
    budget: Budget | None = None,
) -> "Backend":
    """`scratch` takes the files that the libraries insist on writing.

    A vLLM server that it starts ends with `cleanup`, or else with the process.
    """
    hush_libraries()
    _require_the_checked_gpu(config)
    budget = budget or Budget.unplanned(config, context_length)
    backend: Backend
    server_sampler = None
    if config.grpo.uses_server:
        server_sampler = _connect(config, chat, context_length, scratch, cleanup)
    try:
        if choice.backend == "unsloth":
            from art_unsloth.backends.unsloth.importing import import_unsloth

            import_unsloth(config.model, with_engine=config.colocates_vllm)
            from art_unsloth.backends.unsloth.backend import UnslothBackend

            backend = UnslothBackend(config, chat, context_length, scratch, budget, server_sampler)
        else:
            with _hidden("vllm", "wandb"):
                from art_unsloth.backends.portable.backend import PortableBackend

            backend = portable = PortableBackend(config, chat, scratch, budget)
            if server_sampler:
                portable.sampler = server_sampler(portable.model, None)
    except SafetensorError as error:
        cause = f"The weights of {config.model.name} are damaged: {error}"
        raise InputError(cause, "Download or save the model again.", "model.name") from error
    except OSError as error:  # how Transformers reports missing and unreachable weights
        raise InputError(
            f"The weights of {config.model.name} cannot be loaded: {describe(error)}",
            "Check the connection, the free disk space and your access (`hf auth login --force`).",
            "model.name",
        ) from error
    saved = backend.model.peft_config["default"]  # so that stock PEFT loads the same base weights
    saved.base_model_name_or_path, saved.revision = name_and_revision(config.model.source)
    return backend


def _require_the_checked_gpu(config: Config) -> None:
    """A program that used CUDA before the run has fixed the GPUs' numbers for good."""
    torch, gpus, every = sys.modules.get("torch"), nvidia_gpus(), nvidia_gpus({})
    if len(every) < 2 or config.model.device not in ("auto", "cuda"):
        return
    if not (gpus and torch and torch.cuda.is_available()):
        return
    taken = torch.cuda.get_device_properties(0)
    if any(gpu.uuid.endswith(str(taken.uuid)) and gpu.uuid != gpus[0].uuid for gpu in every):
        raise InputError(
            f"The run was checked for {gpus[0].name}, but this program had already started "
            f"CUDA on {taken.name}.",
            f"Start the program with CUDA_VISIBLE_DEVICES={gpus[0].uuid} in its environment.",
            "model.device",
        )


def _connect(
    config: Config, chat: ChatFormat, context_length: int, scratch: Path, cleanup: ExitStack | None
) -> Callable[[Any, int | None], Sampler]:
    """The server comes first, so that one that cannot start is known before the weights load."""
    from art_unsloth.backends.vllm_server.connection import Connection

    if cleanup is None:
        cleanup = ExitStack()
        atexit.register(cleanup.close)
    server = Connection(config, context_length, cleanup)

    def sampler(model: Any, pad_id: int | None) -> Sampler:
        from art_unsloth.backends.vllm_server.sampler import ServerSampler  # loads torch

        return ServerSampler(server, model, chat.stop_ids, scratch, cleanup, pad_id)

    return sampler


@contextmanager
def _hidden(*packages: str) -> Iterator[None]:
    """TRL imports these if it finds them. That takes seconds, and fails if vLLM is broken."""
    unloaded: dict[str, Any] = {name: None for name in packages if name not in sys.modules}
    sys.modules.update(unloaded)
    try:
        yield
    finally:
        for name in unloaded:
            del sys.modules[name]


def hush_libraries() -> None:
    """These warn on every start, about things that no user can or needs to change."""
    for name in (
        "torch.utils._pytree",
        "torch.utils.cpp_extension",
        "bitsandbytes.backends.cpu.ops",
    ):
        logging.getLogger(name).addFilter(_is_error)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
