"""The `unsloth` backend: Unsloth's kernels for the update, and vLLM on the same weights.

Call `import_unsloth` first. Unsloth reads its settings and patches TRL and Transformers on import.
"""

import os
import sys
from contextlib import suppress
from importlib import metadata
from typing import Any

from art_unsloth.backends.choice import USE_PORTABLE, USE_TORCH_SAMPLER
from art_unsloth.backends.hardware import cache_folder
from art_unsloth.config.schema import ModelSettings
from art_unsloth.errors import InputError, describe

_DOCTOR = "Run `doctor`, which prints the command that fixes the installation."
FIX, FIX_VLLM = f"{_DOCTOR} {USE_PORTABLE}", f"{_DOCTOR} {USE_TORCH_SAMPLER}"


def import_unsloth(settings: ModelSettings, with_engine: bool = True) -> None:
    if "unsloth" not in sys.modules and "art_unsloth.backends.trainer" in sys.modules:
        raise InputError(
            "The torch backend has run in this process, so Unsloth cannot patch it any more.",
            "Start a new process.",
            "model.backend",
        )
    # Unset, Unsloth writes its generated modules into the working folder.
    os.environ.setdefault(
        "UNSLOTH_COMPILE_LOCATION", str(cache_folder() / "unsloth_compiled_cache")
    )
    # vLLM gives its cache back during the update. That costs torch its expandable segments.
    os.environ["UNSLOTH_VLLM_STANDBY"] = str(int(with_engine))
    os.environ["UNSLOTH_DISABLE_CPU_FALLBACK"] = "1"
    # With 16-bit weights it would sample from a merged copy: that rounds a small adapter away,
    # and drops the prefix cache on every turn.
    os.environ["UNSLOTH_VLLM_MERGED_ROLLOUT"] = "0"
    # With a CUDA toolkit it would force FlashInfer's sampler on vLLM, which then does not start
    # below compute capability 8.0. A request with a seed never uses that sampler.
    os.environ["UNSLOTH_VLLM_NO_FLASHINFER"] = "1"
    # Without vLLM it would share a group's prompt through a compiled attention kernel, and accepts
    # that kernel up to 0.7 nats off. It stays off until benchmarks.gpu_check has verified it.
    os.environ.setdefault("UNSLOTH_GRPO_PREFIX_GROUPER", "0")
    _hide_unusable_packages(with_engine)
    # Standby replaces gpu_memory_utilization by a figure of its own unless it is told not to.
    is_chosen = settings.gpu_memory_utilization is not None
    os.environ["UNSLOTH_VLLM_STANDBY_UTIL_OVERRIDE"] = str(int(is_chosen))
    try:
        import unsloth  # noqa: F401
    except Exception as error:  # a mismatched install fails in any number of ways
        # Unsloth imports parts of vLLM as it loads.
        fix = f"{FIX_VLLM} {USE_PORTABLE}" if with_engine else FIX
        raise InputError(
            f"Unsloth fails to import: {describe(error)}", fix, "model.backend"
        ) from error
    try:
        if with_engine:
            from vllm import LLM  # noqa: F401
    except Exception as error:
        raise InputError(
            f"vLLM fails to import: {describe(error)}", FIX_VLLM, "model.sampler"
        ) from error


def _hide_unusable_packages(with_engine: bool) -> None:
    """Make these packages look uninstalled, which Unsloth accepts without complaint."""
    # Unsloth hides FlashInfer only after vLLM has noted it as present. From compute capability
    # 9.0, vLLM would then import it as it warms up.
    hidden: dict[str, Any] = {"flashinfer": None}
    if not with_engine and "vllm" not in sys.modules:
        hidden["vllm"] = None  # a broken one must not stop a run that does not use it
    # Unsloth requires xformers, whose kernels have moved to mslk, and PyPI's mslk is empty.
    with suppress(metadata.PackageNotFoundError):
        if metadata.version("mslk") == "0.0.0":
            hidden["xformers"] = None
    sys.modules.update(hidden)
