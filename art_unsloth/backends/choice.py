"""Which backend a run takes, and why. It never falls back to a slower one unasked."""

from dataclasses import dataclass
from importlib import metadata
from typing import Literal

from art_unsloth.backends.hardware import Card, nvidia_cards
from art_unsloth.config.schema import ModelSettings
from art_unsloth.errors import InputError

USE_PORTABLE = "--set model.backend=torch takes the slower portable backend instead."
_MIN_COMPUTE_CAPABILITY = 7.0


@dataclass(frozen=True)
class Choice:
    backend: Literal["unsloth", "torch"]
    reason: str


def choose_backend(model: ModelSettings) -> Choice:
    if model.backend == "torch":
        return Choice("torch", "model.backend asks for it")
    if model.device not in ("auto", "cuda"):
        if model.backend == "auto":
            return Choice("torch", f"model.device is {model.device}")
        cause = f"The unsloth backend runs on CUDA, not on {model.device}."
        raise InputError(cause, f"Set it to auto. {USE_PORTABLE}", "model.device")
    cards = nvidia_cards()
    if not cards:
        if model.backend == "auto" and model.device == "auto":
            return Choice("torch", "no NVIDIA card was found")
        raise InputError(
            "This needs an NVIDIA card, and nvidia-smi shows none.",
            "Install the NVIDIA driver, or set it to auto.",
            "model.backend" if model.backend == "unsloth" else "model.device",
        )
    _require_unsloth(model, cards[0])
    return Choice("unsloth", f"{cards[0].name} was found")


def _require_unsloth(model: ModelSettings, card: Card) -> None:
    if card.compute_capability < _MIN_COMPUTE_CAPABILITY:
        cause = f"{card.name} has compute capability {card.compute_capability}; vLLM needs 7.0."
        raise InputError(cause, USE_PORTABLE, "model.backend")
    needed = [
        "unsloth",
        "unsloth_zoo",
        "vllm",
        *(["vllm-bnb-plugin"] if model.load_in_4bit else []),
    ]
    if missing := [name for name in needed if not _is_installed(name)]:
        raise InputError(
            f"{card.name} was found, but these are not installed: {', '.join(missing)}.",
            "Run `pip install -r requirements.txt`, or `pip install 'art-unsloth[gpu]'`, on Linux "
            f"or WSL2. {USE_PORTABLE}",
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
