"""Failures of the machine, as a cause and a fix."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from art_unsloth.backends.hardware import nvidia_gpus
from art_unsloth.config import Config
from art_unsloth.errors import ExplainedError, RunError, describe

_MEMORY_PHRASES = (
    "out of memory",
    "can't allocate memory",
    "cannot allocate memory",
    "cublas_status_alloc_failed",
    "no available memory",
    "not enough memory",
    "kv cache is needed",
    "less than desired gpu memory utilization",
)
_FULL_DISK_PHRASES = (
    "no space left",
    "quota exceeded",
    # torch.save gives no reason for a write that fails.
    "pytorchstreamwriter failed",
    "unexpected pos ",
    "iostream error",
)
_USUAL_UTILIZATION = 0.75  # about what Unsloth picks on GPUs of 8 to 24 GB
_MAX_UTILIZATION = 0.95


@contextmanager
def explaining_failures(
    config: Config, is_loading: bool = False, is_supervised: bool = False
) -> Iterator[None]:
    try:
        yield
    except ExplainedError:
        raise
    except Exception as error:
        chain = list(_chain(error))
        if shortage := next(filter(_is_out_of_memory, chain), None):
            text = " ".join(describe(link) for link in chain).lower()
            when = "while the model was loading" if is_loading else "during training"
            fixes = (
                _loading_fixes(config, text)
                if is_loading
                else _training_fixes(config, is_supervised)
            )
            cause = f"Out of memory {when}: {describe(shortage).splitlines()[0]}"
            raise RunError(cause, _either(fixes)) from error
        if any(map(_is_full_disk, chain)):
            raise RunError("The disk is full.", "Free some space, then resume.") from error
        if getattr(error, "errno", None) == errno.EFBIG:
            cause = "A file has grown as large as this disk, or `ulimit -f`, allows."
            raise RunError(cause, "Move the run folder or lift the limit, then resume.") from error
        raise


def _chain(error: BaseException) -> Iterator[BaseException]:
    """vLLM and Unsloth raise errors of their own over the one that tells."""
    seen: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in seen:
        seen.append(link)
        yield link
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)


def _is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, MemoryError) or any(phrase in text for phrase in _MEMORY_PHRASES)


def _is_full_disk(error: BaseException) -> bool:
    has_the_code = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
    return has_the_code or any(phrase in str(error).lower() for phrase in _FULL_DISK_PHRASES)


def _loading_fixes(config: Config, text: str) -> list[str]:
    model = config.model
    fixes = [] if model.load_in_4bit else ["set model.load_in_4bit to true"]
    utilization = model.gpu_memory_utilization or _USUAL_UTILIZATION
    if "kv cache is needed" in text or "cache blocks" in text:  # vLLM's share is too small
        if model.max_seq_length:
            fixes.append(f"lower model.max_seq_length to {model.max_seq_length // 2}")
        else:
            fixes += _shorter_completions(config)
        if (larger := min(_MAX_UTILIZATION, utilization + 0.1)) > utilization:
            fixes.append(f"raise model.gpu_memory_utilization to {larger:.2f}")
    else:
        fixes += _smaller_share(config)
    if _smaller_share(config):
        fixes.append("set model.sampler to torch, which needs no vLLM")
    return [*fixes, "close other programs", "choose a smaller model.name"]


def _training_fixes(config: Config, is_supervised: bool) -> list[str]:
    section, fixes = "sft" if is_supervised else "grpo", []
    if config.model.gradient_checkpointing is not True:
        fixes.append("set model.gradient_checkpointing to true")
    batch = getattr(config, section).per_device_train_batch_size
    # The plan may already keep GRPO's passes far below the batch, so only 1 is sure to help.
    divisors = (n for n in range(1, batch) if batch % n == 0 and (is_supervised or n == 1))
    if smaller := max(divisors, default=0):
        accumulation = getattr(config, section).gradient_accumulation_steps * batch // smaller
        fixes.append(
            f"lower {section}.per_device_train_batch_size to {smaller} and raise "
            f"{section}.gradient_accumulation_steps to {accumulation}, "
            + ("in a new run" if is_supervised else "which learns the same")
        )
    shorter = [f"{fix}, in a new run" for fix in _shorter_completions(config) if not is_supervised]
    return [*fixes, *_smaller_share(config), *shorter, "close other programs"]


def _smaller_share(config: Config) -> list[str]:
    model = config.model
    if not config.colocates_vllm:
        return []  # the share is of a server's GPU, if of any
    is_automatic = model.backend == "auto" and model.device in ("auto", "cuda")
    if not (model.backend == "unsloth" or (is_automatic and nvidia_gpus())):
        return []  # only vLLM reads the setting
    utilization = model.gpu_memory_utilization or _USUAL_UTILIZATION
    return [f"lower model.gpu_memory_utilization to {utilization * 0.8:.2f}"]


def _shorter_completions(config: Config) -> list[str]:
    half = config.grpo.max_completion_length // 2
    return [f"lower grpo.max_completion_length to {half}"] if half else []


def _either(fixes: list[str]) -> str:
    text = "; or ".join(fixes)
    return f"{text[0].upper()}{text[1:]}."
