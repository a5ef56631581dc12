"""Choosing a backend and loading it. A run never falls back to a slower one unasked."""

import atexit
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from safetensors import SafetensorError

from art_unsloth.backends.hardware import (
    INSTALL_BUILD_TOOLS,
    MIN_COMPUTE_CAPABILITY,
    MIN_DRIVER,
    Gpu,
    driver_failure,
    missing_build_tools,
    nvidia_gpus,
    pin_gpus,
)
from art_unsloth.backends.memory import Budget
from art_unsloth.config import Config
from art_unsloth.errors import InputError, describe
from art_unsloth.extras import install_command
from art_unsloth.model_files import name_and_revision

USE_PORTABLE = "--set model.backend=torch takes the slower portable backend instead."
USE_TORCH_SAMPLER = "--set model.sampler=torch trains without vLLM, and samples more slowly."
_USE_CPU = "--set model.device=cpu trains without the GPU."
if TYPE_CHECKING:
    from art_unsloth.backends.backend import Backend
    from art_unsloth.rollout.chat import ChatFormat


@dataclass(frozen=True)
class Choice:
    backend: Literal["unsloth", "torch"]
    reason: str


def choose_backend(config: Config) -> Choice:
    model = config.model
    if model.sampler == "torch" and config.grpo.uses_server:
        cause = "The sampler is set to torch, but grpo.vllm_mode asks for a vLLM server."
        raise InputError(cause, "Set it to auto, or grpo.vllm_mode to colocate.", "model.sampler")
    choice = _choose(config)
    if model.sampler == "vllm" and choice.backend == "torch" and not config.grpo.uses_server:
        raise InputError(
            f"vLLM runs in the unsloth backend only, and this run takes torch: {choice.reason}.",
            "Set it to auto, or set grpo.vllm_mode to server.",
            "model.sampler",
        )
    return choice


def _choose(config: Config) -> Choice:
    model = config.model
    if model.attn_implementation == "flash_attention_2" and not _is_installed("flash-attn"):
        fix = "Install it, or set this to auto."
        raise InputError("flash-attn is not installed.", fix, "model.attn_implementation")
    if model.device not in ("auto", "cuda"):
        if model.backend != "unsloth":
            return Choice("torch", f"model.device is {model.device}")
        cause = f"The unsloth backend runs on CUDA, not on {model.device}."
        raise InputError(cause, f"Set it to auto. {USE_PORTABLE}", "model.device")
    pin_gpus()  # before the check runs the user's code, which may start CUDA
    gpu = _usable_gpu()
    is_amd = Path("/dev/kfd").exists()  # ROCm's torch calls its GPUs cuda too
    if not gpu and (model.backend == "unsloth" or (model.device == "cuda" and not is_amd)):
        raise InputError(
            "This needs an NVIDIA GPU, and nvidia-smi shows none.",
            "Install the NVIDIA driver, or set it to auto.",
            "model.backend" if model.backend == "unsloth" else "model.device",
        )
    if model.backend == "torch":
        return Choice("torch", "model.backend asks for it")
    if not gpu:
        return Choice("torch", "no NVIDIA GPU was found")
    _require_unsloth(config, gpu)
    return Choice("unsloth", f"{gpu.name} was found")


def wider_type_advice() -> str:
    """What to set when float16 overflows, in a form that this machine accepts."""
    if any(not gpu.has_bfloat16 for gpu in nvidia_gpus()[:1]):
        return (
            "If float16 overflows, set model.backend to torch and model.dtype to float32, "
            "as this GPU has no bfloat16."
        )
    return "If model.dtype is float16, set it to bfloat16, which does not overflow."


def _usable_gpu() -> Gpu | None:
    """A GPU that is present but unusable is an error, so that no run takes the CPU by surprise."""
    gpu = next(iter(nvidia_gpus()), None)
    if gpu is None:
        if failure := driver_failure():
            fix = f"Restart the machine, or reinstall the driver. {_USE_CPU}"
            raise InputError(f"nvidia-smi fails: {failure}", fix, "model.device")
    elif not gpu.is_supported:
        cause = f"{gpu.name} is below compute capability {MIN_COMPUTE_CAPABILITY}."
        raise InputError(cause, f"Use a newer GPU. {_USE_CPU}", "model.device")
    elif gpu.has_old_driver:
        fix = f"Install NVIDIA driver {MIN_DRIVER} or newer. {_USE_CPU}"
        raise InputError(f"Driver {gpu.driver} cannot run CUDA 13.", fix, "model.device")
    return gpu


def _require_unsloth(config: Config, gpu: Gpu) -> None:
    model = config.model
    if tools := missing_build_tools():
        cause = f"Unsloth's kernels need {' and '.join(tools)}."
        raise InputError(cause, f"{INSTALL_BUILD_TOOLS}. {USE_PORTABLE}", "model.backend")
    if model.dtype == "float32":
        cause = "The unsloth backend runs in float16 or bfloat16 only."
        raise InputError(cause, f"Set it to auto. {USE_PORTABLE}", "model.dtype")
    own = [name for name in ("unsloth", "unsloth_zoo") if not _is_installed(name)]
    for_vllm = ["vllm", *(["vllm-bnb-plugin"] if model.load_in_4bit else [])]
    if missing := own + [n for n in for_vllm if config.colocates_vllm and not _is_installed(n)]:
        otherwise = USE_PORTABLE if own else USE_TORCH_SAMPLER
        raise InputError(
            f"{gpu.name} was found, but these are not installed: {', '.join(missing)}.",
            f"Run `{install_command('gpu')}`, on Linux or WSL2. {otherwise}",
            "model.backend" if own else "model.sampler",
        )
    if model.attn_implementation != "auto":
        cause = "Unsloth brings its own attention, and would ignore this."
        raise InputError(cause, f"Set it to auto. {USE_PORTABLE}", "model.attn_implementation")


def _is_installed(package: str) -> bool:
    try:
        metadata.version(package)
    except metadata.PackageNotFoundError:
        return False
    return True


def load_backend(
    choice: Choice,
    config: Config,
    chat: "ChatFormat",
    context_length: int,
    scratch: Path,
    cleanup: ExitStack | None = None,
    budget: Budget | None = None,
) -> "Backend":
    """Load the model. `scratch` takes the files that the libraries insist on writing.

    If this starts a vLLM server, the server ends with `cleanup`, or else with the process.
    """
    hush_libraries()
    _require_the_checked_gpu(config)
    budget = budget or Budget.unplanned(config, context_length)
    if config.grpo.uses_server:  # first, so that a failure to start is known before weights load
        from art_unsloth.backends.vllm_server.connection import Connection

        if cleanup is None:
            atexit.register((cleanup := ExitStack()).close)
        server = Connection(config, context_length, cleanup)
    backend: Backend
    try:
        if choice.backend == "unsloth":
            from art_unsloth.backends.unsloth import import_unsloth

            import_unsloth(config.model, with_engine=config.colocates_vllm)
            from art_unsloth.backends.unsloth.backend import UnslothBackend

            backend = UnslothBackend(config, chat, context_length, scratch, budget)
        else:
            with _hidden("vllm", "wandb"):
                from art_unsloth.backends.portable.backend import PortableBackend

            backend = PortableBackend(config, chat, scratch, budget)
    except SafetensorError as error:
        cause = f"The weights of {config.model.name} are damaged: {error}"
        raise InputError(cause, "Download or save the model again.", "model.name") from error
    except OSError as error:  # how Transformers reports missing and unreachable weights
        raise InputError(
            f"The weights of {config.model.name} cannot be loaded: {describe(error)}",
            "Check the connection, the free disk space and your access (`hf auth login --force`).",
            "model.name",
        ) from error
    if config.grpo.uses_server:
        from art_unsloth.backends.vllm_server.sampler import ServerSampler  # loads torch

        pad_id = backend.tokenizer.pad_token_id if choice.backend == "unsloth" else None
        backend.sampler = ServerSampler(server, backend.model, chat.stop_ids, scratch, pad_id)
    saved = backend.model.peft_config["default"]  # so that stock PEFT loads the same base weights
    saved.base_model_name_or_path, saved.revision = name_and_revision(config.model.source)
    return backend


def _require_the_checked_gpu(config: Config) -> None:
    """If the program used CUDA before the run, it is too late to choose the GPU."""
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
    noisy = ("torch.utils._pytree", "torch.utils.cpp_extension", "bitsandbytes.backends.cpu.ops")
    for name in noisy:
        logging.getLogger(name).addFilter(_is_error)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR
