"""Failures of the machine, as a cause and a fix."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from art_unsloth.config import Config
from art_unsloth.errors import ExplainedError, RunError, describe

_MEMORY_PHRASES = (
    "out of memory",
    "can't allocate memory",
    "no available memory",
    "not enough memory",
    "kv cache is needed",
    "less than desired gpu memory utilization",
)
_USUAL_UTILIZATION = 0.75  # about what Unsloth picks on cards of 8 to 24 GB


@contextmanager
def explaining_failures(config: Config, is_loading: bool = False) -> Iterator[None]:
    try:
        yield
    except ExplainedError:
        raise
    except Exception as error:
        text = str(error).lower()
        if isinstance(error, MemoryError) or any(phrase in text for phrase in _MEMORY_PHRASES):
            when = "while the model was loading" if is_loading else "during training"
            fix = _loading_fix(config, text) if is_loading else _training_fix(config)
            raise RunError(
                f"Out of memory {when}: {describe(error).splitlines()[0]}", fix
            ) from error
        if getattr(error, "errno", None) == errno.ENOSPC or "no space left" in text:
            raise RunError("The disk is full.", "Free some space, then resume.") from error
        raise


def _loading_fix(config: Config, text: str) -> str:
    model = config.model
    fixes = [] if model.load_in_4bit else ["set model.load_in_4bit to true"]
    utilization = model.gpu_memory_utilization or _USUAL_UTILIZATION
    if "kv cache" in text or "cache blocks" in text:  # vLLM's share is too small, not too large
        fixes += [
            f"lower grpo.max_completion_length to {max(1, config.grpo.max_completion_length // 2)}",
            f"raise model.gpu_memory_utilization to {min(0.95, utilization + 0.1):.2f}",
        ]
    elif "vllm" in text or "gpu" in text:
        fixes.append(f"lower model.gpu_memory_utilization to {utilization * 0.8:.2f}")
    return _either([*fixes, "close other programs", "choose a smaller model.name"])


def _training_fix(config: Config) -> str:
    grpo, fixes = config.grpo, []
    batch = grpo.per_device_train_batch_size
    if smaller := max((n for n in range(1, batch) if batch % n == 0), default=0):
        fixes.append(
            f"lower grpo.per_device_train_batch_size to {smaller} and raise "
            f"grpo.gradient_accumulation_steps to {grpo.rollouts_per_step // smaller}, "
            "which learns the same"
        )
    if config.model.gradient_checkpointing is not True:
        fixes.append("set model.gradient_checkpointing to true")
    return _either([*fixes, "lower grpo.max_completion_length"])


def _either(fixes: list[str]) -> str:
    text = "; or ".join(fixes)
    return f"{text[0].upper()}{text[1:]}."
