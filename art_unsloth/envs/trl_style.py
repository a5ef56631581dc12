"""Classes written for TRL's `environment_factory`, whose public methods are the tools."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from art_unsloth.errors import InputError, suggest
from art_unsloth.threads import settle
from art_unsloth.types import Env, Message, Task, as_messages, spelling_of

Factory = Callable[[], Any]


class TrlEnv(Env):
    """With several factories, each task's `environment` column picks one."""

    def __init__(self, factory: Factory | Mapping[str, Factory]) -> None:
        self._factory = factory
        self.instance: Any = None

    def reset(self, task: Task) -> list[Message]:
        row = {"answer": task.answer, **task.info, "prompt": task.prompt}
        factory = self._factory
        if isinstance(factory, Mapping):
            column = spelling_of("environment", row) or "environment"
            if (name := row.pop(column, None)) not in factory:
                cause = f"its `environment` column holds {name!r}."
                raise InputError(cause, suggest(str(name), factory))
            factory = factory[name]
        self.instance = factory()
        observation = settle(self.instance.reset(**_accepted(self.instance.reset, row)))
        methods = inspect.getmembers(type(self.instance), inspect.isfunction)
        self.tools = [
            getattr(self.instance, name) for name, each in methods if _is_tool(name, each)
        ]
        *earlier, last = task.prompt or [{"role": "user", "content": ""}]
        (added,) = as_messages({"role": "user", "content": observation or ""})  # text, or its parts
        return [*earlier, {**last, "content": last["content"] + added["content"]}]

    def get_reward(self) -> Any:
        return self.instance.get_reward() if hasattr(self.instance, "get_reward") else None

    def close(self) -> Any:
        close = getattr(self.instance, "close", None)
        return close() if close and not inspect.signature(close).parameters else None


def _is_tool(name: str, method: Any) -> bool:
    if name == "close":  # TRL takes no tool without a docstring, so that one only tidies up
        return bool(method.__doc__)
    return not name.startswith("_") and name not in ("reset", "get_reward")


def _accepted(reset: Callable[..., Any], row: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(reset).parameters
    named = {name: row[column] for name in parameters if (column := spelling_of(name, row))}
    if "task" not in named and (task := parameters.get("task")) and task.default is task.empty:
        raise InputError("reset() takes a task, but the class is no au.Env.", "Subclass au.Env.")
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return row | named
    return named
