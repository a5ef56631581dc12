"""Sizing the context for the tasks. A prompt that is too long is left out, never cut."""

import heapq
from contextlib import closing

from art_unsloth.backends.architecture import Architecture
from art_unsloth.config import Config
from art_unsloth.envs.live import EnvSpec, LiveEnv
from art_unsloth.envs.tools import Tool
from art_unsloth.errors import InputError
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.types import Message, Task, ToolSchema

_TRIED = 4
_HEADROOM = 256


def fit_context(
    tasks: list[Task],
    eval_tasks: list[Task],
    chat: ChatFormat,
    env: EnvSpec,
    config: Config,
    architecture: Architecture,
    notes: list[str],
) -> tuple[list[Task], list[Task], int, int]:
    """The tasks of each kind that fit, the most tokens that an opening may have, and the mean."""
    completion = config.grpo.max_completion_length
    limit = context_limit(config, architecture)
    fitting: list[list[Task]] = []
    kept: list[int] = []
    measure = _Openings(chat, env)
    for kind, candidates in (("training", tasks), ("evaluation", eval_tasks)):
        lengths = measure.lengths(candidates)
        room = max(lengths, default=0) if limit is None else limit - completion
        fitting.append([task for task, n in zip(candidates, lengths, strict=True) if n <= room])
        kept += [length for length in lengths if length <= room]
        if dropped := len(candidates) - len(fitting[-1]):
            cause = (
                f"{dropped} of {len(candidates)} {kind} prompts are too long: the context of "
                f"{limit} tokens leaves them {room}, and the longest has {max(lengths)}."
            )
            fix = "Lower grpo.max_completion_length, raise model.max_seq_length or shorten them."
            if not fitting[0]:
                raise InputError(cause, fix, "model.max_seq_length")
            notes.append(f"{cause} They are left out. {fix}")
    longest, mean = max(kept, default=0), sum(kept) // max(1, len(kept))
    if env.is_users:  # the openings that were not tried may be longer
        longest, mean = longest + longest // 2 + _HEADROOM, longest
    return fitting[0], fitting[1], min(longest, limit - completion) if limit else longest, mean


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


def opening_of(task: Task, env: EnvSpec) -> tuple[list[Message], list[ToolSchema]]:
    with closing(LiveEnv(env, task)) as live:
        return live.open(), live.schemas


def opening_ids(task: Task, chat: ChatFormat, env: EnvSpec) -> list[int]:
    """The first prompt of an episode on this task."""
    return _prompt_ids(task, chat, *opening_of(task, env))


class _Openings:
    """A user's environment may be slow to reset, so it is tried on a few tasks only."""

    def __init__(self, chat: ChatFormat, env: EnvSpec) -> None:
        self._chat, self._env = chat, env
        self._tools = [Tool.of(function).schema for function in env.tools]

    def lengths(self, tasks: list[Task]) -> list[int]:
        if not self._env.is_users:
            return [len(_prompt_ids(task, self._chat, task.prompt, self._tools)) for task in tasks]
        sizes = [len(str([task.prompt, task.info])) for task in tasks]
        largest = heapq.nlargest(_TRIED, range(len(tasks)), key=sizes.__getitem__)
        tried = {*largest, *range(min(_TRIED, len(tasks)))}
        known = {i: len(opening_ids(tasks[i], self._chat, self._env)) for i in sorted(tried)}
        return [known.get(index, min(known.values())) for index in range(len(tasks))]


def _prompt_ids(
    task: Task, chat: ChatFormat, opening: list[Message], tools: list[ToolSchema]
) -> list[int]:
    if not opening:
        fix = "Give it one, or name an environment that makes its own in env.use."
        raise InputError(f"The task {task.label} has no prompt.", fix)
    try:
        return chat.prompt_ids(opening, tools)
    except InputError as error:
        problem = error.problems[0]
        raise InputError(f"The task {task.label}: {problem.cause}", problem.fix) from error
