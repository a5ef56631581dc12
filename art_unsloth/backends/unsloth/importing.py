"""Importing Unsloth, which reads its settings and patches TRL and Transformers as it loads."""

import os
import sys
from typing import Any

from art_unsloth.backends.choice import USE_PORTABLE
from art_unsloth.backends.hardware import cache_folder
from art_unsloth.config.schema import ModelSettings
from art_unsloth.errors import InputError, describe

MEND = f"Run `doctor`, which prints the command that mends the installation. {USE_PORTABLE}"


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
    # Unsloth hides the package only after vLLM has noted it as present. From compute capability
    # 9.0, vLLM would then import it as it warms up.
    hidden: dict[str, Any] = {"flashinfer": None}
    sys.modules.update(hidden)
    # Standby replaces gpu_memory_utilization by a figure of its own unless it is told not to.
    is_chosen = settings.gpu_memory_utilization is not None
    os.environ["UNSLOTH_VLLM_STANDBY_UTIL_OVERRIDE"] = str(int(is_chosen))
    try:
        import unsloth  # noqa: F401
        import vllm  # noqa: F401
    except Exception as error:  # a mismatched install fails in any number of ways
        cause = f"Unsloth or vLLM fails to import: {describe(error)}"
        raise InputError(cause, MEND, "model.backend") from error
