"""Which backend a run takes, and why. It never falls back to a slower one unasked."""

from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from art_unsloth.backends.hardware import (
    INSTALL_BUILD_TOOLS,
    MIN_COMPUTE_CAPABILITY,
    MIN_DRIVER,
    Card,
    driver_failure,
    missing_build_tools,
    nvidia_cards,
)
from art_unsloth.config.schema import ModelSettings
from art_unsloth.errors import InputError
from art_unsloth.extras import install_command

USE_PORTABLE = "--set model.backend=torch takes the slower portable backend instead."
_USE_CPU = "--set model.device=cpu trains without the card."


@dataclass(frozen=True)
class Choice:
    backend: Literal["unsloth", "torch"]
    reason: str


def choose_backend(model: ModelSettings) -> Choice:
    if model.attn_implementation == "flash_attention_2" and not _is_installed("flash-attn"):
        fix = "Install it, or set this to auto."
        raise InputError("flash-attn is not installed.", fix, "model.attn_implementation")
    if model.device not in ("auto", "cuda"):
        if model.backend != "unsloth":
            return Choice("torch", f"model.device is {model.device}")
        cause = f"The unsloth backend runs on CUDA, not on {model.device}."
        raise InputError(cause, f"Set it to auto. {USE_PORTABLE}", "model.device")
    card = _usable_card()
    is_amd = Path("/dev/kfd").exists()  # ROCm's torch calls its cards cuda too
    if not card and (model.backend == "unsloth" or (model.device == "cuda" and not is_amd)):
        raise InputError(
            "This needs an NVIDIA card, and nvidia-smi shows none.",
            "Install the NVIDIA driver, or set it to auto.",
            "model.backend" if model.backend == "unsloth" else "model.device",
        )
    if model.backend == "torch":
        return Choice("torch", "model.backend asks for it")
    if not card:
        return Choice("torch", "no NVIDIA card was found")
    _require_unsloth(model, card)
    return Choice("unsloth", f"{card.name} was found")


def _usable_card() -> Card | None:
    """A card that is there and cannot be used is a problem, and no reason to take the CPU."""
    card = next(iter(nvidia_cards()), None)
    if card is None:
        if failure := driver_failure():
            fix = f"Restart the machine, or reinstall the driver. {_USE_CPU}"
            raise InputError(f"nvidia-smi fails: {failure}", fix, "model.device")
    elif card.compute_capability < MIN_COMPUTE_CAPABILITY:
        cause = f"{card.name} is below compute capability {MIN_COMPUTE_CAPABILITY}."
        raise InputError(cause, f"Use a newer card. {_USE_CPU}", "model.device")
    elif card.has_old_driver:
        fix = f"Install NVIDIA driver {MIN_DRIVER} or newer. {_USE_CPU}"
        raise InputError(f"Driver {card.driver} cannot run CUDA 13.", fix, "model.device")
    return card


def _require_unsloth(model: ModelSettings, card: Card) -> None:
    if tools := missing_build_tools():
        cause = f"Unsloth's kernels need {' and '.join(tools)}."
        raise InputError(cause, f"{INSTALL_BUILD_TOOLS}. {USE_PORTABLE}", "model.backend")
    if model.dtype == "float32":
        cause = "Unsloth starts vLLM in float16 or bfloat16 only."
        raise InputError(cause, f"Set it to auto. {USE_PORTABLE}", "model.dtype")
    needed = [
        "unsloth",
        "unsloth_zoo",
        "vllm",
        *(["vllm-bnb-plugin"] if model.load_in_4bit else []),
    ]
    if missing := [name for name in needed if not _is_installed(name)]:
        raise InputError(
            f"{card.name} was found, but these are not installed: {', '.join(missing)}.",
            f"Run `{install_command('gpu')}`, on Linux or WSL2. {USE_PORTABLE}",
            "model.backend",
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
