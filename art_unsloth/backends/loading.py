"""What the two backends have in common, and the one way to get either."""

import atexit
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from safetensors import SafetensorError

from art_unsloth.backends.budget import Budget
from art_unsloth.backends.choice import Choice
from art_unsloth.backends.hardware import nvidia_cards
from art_unsloth.config import Config
from art_unsloth.errors import InputError, describe
from art_unsloth.model_files import name_and_revision
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.types import Sampler, Transcript

if TYPE_CHECKING:
    from art_unsloth.backends.supervised import SupervisedTrainer
    from art_unsloth.backends.trainer import EpisodeTrainer


class Backend(Protocol):
    model: Any  # a PEFT model whose only trainable parameters are its LoRA adapter
    tokenizer: Any

    @property
    def sampler(self) -> Sampler: ...

    def make_trainer(self, config: Config) -> "EpisodeTrainer": ...

    def make_supervised_trainer(
        self, config: Config, transcripts: Sequence[Transcript], steps: int
    ) -> "SupervisedTrainer": ...


def load_backend(
    choice: Choice,
    config: Config,
    chat: ChatFormat,
    context_length: int,
    scratch: Path,
    cleanup: ExitStack | None = None,
    budget: Budget | None = None,
) -> Backend:
    """`scratch` takes the files that the libraries insist on writing.

    A vLLM server that it starts ends with `cleanup`, or else with the process.
    """
    hush_libraries()
    _require_the_checked_card(config)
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


def _require_the_checked_card(config: Config) -> None:
    """A program that used CUDA before the run has fixed the cards' numbers for good."""
    torch, cards, every = sys.modules.get("torch"), nvidia_cards(), nvidia_cards({})
    if len(every) < 2 or config.model.device not in ("auto", "cuda"):
        return
    if not (cards and torch and torch.cuda.is_available()):
        return
    taken = torch.cuda.get_device_properties(0)
    if any(card.uuid.endswith(str(taken.uuid)) and card.uuid != cards[0].uuid for card in every):
        raise InputError(
            f"The run was checked for {cards[0].name}, but this program had already started "
            f"CUDA on {taken.name}.",
            f"Start the program with CUDA_VISIBLE_DEVICES={cards[0].uuid} in its environment.",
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
