"""Writing a model as a GGUF file, and reading it back for the check, one tensor at a time."""

import logging
import math
import subprocess
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from art_unsloth.backends.model_info import GGUF_FAMILIES
from art_unsloth.children import dying_with_parent
from art_unsloth.deploy.exports import WRITTEN_DIRECTLY
from art_unsloth.deploy.exports.tokenizer_files import CONVERT_ELSEWHERE, Vocabulary
from art_unsloth.deploy.exports.weights import LazyModel, narrowed, shapes
from art_unsloth.errors import InputError, RunError
from art_unsloth.teacher.llama_server import find_program
from art_unsloth.types import Sampling

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 4096  # the library's conversions take several times the memory of their input
ARCHITECTURES = {family: gguf.MODEL_ARCH[family.upper()] for family in GGUF_FAMILIES}
ROPE_DIVISORS = "rope_freqs.weight"
# Each of Transformers' settings, with its GGUF key after the architecture's name.
_SIZES = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "vocab_size": "vocab_size",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_HEAD_SIZES = ("attention.key_length", "attention.value_length", "rope.dimension_count")
# Dynamic scaling is accepted because it does nothing within the context length.
_ROPES = ("default", "dynamic", "llama3", "linear", "yarn")
_YARN_VARIANTS = {"attention_factor", "beta_fast", "beta_slow", "mscale", "truncate"}


def write_gguf(
    model: LazyModel, vocabulary: Vocabulary, name: str, sampling: Sampling, quant: str, path: Path
) -> None:
    is_direct = quant in WRITTEN_DIRECTLY  # otherwise llama.cpp makes it from an F16 file
    kind = Kind[quant] if is_direct else Kind.F16
    file = path if is_direct else path.with_name(f".{path.name}.F16")
    architecture = model.config.model_type
    with closing(gguf.GGUFWriter(file, architecture)) as writer:
        writer.add_name(name)
        writer.add_sampling_temp(float(sampling.temperature))
        writer.add_sampling_top_p(float(sampling.top_p))
        writer.add_sampling_top_k(sampling.top_k)
        writer.add_sampling_min_p(float(sampling.min_p))  # llama.cpp's default is not 0
        file_type = "ALL_F32" if kind == Kind.F32 else f"MOSTLY_{kind.name}"
        writer.add_file_type(gguf.LlamaFileType[file_type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
        for key, value in _settings_of(model.config).items():
            add[type(value)](f"{architecture}.{key}", value)  # type: ignore[operator]
        vocabulary.describe(writer, model.config.vocab_size)
        _write_tensors(writer, model, kind)
    if not is_direct:
        _quantize(file, path, quant)


def _write_tensors(writer: gguf.GGUFWriter, model: LazyModel, wanted: Kind) -> None:
    config, block = model.config, gguf.GGML_QUANT_SIZES[wanted][0]
    stored, divisors = shapes(config), rope_divisors(config)
    names, kinds = _tensor_names(config), {}
    for key, shape in stored.items():
        # llama.cpp takes norms and biases only as F32, and quantizes only whole blocks.
        kinds[key] = Kind.F32 if len(shape) == 1 else Kind.F16 if shape[-1] % block else wanted
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kinds[key]))
        writer.add_tensor_info(names[key], shape, np.dtype(np.float32), size, raw_dtype=kinds[key])
    if divisors is not None:
        writer.add_tensor_info(ROPE_DIVISORS, divisors.shape, np.dtype(np.float32), divisors.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for key, kind in kinds.items():
        writer.write_tensor_data(_encoded(key, reordered(config, key, model.read(key)), kind))
    if divisors is not None:
        writer.write_tensor_data(divisors.numpy())


def _encoded(name: str, weight: torch.Tensor, kind: Kind) -> np.ndarray:
    if kind == Kind.F16:
        return narrowed(name, weight, torch.float16).numpy()
    return gguf.quantize(weight.contiguous().numpy(), kind)


def _quantize(source: Path, target: Path, quantization: str) -> None:
    logger.info("Quantizing to %s with llama.cpp.", quantization)
    arguments = (source, target, quantization, torch.get_num_threads())
    command = [*map(str, (find_program("llama-quantize"), *arguments))]
    done = subprocess.run(command, input=b"", capture_output=True, preexec_fn=dying_with_parent())
    source.unlink()
    if done.returncode:
        said = " ".join(done.stderr.decode(errors="replace").splitlines()[-3:])
        fix = "Check the free disk space, or choose Q8_0, which needs no other program."
        raise RunError(f"llama-quantize failed with status {done.returncode}: {said}", fix)


def open_gguf(path: Path) -> LazyModel:
    """Uses only the file, so that a wrong setting in it shows in the model's behaviour."""
    reader = gguf.GGUFReader(path)
    architecture = reader.fields["general.architecture"].contents()
    settings = {
        key.partition(".")[2]: field.contents()
        for key, field in reader.fields.items()
        if key.startswith(f"{architecture}.")
    }
    places = {
        t.name: (t.tensor_type, t.data.dtype, t.data_offset, t.data.shape) for t in reader.tensors
    }
    config = _config_from(architecture, settings, set(places))
    names = _tensor_names(config)

    def values(name: str) -> torch.Tensor:
        kind, dtype, offset, shape = places[name]
        # The file is mapped each time, as the pages of a mapped file count as memory in use.
        data = np.memmap(path, dtype, "r", offset, shape).view(np.ndarray)
        if data.ndim == 1:
            return torch.tensor(gguf.dequantize(data, kind))
        result = np.empty((len(data), gguf.dequantize(data[:1], kind).shape[1]), np.float32)
        for start in range(0, len(data), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            result[rows] = gguf.dequantize(data[rows], kind)
        return torch.from_numpy(result)

    return LazyModel(
        config,
        lambda name: reordered(config, name, values(names[name]), back=True),
        rope_divisors=values(ROPE_DIVISORS) if ROPE_DIVISORS in places else None,
    )


def require_supported(config: Any) -> None:
    if config.model_type not in ARCHITECTURES:
        cause = f"GGUF export covers {', '.join(GGUF_FAMILIES)}, and not {config.model_type}."
        raise InputError(cause, CONVERT_ELSEWHERE)
    rope = config.rope_parameters
    oddities = {
        f"the activation {config.hidden_act}": config.hidden_act != "silu",
        "sliding-window attention": "sliding_attention" in getattr(config, "layer_types", ()),
        f"rotary scaling of type {rope['rope_type']}": rope["rope_type"] not in _ROPES,
        "other layers without positions than every fourth": any(
            bool(has) == (n % 4 == 3) for n, has in enumerate(getattr(config, "no_rope_layers", ()))
        ),
        "a variant of YaRN": any(rope.get(key) is not None for key in _YARN_VARIANTS),
    }
    for oddity in filter(oddities.get, oddities):
        raise InputError(f"GGUF export does not support a model with {oddity}.", CONVERT_ELSEWHERE)


def _settings_of(config: Any) -> dict[str, int | float | str]:
    rope = config.rope_parameters
    settings = {key: getattr(config, name) for name, key in _SIZES.items()}
    settings |= dict.fromkeys(_HEAD_SIZES, _head_size(config))
    settings["rope.freq_base"] = float(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        settings["rope.scaling.type"] = rope["rope_type"]
        settings["rope.scaling.factor"] = float(rope["factor"])
    if rope["rope_type"] == "yarn":
        settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    return settings


def _config_from(architecture: str, settings: dict[str, Any], tensors: set[str]) -> Any:
    rope = {
        "rope_type": settings.get("rope.scaling.type", "default"),
        "rope_theta": settings["rope.freq_base"],
        "factor": settings.get("rope.scaling.factor"),
        "original_max_position_embeddings": settings.get("rope.scaling.original_context_length"),
    }
    return AutoConfig.for_model(
        architecture,
        **{name: settings[key] for name, key in _SIZES.items()},
        pad_token_id=None,
        head_dim=settings[_HEAD_SIZES[0]],
        rope_parameters={key: value for key, value in rope.items() if value is not None},
        tie_word_embeddings="output.weight" not in tensors,
        attention_bias="blk.0.attn_q.bias" in tensors,
        mlp_bias="blk.0.ffn_up.bias" in tensors,
    )


def rope_divisors(config: Any) -> torch.Tensor | None:
    """llama.cpp takes Llama 3's scaling as a tensor: what each plain frequency is divided by."""
    if config.rope_parameters["rope_type"] != "llama3":
        return None
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")
    plain = config.rope_parameters["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
    return plain / scaled


def _tensor_names(config: Any) -> dict[str, str]:
    """From Transformers' name of each stored weight to llama.cpp's."""
    known = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    return {name: str(known.get_name(name, (".weight", ".bias"))) for name in shapes(config)}


def reordered(config: Any, name: str, weight: torch.Tensor, back: bool = False) -> torch.Tensor:
    """Except for Qwen, llama.cpp rotates neighbouring features, and Transformers halves."""
    if config.model_type.startswith("qwen") or name.split(".")[-2] not in ("q_proj", "k_proj"):
        return weight
    half = _head_size(config) // 2
    heads = weight.unflatten(0, (-1, half, 2) if back else (-1, 2, half))
    return heads.transpose(1, 2).flatten(0, 2)


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
