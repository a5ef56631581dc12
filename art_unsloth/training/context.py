"""Sizing the context for the tasks. A prompt that is too long is left out, never cut."""

from art_unsloth.backends.architecture import Architecture
from art_unsloth.config import Config
from art_unsloth.errors import InputError
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.types import Task


def fit_context(
    tasks: list[Task],
    eval_tasks: list[Task],
    chat: ChatFormat,
    config: Config,
    architecture: Architecture,
    notes: list[str],
) -> tuple[list[Task], list[Task], int]:
    """The tasks of each kind that fit, and the context length that they need."""
    completion = config.grpo.max_completion_length
    limit = context_limit(config, architecture)
    fitting: list[list[Task]] = []
    longest = 0
    for kind, candidates in (("training", tasks), ("evaluation", eval_tasks)):
        lengths = [_prompt_length(task, chat) for task in candidates]
        room = max(lengths, default=0) if limit is None else limit - completion
        fitting.append([task for task, n in zip(candidates, lengths, strict=True) if n <= room])
        longest = max([longest, *(length for length in lengths if length <= room)])
        if dropped := len(candidates) - len(fitting[-1]):
            cause = (
                f"{dropped} of {len(candidates)} {kind} prompts are too long: the context of "
                f"{limit} tokens leaves them {room}, and the longest has {max(lengths)}."
            )
            fix = "Lower grpo.max_completion_length, raise model.max_seq_length or shorten them."
            if not fitting[0]:
                raise InputError(cause, fix, "model.max_seq_length")
            notes.append(f"{cause} They are left out. {fix}")
    return fitting[0], fitting[1], config.model.max_seq_length or longest + completion


def context_limit(config: Config, architecture: Architecture) -> int | None:
    """The most tokens that a prompt and its completion may have, if anything bounds them."""
    asked, native = config.model.max_seq_length, architecture.context_length
    if asked and native and asked > native:
        cause = f"The model's context ends at {native} tokens."
        raise InputError(cause, f"Set it to {native} or less.", "model.max_seq_length")
    limit = asked or native
    if limit and config.grpo.max_completion_length >= limit:
        raise InputError(
            f"It leaves no room for a prompt in a context of {limit} tokens.",
            "Lower it, or raise model.max_seq_length.",
            "grpo.max_completion_length",
        )
    return limit


def _prompt_length(task: Task, chat: ChatFormat) -> int:
    try:
        return len(chat.prompt_ids(task.prompt))
    except InputError as error:
        problem = error.problems[0]
        raise InputError(f"The task {task.label}: {problem.cause}", problem.fix) from error
