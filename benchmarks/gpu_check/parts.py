"""What the check consists of, most important first."""

import itertools
from dataclasses import dataclass, field, replace
from importlib.util import find_spec

# From a model to the preset whose work it is timed on, and the VRAM that is set aside for that.
MODELS = {"qwen-1.5b": ("qwen-test", 8), "llama-8b": ("llama-8b", 16)}
_LEAST_VRAM_FOR_8B = 11
_NEEDS_A_GPU = "its attention kernel has no backward pass on a CPU"
_BACKENDS = ("unsloth", "torch")
SIDES = {
    "art-unsloth on unsloth": ("ours", "unsloth"),
    "art-unsloth on torch": ("ours", "torch"),
    "stock Unsloth": ("unsloth", "unsloth"),
    "stock TRL QLoRA": ("trl-qlora", "torch"),
}


@dataclass(frozen=True)
class Part:
    name: str
    function: str  # module:name in this package. It takes a Place, and then `arguments`
    arguments: dict = field(default_factory=dict)
    after: str | None = None  # the part that makes its model
    vram_gib: float = 2
    ram_gib: float = 4
    skipped: str | None = None  # why this GPU cannot run it


def all_parts(gpu, is_rehearsal):
    has_vllm = bool(find_spec("vllm")) and not is_rehearsal
    parts = [Part("machine", "machine:describe")]
    for model, is_whole in itertools.product(MODELS, (False, True)):
        is_too_large = model == "llama-8b" and is_whole and gpu.memory_gib < _LEAST_VRAM_FOR_8B
        skipped = "the GPU is too small for the whole model" if is_too_large else None
        arguments = {"model": model, "is_whole": is_whole}
        parts.append(Part(_weights(model, is_whole), "weights:save", arguments, skipped=skipped))
    parts.append(Part("pretraining", "learning:pretrain"))

    def with_feature(feature):
        dtype = "bfloat16" if gpu.has_bfloat16 else "float16"
        return _trials(gpu, "qwen-1.5b", "unsloth", 4, dtype, feature)

    grouped = with_feature("PrefixGrouper")
    parts += [with_feature("vLLM")] * has_vllm + [with_feature("long prompts")]
    parts.append(replace(grouped, skipped=_NEEDS_A_GPU) if is_rehearsal else grouped)
    for backend in _BACKENDS:
        arguments = {"backend": backend}
        parts.append(Part(f"learning on {backend}", "learning:improve", arguments, "pretraining"))
    for model in MODELS:
        for dtype, bits, backend in itertools.product(("bfloat16", "float16"), (4, 16), _BACKENDS):
            parts.append(_trials(gpu, model, backend, bits, dtype))
        for label, (_, backend) in SIDES.items():
            samplers = ["vllm"] * (has_vllm and backend == "unsloth") + ["torch"]
            parts += [_speed(gpu, model, label, sampler) for sampler in samplers]
    return parts


def narrowed(parts, pattern):
    """Those whose name matches, and those that they need."""
    wanted = {name for p in parts if pattern.search(p.name) for name in (p.name, p.after)}
    return [part for part in parts if part.name in wanted]


def _weights(model, is_whole):
    return f"weights of {model}, {'all' if is_whole else 'two'} layers"


def _speed(gpu, model, label, sampler):
    side, backend = SIDES[label]
    return Part(
        f"speed of {model}, {label}{' with vLLM' * (sampler == 'vllm')}",
        "speed:measure",
        {"model": model, "side": side, "backend": backend, "sampler": sampler},
        _weights(model, is_whole=True),
        gpu.memory_gib if sampler == "vllm" else MODELS[model][1],
    )


def _trials(gpu, model, backend, bits, dtype, feature=None):
    is_large = model == "llama-8b"
    lacks_type = dtype == "bfloat16" and not gpu.has_bfloat16
    return Part(
        f"trials of {model}, {backend}, {bits}-bit, {dtype}{f', with {feature}' * bool(feature)}",
        "trials:run",
        {"model": model, "backend": backend, "bits": bits, "dtype": dtype, "feature": feature},
        _weights(model, is_whole=False),
        vram_gib=gpu.memory_gib if feature == "vLLM" else 5 if is_large or feature else 2.5,
        ram_gib=12 if is_large else 5,
        skipped="the GPU has no bfloat16" if lacks_type else None,
    )
