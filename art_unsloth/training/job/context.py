"""How many tokens an episode may have. A prompt that is too long is left out, never cut."""

import heapq
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from art_unsloth.backends.model_info import Architecture
from art_unsloth.config import Config
from art_unsloth.envs.live import EnvSpec, LiveEnv
from art_unsloth.errors import InputError
from art_unsloth.model_files import read_model_json
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.gateway import first_request
from art_unsloth.types import Message, Sampling, Task, ToolSchema
from art_unsloth.user_code.calling import CallError

RETENTION_CONTEXT = 384  # tokens, for the general questions and their answers
_TRIED = 4
_CHARACTERS_A_TOKEN = 3  # few, to be on the safe side
_TEMPLATE_TOKENS = 64
_TOKENS_A_TOOL = 100
_UNKNOWN_PROMPT_TOKENS = 256
_HEADROOM = 256
_LEAST_ROOM, _MOST_ADDED = 512, 2048  # tokens


@dataclass(frozen=True, kw_only=True)
class Decoding(Sampling):
    """How a model is run when it is evaluated."""

    max_completion_length: int

    def as_dict(self) -> dict[str, Any]:
        return self.settings | {"max_completion_length": self.max_completion_length}

    def __str__(self) -> str:
        cuts = {"top-p": self.top_p % 1, "top-k": self.top_k, "min-p": self.min_p}
        listed = "".join(f", {name} {value:g}" for name, value in cuts.items() if value)
        how = f"at temperature {self.temperature:g}{listed}" if self.temperature else "greedily"
        return f"{how}, with up to {self.max_completion_length} tokens"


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
    if env.agent:
        return first_request(env.agent, task)

    async def opening() -> tuple[list[Message], list[ToolSchema]]:
        live = LiveEnv(env, task)
        try:
            return await live.reset(), live.schemas
        finally:
            await live.close()

    with suppress(CallError):  # a rare failure must not end a run here either
        return env.caller.run(opening)
    return env.caller.run(opening)


def opening_ids(task: Task, chat: ChatFormat, env: EnvSpec) -> list[int]:
    """The first prompt of an episode on this task."""
    return _prompt_ids(task, chat, *opening_of(task, env))


class _Openings:
    """A user's environment may be slow to reset, so it is tried on a few tasks only."""

    def __init__(self, chat: ChatFormat, env: EnvSpec) -> None:
        self._chat, self._env = chat, env
        self._tools = [tool.schema for tool in env.tools]

    def lengths(self, tasks: list[Task]) -> list[int]:
        if not self._env.is_users:
            return [len(_prompt_ids(task, self._chat, task.prompt, self._tools)) for task in tasks]
        if self._env.agent and tasks:  # it may take seconds to start, and adds much the same to all
            own = [len(self._chat.prompt_ids(task.prompt)) if task.prompt else 0 for task in tasks]
            added = len(opening_ids(tasks[0], self._chat, self._env)) - own[0]
            return [max(1, length + added) for length in own]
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


def evaluation_length(config: Config) -> int:
    """An untrained model takes longer to get to its answer than the training cap allows."""
    cap = config.grpo.max_completion_length
    return config.eval.max_completion_length or max(_LEAST_ROOM, cap + min(2 * cap, _MOST_ADDED))


def choose_decoding(config: Config, chat: ChatFormat, length: int) -> Decoding:
    grpo, asked = config.grpo, config.eval.temperature
    if asked:
        return Decoding(asked, grpo.top_p, grpo.top_k, grpo.min_p, max_completion_length=length)
    # Greedy decoding sends models that think into endless loops, and their publishers (Qwen3,
    # QwQ, DeepSeek-R1) warn of it. Other models' settings, such as Qwen2.5's, are only a taste.
    if asked is None and chat.template.was_made_to_think:
        own = read_model_json(config.model.source, "generation_config.json")
        if own.get("do_sample") and (temperature := own.get("temperature", 1.0)):
            top_p, top_k = own.get("top_p") or 1.0, max(0, own.get("top_k") or 0)
            return Decoding(temperature, top_p, top_k, max_completion_length=length)
    return Decoding(0.0, max_completion_length=length)


def estimated_prompt_tokens(tasks: Sequence[Task], env: EnvSpec | None) -> int:
    """For when the tokenizer is not at hand."""
    longest = max((sum(len(m["content"]) for m in task.prompt) for task in tasks), default=0)
    tools = _TOKENS_A_TOOL * len(env.tools) if env else 0
    return (longest // _CHARACTERS_A_TOKEN or _UNKNOWN_PROMPT_TOKENS) + _TEMPLATE_TOKENS + tools
