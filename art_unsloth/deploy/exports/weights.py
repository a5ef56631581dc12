"""Reading, merging and writing a model's weights, with only one tensor or shard in memory."""

import copy
import logging
import math
import pickle
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from huggingface_hub.serialization import split_state_dict_into_shards_factory
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, Conv1D

from art_unsloth.backends.model_info import Architecture, StartAdapter
from art_unsloth.errors import InputError, RunError, describe
from art_unsloth.model_files import pretrained, read_model_json, weight_files
from art_unsloth.runs import files

logger = logging.getLogger(__name__)

SHARD_BYTES = 2**30
_AGAIN = "Download or save the model again."
Reader = Callable[[str], torch.Tensor]


@dataclass(frozen=True)
class LazyModel:
    """A model whose weights stay on disk until they are read."""

    config: Any  # Transformers' config
    read: Reader  # takes Transformers' name of a weight, and returns a new float32 tensor
    rope_divisors: torch.Tensor | None = None  # how GGUF stores Llama 3's rotary scaling


def skeleton(config: Any) -> Any:
    """Returns Transformers' modules, with no memory behind their weights."""
    with init_empty_weights(include_buffers=False):
        modules = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=torch.float32, trust_remote_code=False
        )
    modules.tie_weights()
    return modules.eval()


def shapes(config: Any) -> dict[str, torch.Size]:
    """The shapes of the weights that are stored. A weight that is tied to another is left out."""
    modules = skeleton(config)
    every = dict(modules.named_parameters(remove_duplicate=False)).keys()
    tied = every - dict(modules.named_parameters()).keys()
    return {name: w.shape for name, w in modules.state_dict().items() if name not in tied}


def open_model(name: str) -> LazyModel:
    """Opens safetensors or .bin files, whole or in shards, in 16 bits or bitsandbytes' 4 bits."""
    quantized = Architecture.load(name).config.get("quantization_config")
    if quantized and not quantized.get("load_in_4bit"):
        method = quantized.get("quant_method")
        cause = f"{name} is quantized with {method}. Only 4-bit bitsandbytes can be unpacked."
        raise InputError(cause, "Use the run's adapter folder with that model.", "model.name")
    config = AutoConfig.from_pretrained(**pretrained(name), trust_remote_code=False)
    config = skeleton(config).config  # of Qwen3.5, only the language model is loaded
    paths, needed = weight_files(name), shapes(config).keys()
    can_stream = all(file.suffix == ".safetensors" or zipfile.is_zipfile(file) for file in paths)
    file_of = {key: file for file in paths for key in _keys(file)} if can_stream else {}

    def fetch(key: str) -> torch.Tensor:
        """The file is opened each time, as the pages of a mapped file count as memory in use."""
        if file_of[key].suffix != ".safetensors":
            return torch.load(file_of[key], "cpu", weights_only=True, mmap=True)[key]
        with safe_open(file_of[key], "pt") as opened:
            return opened.get_tensor(key)

    # Transformers uses a stored head that differs, even if the config says that it is tied.
    head, embedding = "lm_head.weight", "model.embed_tokens.weight"
    if head not in needed and {head, embedding} <= file_of.keys():
        config.tie_word_embeddings = fetch(head).equal(fetch(embedding))
    can_stream = needed <= file_of.keys()
    return LazyModel(config, _reader(file_of, fetch) if can_stream else _load_whole(name))


def _keys(file: Path) -> list[str]:
    with _reporting_damage(file):
        if file.suffix != ".safetensors":
            return list(torch.load(file, "cpu", weights_only=True, mmap=True))
        with safe_open(file, "pt") as opened:
            return list(opened.keys())


def _reader(keys: Collection[str], fetch: Reader) -> Reader:
    def read(name: str) -> torch.Tensor:
        if state := {key: fetch(key) for key in keys if key.startswith(f"{name}.")}:
            return _unpack_4bit(fetch(name), state)
        return fetch(name).to(torch.float32, copy=True)

    return read


def _load_whole(name: str) -> Reader:
    """For files whose weights Transformers renames or rearranges as it loads them."""
    logger.info("The weights of %s cannot be read one by one, so all are loaded.", name)
    with _reporting_damage(name):
        model, loaded = AutoModelForCausalLM.from_pretrained(
            **pretrained(name), dtype="auto", trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(loaded["missing_keys"]):  # Transformers would fill them in at random
        cause = f"The files of {name} lack {len(missing)} weights, such as {missing[0]}."
        raise InputError(cause, _AGAIN, "model.name")
    weights = model.state_dict()
    return _reader(weights, weights.__getitem__)


@contextmanager
def _reporting_damage(source: object) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, pickle.UnpicklingError, EOFError, RuntimeError, OSError) as error:
        cause = f"The weights in {source} are damaged: {describe(error).splitlines()[0]}"
        raise InputError(cause, _AGAIN, "model.name") from error


def _unpack_4bit(packed: torch.Tensor, state: dict[str, torch.Tensor]) -> torch.Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    return dequantize_4bit(packed, QuantState.from_dict(state, packed.device)).float()


def rounded_to_4bit(base: LazyModel, dtype: torch.dtype, cache: Path) -> LazyModel:
    """Rounds every linear layer except the head to NF4, as `load_in_4bit` did in training.

    Packing is slow, and each weight is read several times, so the packed ones are kept in `cache`.
    """
    from bitsandbytes.functional import quantize_4bit

    modules = skeleton(base.config)
    is_transposed = {
        f"{name}.weight": isinstance(module, Conv1D)
        for name, module in modules.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and module is not modules.get_output_embeddings()
    }

    def turned(name: str, weight: torch.Tensor) -> torch.Tensor:
        return weight.T.contiguous() if is_transposed[name] else weight

    def read(name: str) -> torch.Tensor:
        if name not in is_transposed:
            return base.read(name)
        if not (file := cache / f"{name}.nf4").exists():
            weight = turned(name, base.read(name).to(dtype))
            packed, state = quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
            save_file({"packed": packed, **state.as_dict(packed=True)}, file)
        saved = load_file(file)
        return turned(name, _unpack_4bit(saved.pop("packed"), saved))

    return replace(base, read=read)


def merged(base: LazyModel, adapter: StartAdapter) -> LazyModel:
    """Adds the adapter in float32. Raises InputError if it is not an adapter for this model."""
    lora = {k.removeprefix("base_model.model."): w for k, w in load_file(adapter.weights).items()}
    scale = adapter.gain * adapter.lora.lora_alpha / adapter.lora.r
    settings = read_model_json(str(adapter.weights.parent), "adapter_config.json")
    stored = shapes(base.config)
    factors: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
    for layer in sorted({key.rsplit(".", 2)[0] for key in lora}):
        name = f"{layer}.weight"
        down, up = (lora[f"{layer}.lora_{part}.weight"].float() for part in "AB")
        left, right = (down.T, up.T) if settings.get("fan_in_fan_out") else (up, down)
        if stored.get(name) != (len(left), right.shape[1]):
            fix = "Put back the model that the run was trained on."
            raise InputError(f"The adapter's {name} does not fit the model.", fix, "model.name")
        if not (left.isfinite().all() and right.isfinite().all()):
            fix = "Export an earlier --checkpoint."
            raise InputError(f"The adapter's {name} holds values that are not finite.", fix)
        factors[name] = left, right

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


def write_safetensors(model: LazyModel, source: str, dtype: str, folder: Path) -> None:
    """Starts from the config.json of `source`, because older Transformers can still read that."""
    kind: torch.dtype = getattr(torch, dtype)
    shards = split_state_dict_into_shards_factory(
        shapes(model.config),
        get_storage_size=lambda shape: math.prod(shape) * kind.itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in shards.filename_to_tensors.items():
        path = folder / file
        save_file({n: narrowed(n, model.read(n), kind) for n in names}, path, {"format": "pt"})
    if shards.is_sharded:
        index = {"metadata": shards.metadata, "weight_map": shards.tensor_to_filename}
        files.write_json(folder / "model.safetensors.index.json", index)
    config = read_model_json(source, "config.json")
    if config["model_type"] != model.config.model_type:
        config = config["text_config"] | {"architectures": [type(skeleton(model.config)).__name__]}
    config |= {"dtype": dtype, "torch_dtype": dtype}
    config["tie_word_embeddings"] = getattr(model.config, "tie_word_embeddings", False)
    for key in ("quantization_config", "_name_or_path"):
        config.pop(key, None)
    files.write_json(folder / "config.json", config)
