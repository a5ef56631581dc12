"""Writing a model as a GGUF file, and reading one back, a tensor at a time."""

import logging
import math
import subprocess
from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

from art_unsloth.children import dying_with_parent
from art_unsloth.deploy.export import gguf_layout as layout
from art_unsloth.deploy.export.gguf_vocabulary import Vocabulary
from art_unsloth.deploy.export.merging import narrowed
from art_unsloth.deploy.export.model import Model, shapes
from art_unsloth.deploy.export.options import WRITTEN_DIRECTLY
from art_unsloth.errors import RunError
from art_unsloth.teacher.llama_server import find_program
from art_unsloth.types import Sampling

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 4096  # the library's conversions take several times the memory of their input


def write_gguf(
    model: Model,
    vocabulary: Vocabulary,
    name: str,
    sampling: Sampling,
    quantization: str,
    path: Path,
) -> None:
    if quantization in WRITTEN_DIRECTLY:
        _write(model, vocabulary, name, sampling, Kind[quantization], path)
        return
    whole = path.with_name(f".{path.name}.F16")
    try:
        _write(model, vocabulary, name, sampling, Kind.F16, whole)
        logger.info("Quantizing to %s with llama.cpp.", quantization)
        command = [find_program("llama-quantize"), whole, path, quantization]
        done = subprocess.run(
            [*map(str, command), str(torch.get_num_threads())],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            preexec_fn=dying_with_parent(),
        )
    finally:
        whole.unlink(missing_ok=True)
    if done.returncode:
        said = " ".join(done.stderr.decode(errors="replace").splitlines()[-3:])
        fix = "Check the free disk space, or take Q8_0, which needs no other program."
        raise RunError(f"llama-quantize failed with status {done.returncode}: {said}", fix)


def open_gguf(path: Path) -> Model:
    """From nothing but the file, so that a wrong setting in it shows in the model's behaviour."""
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
    config = layout.config_from(architecture, settings, set(places))
    names = layout.tensor_names(config, list(shapes(config)))

    def values(name: str) -> torch.Tensor:
        kind, dtype, offset, shape = places[name]
        # Mapped anew, as the pages of a file that stays mapped count as memory in use.
        data = np.memmap(path, dtype, "r", offset, shape).view(np.ndarray)
        if data.ndim == 1:
            return torch.tensor(gguf.dequantize(data, kind))
        result = np.empty((len(data), gguf.dequantize(data[:1], kind).shape[1]), np.float32)
        for start in range(0, len(data), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            result[rows] = gguf.dequantize(data[rows], kind)
        return torch.from_numpy(result)

    return Model(
        config,
        lambda name: layout.reordered(config, name, values(names[name]), back=True),
        rope_divisors=values(layout.ROPE_DIVISORS) if layout.ROPE_DIVISORS in places else None,
    )


def _write(
    model: Model, vocabulary: Vocabulary, name: str, sampling: Sampling, kind: Kind, path: Path
) -> None:
    config = model.config
    stored, divisors = shapes(config), layout.rope_divisors(config)
    names = layout.tensor_names(config, list(stored))
    kinds = {key: _kind_for(shape, kind) for key, shape in stored.items()}
    with closing(gguf.GGUFWriter(path, config.model_type)) as writer:
        writer.add_name(name)
        writer.add_sampling_temp(float(sampling.temperature))
        writer.add_sampling_top_p(float(sampling.top_p))
        writer.add_sampling_top_k(sampling.top_k)
        writer.add_sampling_min_p(0.0)  # llama.cpp's default cuts more
        writer.add_file_type(
            gguf.LlamaFileType["ALL_F32" if kind == Kind.F32 else f"MOSTLY_{kind.name}"]
        )
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, value in layout.settings_of(config).items():
            add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
            add[type(value)](f"{config.model_type}.{key}", value)  # type: ignore[operator]
        vocabulary.describe(writer, config.vocab_size)
        for key, shape in stored.items():
            _announce(writer, names[key], shape, kinds[key])
        if divisors is not None:
            _announce(writer, layout.ROPE_DIVISORS, divisors.shape, Kind.F32)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for key in stored:
            writer.write_tensor_data(
                _encoded(key, layout.reordered(config, key, model.read(key)), kinds[key])
            )
        if divisors is not None:
            writer.write_tensor_data(divisors.numpy())


def _kind_for(shape: torch.Size, wanted: Kind) -> Kind:
    if len(shape) == 1:  # llama.cpp takes norms and biases only as F32
        return Kind.F32
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    return Kind.F16 if shape[-1] % block else wanted


def _announce(writer: gguf.GGUFWriter, name: str, shape: torch.Size, kind: Kind) -> None:
    size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
    writer.add_tensor_info(name, shape, np.dtype(np.float32), size, raw_dtype=kind)


def _encoded(name: str, weight: torch.Tensor, kind: Kind) -> np.ndarray:
    if kind == Kind.F16:
        return narrowed(name, weight, torch.float16).numpy()
    return gguf.quantize(weight.contiguous().numpy(), kind)
