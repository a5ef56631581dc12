"""The LoRA weights of a PEFT model: copying, swapping, saving and loading them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

Weights = dict[str, torch.Tensor]

_WEIGHTS_FILE = "adapter_model.safetensors"


def parameters(model: Any) -> Weights:
    """By the names that PEFT gives them on disk."""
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
    """Other weights in the one adapter. A second adapter would be sent to vLLM along with it."""
    own = snapshot(model)
    assign(model, weights)
    try:
        yield
    finally:
        assign(model, own)


def save(model: Any, folder: Path) -> None:
    """As stock PEFT loads it. PEFT's own saving asks the hub about the base model each time."""
    model.peft_config["default"].save_pretrained(folder)
    weights = {name: weight.detach().cpu() for name, weight in parameters(model).items()}
    save_file(weights, folder / _WEIGHTS_FILE, metadata={"format": "pt"})


def load(model: Any, folder: Path) -> None:
    assign(model, load_file(folder / _WEIGHTS_FILE))
