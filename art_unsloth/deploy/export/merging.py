"""Adding the adapter to the base weights, and storing the sums as safetensors."""

import math
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from art_unsloth.backends.model_info import StartAdapter
from art_unsloth.deploy.export.model import Model, shapes
from art_unsloth.errors import InputError, RunError
from art_unsloth.model_files import read_model_json
from art_unsloth.runs import files

SHARD_BYTES = 2**30  # one shard is in memory at a time
_PEFT_PREFIX = "base_model.model."


def merged(base: Model, adapter: StartAdapter) -> Model:
    """Summed in float32. Raises InputError if the adapter is not one for this model."""
    lora = {key.removeprefix(_PEFT_PREFIX): w for key, w in load_file(adapter.weights).items()}
    scale = adapter.gain * adapter.lora.lora_alpha / adapter.lora.r
    settings = read_model_json(str(adapter.weights.parent), "adapter_config.json")
    factors: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
    for layer in {key.rsplit(".", 2)[0] for key in lora}:
        down, up = (lora[f"{layer}.lora_{part}.weight"].float() for part in "AB")
        factors[f"{layer}.weight"] = (
            (down.T, up.T) if settings.get("fan_in_fan_out") else (up, down)
        )
    stored = shapes(base.config)
    for name, (left, right) in sorted(factors.items()):
        if stored.get(name) != (len(left), right.shape[1]):
            fix = "Put back the model that the run was trained on."
            raise InputError(f"The adapter's {name} does not fit the model.", fix, "model.name")
        if not (left.isfinite().all() and right.isfinite().all()):
            fix = "Export an earlier --checkpoint."
            raise InputError(f"The adapter's {name} holds values that are not finite.", fix)

    def read(name: str) -> torch.Tensor:
        weight = base.read(name)
        return weight.addmm_(*factors[name], alpha=scale) if name in factors else weight

    return replace(base, read=read)


def narrowed(name: str, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    lowest, highest = torch.aminmax(weight)
    if not torch.maximum(-lowest, highest) <= torch.finfo(dtype).max:
        fix = "Store it with --dtype bfloat16 or float32."
        raise RunError(f"{name} has values that {dtype} cannot hold.", fix)
    return weight.to(dtype).contiguous()


def write_safetensors(model: Model, source: str, dtype: str, folder: Path) -> None:
    """`source` is the base model, whose config.json is kept as older releases can read it."""
    kind: torch.dtype = getattr(torch, dtype)
    sizes = {name: math.prod(shape) * kind.itemsize for name, shape in shapes(model.config).items()}
    shards = _in_shards(sizes)
    places: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        file = folder / f"model{part}.safetensors"
        save_file({n: narrowed(n, model.read(n), kind) for n in names}, file, {"format": "pt"})
        places |= dict.fromkeys(names, file.name)
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        files.write_json(folder / "model.safetensors.index.json", index)
    config = read_model_json(source, "config.json") | {"dtype": dtype, "torch_dtype": dtype}
    config["tie_word_embeddings"] = getattr(model.config, "tie_word_embeddings", False)
    for key in ("quantization_config", "_name_or_path"):
        config.pop(key, None)
    files.write_json(folder / "config.json", config)


def _in_shards(sizes: dict[str, int]) -> list[list[str]]:
    shards: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(name)
        room -= size
    return shards
