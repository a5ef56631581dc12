"""The LoRA weights of a PEFT model: copying, swapping, saving and loading them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from art_unsloth.backends.model_info import WEIGHTS_FILE, StartAdapter
from art_unsloth.errors import InputError

Weights = dict[str, torch.Tensor]


def parameters(model: Any) -> Weights:
    """The LoRA weights, by the names that PEFT gives them on disk."""
    return {
        name.replace(".default.", "."): parameter
        for name, parameter in model.named_parameters()
        if ".lora_A." in name or ".lora_B." in name
    }


def snapshot(model: Any) -> Weights:
    return {name: weight.detach().clone() for name, weight in parameters(model).items()}


@torch.no_grad()
def assign(model: Any, weights: Weights) -> None:
    for name, parameter in parameters(model).items():
        parameter.copy_(weights[name])


@contextmanager
def swapped(model: Any, weights: Weights) -> Iterator[None]:
    """Use other weights inside the block. A second PEFT adapter would be sent to vLLM too."""
    own = snapshot(model)
    assign(model, weights)
    try:
        yield
    finally:
        assign(model, own)


def random_weights(model: Any, strength: float) -> Weights:
    """Always the same ones, but for their strength."""
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(weight.shape, generator=generator, device="cpu")
        * (strength if "lora_B" in name else weight.shape[1] ** -0.5)
        for name, weight in parameters(model).items()
    }


@contextmanager
def kept_in_float32(model: Any) -> Iterator[None]:
    """TRL's trainers cast a 4-bit model's adapter to bfloat16, where small updates round away."""
    before = snapshot(model)
    yield
    for name, parameter in parameters(model).items():
        parameter.data = before[name].float()


@contextmanager
def without_dropout(model: Any) -> Iterator[None]:
    active = [m for m in model.modules() if isinstance(m, torch.nn.Dropout) and m.training]
    for module in active:
        module.eval()
    try:
        yield
    finally:
        for module in active:
            module.train()


def save(model: Any, folder: Path) -> None:
    """Save in PEFT's format. PEFT's own saving would ask the hub about the model each time."""
    model.peft_config["default"].save_pretrained(folder)
    weights = {name: weight.detach().cpu() for name, weight in parameters(model).items()}
    save_file(weights, folder / WEIGHTS_FILE, metadata={"format": "pt"})


def load(model: Any, folder: Path) -> None:
    assign(model, load_file(folder / WEIGHTS_FILE))


def load_any(model: Any, source: StartAdapter | None) -> None:
    """Load an adapter of up to the model's rank, padded with zeros. None gives the base model."""
    own = model.peft_config["default"]
    weights = {name: torch.zeros_like(weight) for name, weight in parameters(model).items()}
    if source:
        gain = source.gain * source.lora.lora_alpha / source.lora.r * own.r / own.lora_alpha
        for name, weight in load_file(source.weights).items():
            rows, columns = weight.shape
            weights[name][:rows, :columns] = weight * (gain if ".lora_B." in name else 1)
    assign(model, weights)


def load_start(model: Any, start: StartAdapter) -> None:
    """Layers that the adapter leaves out keep their fresh weights, which change nothing."""
    weights = snapshot(model)
    for name, weight in load_file(start.weights).items():
        if name not in weights or weights[name].shape != weight.shape:
            fix = f"Set model.name to the model that it was trained on, {start.base_model}."
            raise InputError(f"Its {name} does not fit this model.", fix, "model.adapter")
        weights[name] = weight.float() * (start.gain if ".lora_B." in name else 1)
    assign(model, weights)
