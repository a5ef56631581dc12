"""Reading a Transformers checkpoint: safetensors or .bin, whole or in shards, 16-bit or 4-bit."""

import logging
import pickle
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForCausalLM

from art_unsloth.backends.model_info import Architecture
from art_unsloth.deploy.export import four_bit
from art_unsloth.deploy.export.model import Model, Reader, shapes
from art_unsloth.errors import InputError, describe
from art_unsloth.model_files import pretrained, weight_files

logger = logging.getLogger(__name__)

_AGAIN = "Download or save the model again."


def open_model(name: str) -> Model:
    quantized = Architecture.load(name).config.get("quantization_config")
    if quantized and not quantized.get("load_in_4bit"):
        raise InputError(
            f"{name} is quantized with {quantized.get('quant_method')}, and not as 4-bit "
            "bitsandbytes weights, the only kind that can be unpacked.",
            "Use the run's adapter folder on that model as it is.",
            "model.name",
        )
    config = AutoConfig.from_pretrained(**pretrained(name), trust_remote_code=False)
    files, needed = weight_files(name), shapes(config)
    can_stream = all(file.suffix == ".safetensors" or zipfile.is_zipfile(file) for file in files)
    places = {key: file for file in files for key in _keys(file)} if can_stream else {}
    if _has_head_of_its_own(places, needed):
        config.tie_word_embeddings = False
    if needed.keys() <= places.keys():
        return Model(config, _reader(places, lambda key: _tensor(places[key], key)))
    return Model(config, _load_whole(name))


def _has_head_of_its_own(places: dict[str, Path], needed: Collection[str]) -> bool:
    """Transformers then uses it, although the config says that it is tied."""
    names = head, embedding = "lm_head.weight", "model.embed_tokens.weight"
    if head in needed or not set(names) <= places.keys():
        return False
    return not _tensor(places[head], head).equal(_tensor(places[embedding], embedding))


def is_stored_in_4bit(model: Model) -> bool:
    return bool(getattr(model.config, "quantization_config", None))


def _keys(file: Path) -> list[str]:
    with _blaming(file):
        if file.suffix != ".safetensors":
            return list(torch.load(file, "cpu", weights_only=True, mmap=True))
        with safe_open(file, "pt") as opened:
            return list(opened.keys())


def _reader(keys: Collection[str], fetch: Callable[[str], torch.Tensor]) -> Reader:
    def read(name: str) -> torch.Tensor:
        if state := {key: fetch(key) for key in keys if key.startswith(f"{name}.")}:
            return four_bit.unpack(fetch(name), state)
        return fetch(name).to(torch.float32, copy=True)

    return read


def _tensor(file: Path, key: str) -> torch.Tensor:
    """Opened anew each time, as the pages of a file that stays mapped count as memory in use."""
    if file.suffix != ".safetensors":
        return torch.load(file, "cpu", weights_only=True, mmap=True)[key]
    with safe_open(file, "pt") as opened:
        return opened.get_tensor(key)


def _load_whole(name: str) -> Reader:
    """For files whose weights Transformers renames or rearranges as it loads them."""
    logger.info("The weights of %s cannot be read one by one, so all are loaded.", name)
    with _blaming(name):
        model, loaded = AutoModelForCausalLM.from_pretrained(
            **pretrained(name), dtype="auto", trust_remote_code=False, output_loading_info=True
        )
    if missing := sorted(loaded["missing_keys"]):  # Transformers would fill them in at random
        cause = f"The files of {name} lack {len(missing)} weights, such as {missing[0]}."
        raise InputError(cause, _AGAIN, "model.name")
    weights = model.state_dict()
    return _reader(weights, weights.__getitem__)


@contextmanager
def _blaming(source: object) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, pickle.UnpicklingError, EOFError, RuntimeError, OSError) as error:
        cause = f"The weights in {source} are damaged: {describe(error).splitlines()[0]}"
        raise InputError(cause, _AGAIN, "model.name") from error
