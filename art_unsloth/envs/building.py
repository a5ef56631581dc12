"""Builds the environment of a run from the `env` settings."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from art_unsloth.config.schema import FROM_PYTHON, Config, DataSettings
from art_unsloth.envs.agents import NO_TRACES, CommandAgent, FunctionAgent
from art_unsloth.envs.builtin_tools import calculator, python_tool
from art_unsloth.envs.live import EnvSpec
from art_unsloth.envs.mcp_servers import McpServers
from art_unsloth.envs.sql import open_database
from art_unsloth.envs.tools import Tool, TrlEnv, by_name
from art_unsloth.errors import InputError, Problem, collecting, excerpt, suggest
from art_unsloth.threads import settle
from art_unsloth.types import Env
from art_unsloth.user_code import describe_failure, load_object, split_reference

Function = Callable[..., Any]
DEFAULT_TURNS = 8
_AGENT_TURNS = 32  # an agent has a limit of its own, and may call the model for more than its turns
GYM = "gym"


def _sql_tools(data: DataSettings) -> list[Function]:
    database = open_database(data)
    return [database.list_tables, database.describe_table, database.run_query]


# A built-in environment is the single-turn one with tools: it ends on a reply that calls none.
BUILT_IN_ENVS: dict[str, Callable[[DataSettings], list[Function]]] = {
    "single_turn": lambda _: [],
    "calculator": lambda _: [calculator],
    "sql": _sql_tools,
}
BUILT_IN_TOOLS: dict[str, Callable[[Config], Function]] = {
    "calculator": lambda _: calculator,
    "python": python_tool,
}


def build_agent(config: Config, function: Any) -> EnvSpec:
    """`function` is None for env.command."""
    os.environ.update(NO_TRACES)
    settings, problems = config.env, list[Problem]()
    with collecting(problems, "env.agent" if function else "env.command"):
        found = function and _users_own(function, "agent", ())
        agent = FunctionAgent(config, found) if function else CommandAgent(config)
    if problems:
        raise InputError.of(problems)
    turns = settings.max_turns or _AGENT_TURNS
    return EnvSpec("agent", Env, turns, (), settings, is_users=True, has_return=True, agent=agent)


def build_env(config: Config, use: Any, tools: Sequence[Any]) -> EnvSpec:
    """`use`, and each of `tools`, is either a name or the object itself."""
    settings, problems = config.env, list[Problem]()
    spec, functions, mcp, of_servers = EnvSpec(), list[Any](), None, []
    with collecting(problems, "env.use"):
        if isinstance(use, str) and use in BUILT_IN_ENVS:
            spec, functions = EnvSpec(use), BUILT_IN_ENVS[use](config.data)
            if settings.options:
                raise InputError(f"{use} takes no options.", "Remove them.", "env.options")
        elif use == GYM:
            from art_unsloth.envs.gym import gym_spec  # Gymnasium is slow to import

            spec = gym_spec(settings.options)
        else:
            found = _users_own(use, "environment", [*BUILT_IN_ENVS, GYM])
            spec = _users_env(found, settings.options)
    for tool in tools:
        with collecting(problems, "env.tools"):
            if isinstance(tool, str) and tool in BUILT_IN_TOOLS:
                functions.append(BUILT_IN_TOOLS[tool](config))
            elif settings.mcp and isinstance(tool, str) and not _names_code(tool):
                of_servers.append(tool)
            else:
                functions.append(Tool.of(_users_own(tool, "tool", BUILT_IN_TOOLS)))
    if settings.mcp:
        with collecting(problems, "env.mcp"):
            functions += (mcp := McpServers(Path(settings.mcp), of_servers, settings.timeout)).tools
    with collecting(problems, "env.tools"):
        offered = [*by_name(functions).values()]
    if problems:
        raise InputError.of(problems)
    own_limit = spec.max_turns if spec.is_users else DEFAULT_TURNS if functions else 1
    max_turns = settings.max_turns or own_limit
    return dataclasses.replace(spec, max_turns=max_turns, tools=offered, settings=settings, mcp=mcp)


def _names_code(name: str) -> bool:
    return name == FROM_PYTHON or bool(split_reference(name))


def _users_own(source: Any, kind: str, built_in: Iterable[str]) -> Any:
    if not isinstance(source, str):
        return source
    if reference := split_reference(source):
        return load_object(*reference)
    if source == FROM_PYTHON:
        cause = f"The {kind} was handed over as a Python object."
        raise InputError(cause, "Pass it to au.train again, or name it as file.py:name.")
    if not built_in:
        raise InputError(f"{source!r} does not name a function.", "Write it as file.py:name.")
    fix = f"{suggest(source, built_in)} Name your own as file.py:name."
    raise InputError(f"There is no built-in {kind} called {source!r}.", fix)


def _users_env(found: Any, options: dict[str, Any]) -> EnvSpec:
    """One instance of each factory is made and closed, to see which style it is written in."""
    name = getattr(found, "__name__", "env")
    named = found if isinstance(found, Mapping) else {name: found}
    if not named or not all(map(callable, named.values())):
        fix = "Give the class itself, so that each episode gets an instance of its own."
        raise InputError(f"{excerpt(found)} does not make environments.", fix)
    factories = {key: functools.partial(each, **options) for key, each in named.items()}
    trials = [_try(key, factory) for key, factory in factories.items()]
    if not isinstance(found, Mapping) and isinstance(env := trials[0], Env):
        has_return = type(env).step is not Env.step or type(env).get_reward is not Env.get_reward
        return EnvSpec(
            name,
            factories[name],
            env.max_turns or DEFAULT_TURNS,
            is_users=True,
            has_return=has_return,
        )
    return EnvSpec(
        name,
        functools.partial(TrlEnv, factories if isinstance(found, Mapping) else factories[name]),
        DEFAULT_TURNS,
        is_users=True,
        has_return=any(hasattr(each, "get_reward") for each in trials),
    )


def _try(name: str, factory: Callable[[], Any]) -> Any:
    try:
        instance = factory()
    except (Exception, SystemExit) as error:
        cause = f"The environment {name!r} cannot be made: {describe_failure(error)}"
        raise InputError(cause, "Fix it. Its arguments come from env.options.") from error
    if not callable(getattr(instance, "reset", None)):
        raise InputError(f"The environment {name!r} has no reset().", "Subclass au.Env.")
    with suppress(Exception):  # its close() may count on a reset() before it
        settle(instance.close())
    return instance
