"""Makes this process take a CPU for an NVIDIA GPU, so that Unsloth runs its GPU code on it.

There is no way back, so only a child process may call `install`.
"""

import functools
import os
import sys
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock, patch

from art_unsloth.backends.unsloth import import_unsloth
from art_unsloth.config.schema import ModelSettings

GIB = 2**30
# These link to the driver. vLLM does without the first ones, and insists on importing the others.
_ABSENT_EXTENSIONS = ("_C", "_moe_C", "_moe_C_stable_libtorch", "_qutlass_C", "cumem_allocator")
_EMPTY_EXTENSIONS = ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C")
_CUTLASS_QUESTIONS = ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8")
_TENSOR_FACTORIES = (
    *("arange", "as_tensor", "empty", "empty_like", "full", "ones", "ones_like"),
    *("rand", "randint", "randn", "tensor", "zeros", "zeros_like"),
)


@dataclass
class Gpu:
    """A T4, because Triton's interpreter computes bfloat16 wrongly and a T4 has none."""

    name: str = "Tesla T4"
    capability: tuple = (7, 5)
    total: int = 15 * GIB
    free: int = 15 * GIB


gpu = Gpu()


def install(folder):
    """`folder` takes an nvidia-smi that lists the GPU."""
    os.environ.update(
        CUDA_VISIBLE_DEVICES="GPU-pretend",  # which hides any real GPU
        TRITON_INTERPRET="1",
        TORCHDYNAMO_DISABLE="1",
        UNSLOTH_COMPILE_DISABLE="1",
        UNSLOTH_GEMV_MAX_ROWS="1",  # that kernel has a tile for every few rows of a matrix
        TRITON_LIBCUDA_PATH=str(folder),
        ACCELERATE_USE_CPU="true",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        PATH=f"{folder}{os.pathsep}{os.environ['PATH']}",
    )
    listing = f"0, GPU-pretend, {gpu.name}, {gpu.total >> 20}, 7.5, 580.65"
    nvidia_smi = Path(folder) / "nvidia-smi"
    nvidia_smi.write_text(f"#!/bin/sh\ncase $1 in --query-gpu=index,uuid*) echo '{listing}';; esac")
    nvidia_smi.chmod(0o755)

    import bitsandbytes  # noqa: F401 - first, so that it loads its CPU library
    import torch
    from triton.backends import backends

    _answer_like_a_gpu(torch)
    _keep_tensors_on_the_cpu(torch)
    _hurry_the_interpreter()
    backends["nvidia"].driver.is_active = staticmethod(lambda: True)
    if find_spec("vllm"):
        _show_vllm_the_gpu(torch)


def start_unsloth(with_engine):
    """Call `install` first."""
    with patch("os.geteuid", lambda: 1000):  # as root, Unsloth would run ldconfig
        import_unsloth(ModelSettings(), with_engine)
    from unsloth.kernels import nf4
    from unsloth.models import loader

    loader.ALLOW_BITSANDBYTES = True  # Unsloth looked for its CUDA library; the CPU one will do
    tiling = nf4._config_for

    def in_large_tiles(size, block, device):
        """The interpreter takes its time by the tile, and the result is the same."""
        return min(1 << (size // block - 1).bit_length(), 2**12), *tiling(size, block, device)[1:]

    nf4._config_for = in_large_tiles


def _show_vllm_the_gpu(torch):
    """So that it takes its CUDA platform. vLLM is not imported, as Unsloth has to be first."""
    nvml = MagicMock(NVMLError=OSError)
    nvml.nvmlDeviceGetCount.return_value = 1
    nvml.nvmlDeviceGetIndex.return_value = 0
    nvml.nvmlDeviceGetName.return_value = gpu.name
    nvml.nvmlDeviceGetCudaComputeCapability = lambda _: gpu.capability
    nvml.nvmlDeviceGetMemoryInfo = lambda _: gpu
    parent = ModuleType("vllm.third_party")
    parent.__path__ = [str(Path(find_spec("vllm").origin).with_name("third_party"))]
    sys.modules.update({"vllm.third_party": parent, "vllm.third_party.pynvml": nvml})
    sys.modules.update({f"vllm.{name}": None for name in _ABSENT_EXTENSIONS})
    sys.modules.update({f"vllm.{name}": ModuleType(name) for name in _EMPTY_EXTENSIONS})
    for name in _CUTLASS_QUESTIONS:
        setattr(torch.ops._C, name, lambda _: False)
    register = torch.library.Library.impl

    def register_for_the_cpu(library, name, function, dispatch_key="", **options):
        is_vllms = library.ns == "vllm" and dispatch_key == "CUDA"
        return register(library, name, function, "CPU" if is_vllms else dispatch_key, **options)

    torch.library.Library.impl = register_for_the_cpu


def _hurry_the_interpreter():
    """The kernels compute the same without these two checks, and sooner."""
    from triton.runtime import interpreter

    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    # Each call from one kernel to another patches the language again, as the launch already has.
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__

    def launch_patching_once(*arguments, **options):
        interpreter._patch_lang = functools.cache(patch_language)
        return launch(*arguments, **options)

    interpreter.GridExecutor.__call__ = launch_patching_once


def _answer_like_a_gpu(torch):
    def properties():
        major, minor = gpu.capability
        return SimpleNamespace(
            name=gpu.name,
            uuid="pretend",
            major=major,
            minor=minor,
            total_memory=gpu.total,
            multi_processor_count=1,
            is_integrated=False,
            shared_memory_per_block_optin=2**16,
        )

    stream = MagicMock(cuda_stream=0)
    stream.__exit__.return_value = False
    nothing = ("empty_cache", "manual_seed", "manual_seed_all", "reset_peak_memory_stats")
    zero = ("max_memory_allocated", "max_memory_reserved", "memory_allocated", "memory_reserved")
    answers = {
        **dict.fromkeys((*nothing, "set_device", "set_rng_state", "synchronize"), lambda: None),
        **dict.fromkeys((*zero, "current_device"), lambda: 0),
        **dict.fromkeys(("current_stream", "default_stream", "stream"), lambda: stream),
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "is_current_stream_capturing": lambda: False,
        "is_bf16_supported": lambda: gpu.capability >= (8, 0),
        "get_device_name": lambda: gpu.name,
        "get_device_capability": lambda: gpu.capability,
        "get_device_properties": properties,
        "get_rng_state": lambda: torch.zeros(0, dtype=torch.uint8),
        "mem_get_info": lambda: (gpu.free, gpu.total),
    }
    for name, answer in answers.items():
        for module in (torch.cuda, torch.cuda.memory, torch.cuda.random):
            if hasattr(module, name):
                setattr(module, name, _whatever_the_arguments(answer))

    class Idle:
        """A stream, event or device guard. Libraries use these in annotations, so it is a class."""

        def __new__(cls, *_, **__):
            return stream

    torch.cuda.Stream = torch.cuda.Event = torch.cuda.device = Idle
    torch._C._cuda_getCurrentRawStream = lambda _: 0
    torch.accelerator.is_available = lambda: False  # or autograd looks for the GPU's streams


def _whatever_the_arguments(answer):
    return lambda *_, **__: answer()


def _keep_tensors_on_the_cpu(torch):
    def place(value):
        is_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
        return "cpu" if is_gpu or type(value) is int else value

    def redirected(function):
        @functools.wraps(function)
        def call(*arguments, pin_memory=None, **options):
            if "device" in options:
                options["device"] = place(options["device"])
            return function(*arguments, **options)

        return call

    for name in _TENSOR_FACTORIES:
        setattr(torch, name, redirected(getattr(torch, name)))
    move = redirected(torch.Tensor.to)
    torch.Tensor.to = lambda self, *where, **options: move(self, *map(place, where), **options)
    # PEFT's 4-bit layer leaves its cast to CUDA's autocast, which does not reach a CPU's tensors.
    is_autocast_enabled = torch.is_autocast_enabled
    torch.is_autocast_enabled = lambda device="cpu": is_autocast_enabled(device)
    torch.Tensor.cuda = torch.Tensor.pin_memory = lambda self, *_, **__: self
