"""An environment while it plays its episode."""

import asyncio
import copy
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from art_unsloth.config.schema import EnvSettings
from art_unsloth.data.layout import with_known_role
from art_unsloth.envs.agents import Agent
from art_unsloth.envs.mcp_servers import McpEpisode, McpServers
from art_unsloth.envs.tools import Tool, TrlEnv, WrongArgumentsError, as_result, by_name
from art_unsloth.errors import describe, excerpt
from art_unsloth.threads import Worker
from art_unsloth.types import (
    Env,
    Message,
    Reward,
    Step,
    Task,
    ToolCall,
    ToolError,
    ToolSchema,
    as_messages,
    derive_seed,
)
from art_unsloth.user_code.calling import RESET, Caller, CallTimeoutError, is_failure


@dataclass(frozen=True)
class EnvSpec:
    """How to make each episode's environment."""

    name: str = "single_turn"
    make: Callable[[], Env] = Env
    max_turns: int = 1
    tools: Sequence[Tool] = ()  # beside the environment's own
    settings: EnvSettings = field(default_factory=EnvSettings)
    is_users: bool = False  # so its opening is only known once it is reset
    has_return: bool = False
    rewards: Sequence[Reward] = ()  # its own, beside its return
    agent: Agent | None = None  # it plays the episodes, in place of the environment
    mcp: McpServers | None = None

    @cached_property
    def caller(self) -> Caller:
        """One for a whole run, as it remembers which code is unsafe in threads."""
        return Caller(self.settings.timeout, self.settings.is_serial)


class LiveEnv:
    """Its sync code all runs on one thread. A failure, apart from a tool's, raises CallError."""

    def __init__(self, spec: EnvSpec, task: Task, seed: int = 0) -> None:
        self.task, self.thread = task, Worker()
        self.tools: dict[str, Tool] = {}
        self._spec, self._seed, self._steps, self._tool_calls = spec, seed, 0, 0
        self._env: Any = None
        self.mcp = McpEpisode(spec.mcp) if spec.mcp else None

    @property
    def instance(self) -> Any:
        """The user's own object, which rewards may look at."""
        return self._env.instance if isinstance(self._env, TrlEnv) else self._env

    @property
    def schemas(self) -> list[ToolSchema]:
        return [tool.schema for tool in self.tools.values()]

    async def reset(self) -> list[Message]:
        def make_and_reset() -> Any:
            self._env = self._spec.make()
            # A copy, or one episode's edits would reach the rest of its group.
            return self._env.reset(copy.deepcopy(self.task) if self._spec.is_users else self.task)

        def own_tools() -> Any:
            return self._env.tools() if callable(self._env.tools) else self._env.tools

        with self._blaming(RESET):
            if self.mcp:
                await asyncio.to_thread(self.mcp.fill_scratch)
            # The task's seed, so that the episodes of a group all get the same problem.
            if not (opening := _shown(await self._call(RESET, make_and_reset, self.task.seed))):
                raise ValueError("reset() returned no messages")
            offered = await self._call(RESET, own_tools, self.task.seed)
            self.tools = by_name([*(offered or ()), *self._spec.tools])
        return opening

    async def step(self, reply: Message) -> Step:
        self._steps += 1
        seed = derive_seed(self._seed, "step", self._steps)
        with self._blaming("step()"):
            step = await self._call("step()", lambda: self._env.step(copy.deepcopy(reply)), seed)
            if not isinstance(step, Step):
                raise TypeError(f"step() returned {excerpt(step)}, not an au.Step")
            shown, reward = _shown(step.messages or ()), _bounded(step.reward or 0)
        return Step(shown, reward, step.done, step.error)

    async def final_reward(self) -> float:
        """None and NaN leave the return unscored."""
        with self._blaming("get_reward()"):
            reward = await self._call("get_reward()", self._env.get_reward, self._seed)
            return math.nan if reward is None else _bounded(reward)

    async def close(self) -> None:
        try:
            if self._env is not None:
                with self._blaming("close()"):
                    await self._call("close()", self._env.close, seed=None)
        finally:
            self.thread.finish()
            if self.mcp:
                await self.mcp.close()

    async def call_tool(self, call: ToolCall) -> Message:
        """The tool's answer. If the call fails, the model is told why, and the episode goes on."""
        settings = self._spec.settings

        def failed(kind: ToolError, why: str) -> Message:
            return call.answered(as_result(f"Error: {why}", settings.max_result_length), kind)

        if call.fault:
            return failed("malformed", call.fault)
        if call.name not in self.tools:
            return failed(
                "unknown", f"there is no tool {call.name!r}. Use: {', '.join(self.tools)}"
            )
        tool = self.tools[call.name]
        if self.mcp:  # a server that does not start is no fault of the model's
            with self._blaming("an MCP server's start"):
                tool = await asyncio.wait_for(self.mcp.connected(tool), settings.timeout)
        try:
            bound = tool.bind(copy.deepcopy(call.arguments))
        except WrongArgumentsError as error:
            return failed("arguments", f"wrong arguments for {call.name}. {error}")
        self._tool_calls += 1
        name, seed = f"the tool {call.name}", derive_seed(self._seed, "tool", self._tool_calls)
        try:
            seconds = settings.tool_timeout
            result = await self._spec.caller.call(name, bound, self.thread, seed, seconds, "tool")
            return call.answered(as_result(result, settings.max_result_length))
        except CallTimeoutError:
            return failed("timeout", f"{call.name} took more than {seconds:g} seconds")
        except BaseException as error:
            if not is_failure(error):
                raise
            return failed("exception", describe(error))

    async def _call(self, name: str, function: Callable[[], Any], seed: int | None) -> Any:
        if not self._spec.is_users:
            return function()
        return await self._spec.caller.call(name, function, self.thread, seed)

    def _blaming(self, name: str) -> AbstractContextManager[None]:
        where = f"The environment {self._spec.name!r} failed on the task {self.task.label}"
        return self._spec.caller.blaming(name, where, "Fix the environment.")


def _shown(messages: object) -> list[Message]:
    return [with_known_role(message) for message in as_messages(messages)]


def _bounded(reward: Any) -> float:
    if math.isinf(value := float(reward)):
        raise ValueError(f"it gave the reward {value}")
    return value
