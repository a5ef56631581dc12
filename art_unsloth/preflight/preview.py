"""The first task as the model sees it, so that a misread file shows before a run."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from art_unsloth.config import Config
from art_unsloth.data.layout import Layout
from art_unsloth.data.rows import Row
from art_unsloth.envs.live import EnvSpec
from art_unsloth.envs.tasks import BUILT_IN_TASKS
from art_unsloth.errors import InputError
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.training.job.context import opening_of
from art_unsloth.types import Message, Task, ToolSchema


def preview(
    config: Config, tasks: Sequence[Task], env: EnvSpec, chat: ChatFormat | None
) -> dict[str, Any]:
    """In the model's chat template, if that is known."""
    first = tasks[0]
    text = "\n".join(f"{message['role']}: {message['content']}" for message in first.prompt)
    costs: dict[str, Any] = {}
    with suppress(InputError):  # `check` names such a fault elsewhere
        if chat:
            opening, tools = opening_of(first, env)
            text = chat.prompt_text(opening, tools)
            costs = _tool_tokens(chat, opening, tools) if tools else {}
    rows = {tuple(task.info): Row(task.info, "") for task in tasks}.values()
    unused = [x for row in rows for x in Layout.of(row, config.data).unused(row)]
    is_built_in = config.data.train_name in BUILT_IN_TASKS
    return {
        **costs,
        "first_task": text,
        "first_answer": first.answer,
        "unused_columns": [] if is_built_in else [*dict.fromkeys(unused)],
    }


def _tool_tokens(
    chat: ChatFormat, opening: list[Message], tools: list[ToolSchema]
) -> dict[str, Any]:
    """The tokens that each tool adds to a prompt, and all of them with their introduction."""

    def tokens(*shown: ToolSchema) -> int:
        return len(chat.prompt_ids(opening, shown))

    each = {tool["function"]["name"]: tokens(tool, tool) - tokens(tool) for tool in tools}
    return {"tools": each, "tool_tokens": tokens(*tools) - tokens()}
