"""An environment while it plays its episode."""

import asyncio
import copy
import inspect
import math
import random
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from art_unsloth.config.schema import EnvSettings
from art_unsloth.data.layout import with_known_role
from art_unsloth.envs.tools import Tool, WrongArgumentsError, as_result, by_name
from art_unsloth.envs.trl_style import TrlEnv
from art_unsloth.errors import ExplainedError, InputError, RunError, describe, excerpt
from art_unsloth.threads import Worker, run_now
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
)
from art_unsloth.user_code import (
    KEEP_ON_MAIN_THREAD,
    describe_failure,
    gathered,
    is_thread_bound,
    settle,
)

_GRACE_SECONDS = 0.5
_LOST = Step(error="a tool timed out, and the environment cannot go on without its thread")
_CANCEL_AFTER = 0.1  # seconds past an async tool's timeout


@dataclass(frozen=True)
class EnvSpec:
    """How to make each episode's environment."""

    name: str = "single_turn"
    make: Callable[[], Env] = Env
    max_turns: int = 1
    tools: Sequence[Callable[..., Any]] = ()  # beside the environment's own
    settings: EnvSettings = field(default_factory=EnvSettings)
    is_users: bool = False  # so its opening is only known once it is reset
    has_own_tools: bool = False
    has_return: bool = False
    rewards: Sequence[Reward] = ()  # its own, beside its return


class LiveEnv:
    """Any failure of the user's code, apart from a tool's, stops the run and says where."""

    def __init__(self, spec: EnvSpec, task: Task) -> None:
        self.spec, self._task = spec, task
        self.env: Any = None
        self.tools: dict[str, Tool] = {}
        self._worker = Worker()
        self._has_lost_thread = False

    @property
    def instance(self) -> Any:
        """The user's own object, which rewards may look at."""
        return self.env.instance if isinstance(self.env, TrlEnv) else self.env

    @property
    def schemas(self) -> list[ToolSchema]:
        return [tool.schema for tool in self.tools.values()]

    def open(self) -> list[Message]:
        with self._blaming(), _seeded(self._task.seed if self.spec.is_users else None):
            self.env = self._call(self.spec.make)
            # A copy, or one episode's edits would reach the rest of its group.
            task = copy.deepcopy(self._task) if self.spec.is_users else self._task
            opening = _shown(self._call(lambda: self.env.reset(task)))
            if not opening:
                raise ValueError("reset() returned no messages")
            offered = self.env.tools() if callable(self.env.tools) else self.env.tools
            self.tools = by_name([*(offered or ()), *self.spec.tools])
        return opening

    def begin_step(self, reply: Message) -> Awaitable[Step] | Step:
        async def finish(pending: Awaitable[Any]) -> Step:
            with self._blaming():
                return _checked(await pending)
            return _LOST

        with self._blaming():
            result = self._on_its_thread(lambda: self.env.step(copy.deepcopy(reply)))
            return finish(result) if inspect.isawaitable(result) else _checked(result)
        return _LOST

    def final_reward(self) -> float:
        """None and NaN leave the return unscored."""
        with self._blaming():
            reward = self._call(self.env.get_reward)
            return math.nan if reward is None else _bounded(reward)
        return math.nan

    def close(self) -> None:
        try:
            if self._worker.is_busy:  # Ctrl-C came during a slow call
                self._worker.stop()
            if self.env is not None:
                with self._blaming():
                    self._call(self.env.close)
        finally:
            self._worker.stop()

    def begin_call(self, call: ToolCall) -> Future[Any] | Message:
        """The running tool, or the answer to a call that cannot run."""
        if call.fault:
            return self._failed(call, "malformed", call.fault)
        if call.name not in self.tools:
            known = ", ".join(self.tools)
            return self._failed(call, "unknown", f"there is no tool {call.name!r}. Use: {known}")
        try:
            bound = self.tools[call.name].bind(copy.deepcopy(call.arguments))
        except WrongArgumentsError as error:
            return self._failed(call, "arguments", f"wrong arguments for {call.name}. {error}")
        settings = self.spec.settings

        def run() -> str:
            result = bound()
            if inspect.iscoroutine(result):  # cancelled, once it is no longer waited for
                result = settle(asyncio.wait_for(result, settings.tool_timeout + _CANCEL_AFTER))
            return as_result(result, settings.max_result_length)

        return self._worker.submit(run) if settings.parallel_tools else run_now(run)

    def interrupt(self) -> None:
        self._worker.interrupt()

    def end_call(self, call: ToolCall, begun: Future[Any] | Message, is_late: bool) -> Message:
        if not isinstance(begun, Future):
            return begun
        if is_late:
            if not begun.done():
                self._worker.stop()
                self._has_lost_thread = True
            seconds = self.spec.settings.tool_timeout
            return self._failed(call, "timeout", f"{call.name} took more than {seconds:g} seconds")
        if error := begun.exception():
            if is_thread_bound(error) and not self._has_lost_thread:  # no model could recover
                cause = f"The tool {call.name!r} failed: {describe_failure(error)}"
                raise InputError(cause, KEEP_ON_MAIN_THREAD) from error
            return self._failed(call, "exception", describe(error))
        return call.answered(begun.result())

    def _failed(self, call: ToolCall, kind: ToolError, text: str) -> Message:
        return call.answered(
            as_result(f"Error: {text}", self.spec.settings.max_result_length), kind
        )

    def _call(self, function: Callable[[], Any]) -> Any:
        return settle(self._on_its_thread(function))

    def _on_its_thread(self, function: Callable[[], Any]) -> Any:
        """An environment with tools of its own lives on the thread that they run on."""
        if self.spec.has_own_tools and self.spec.settings.parallel_tools:
            return self._worker.submit(function).result()
        return function()

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if is_thread_bound(error) and self._has_lost_thread:
                return  # a timeout took its thread, which costs this episode and not the run
            cause = describe_failure(error)
            fix = KEEP_ON_MAIN_THREAD if is_thread_bound(error) else "Mend the environment."
            if isinstance(error, ExplainedError):
                cause, fix = error.problems[0].cause, error.problems[0].fix
            where = f"The environment {self.spec.name!r} failed on the task {self._task.label}"
            kind = RunError if isinstance(error, RunError) else InputError
            raise kind(f"{where}: {cause}", fix) from error


def run_tools(turns: Sequence[tuple[LiveEnv, Sequence[ToolCall]]]) -> list[list[Message]]:
    """Each episode's calls run in their order, and different episodes' side by side."""
    answers: list[list[Message]] = [[] for _ in turns]
    for position in range(max((len(calls) for _, calls in turns), default=0)):
        begun = [
            (answered, live, calls[position], live.begin_call(calls[position]))
            for answered, (live, calls) in zip(answers, turns, strict=True)
            if position < len(calls)
        ]
        running = [each for *_, each in begun if isinstance(each, Future)]
        late = wait(running, timeout=turns[0][0].spec.settings.tool_timeout).not_done
        if late:
            for _, live, _, _ in begun:
                live.interrupt()
            wait(late, timeout=_GRACE_SECONDS)  # a thread that comes back keeps its objects
        for answered, live, call, each in begun:
            answered.append(live.end_call(call, each, isinstance(each, Future) and each in late))
    return answers


def run_steps(turns: Sequence[tuple[LiveEnv, Message]]) -> Iterator[Step]:
    """Async steps run side by side."""
    return iter(settle(gathered([live.begin_step(reply) for live, reply in turns])))


def _checked(step: object) -> Step:
    if not isinstance(step, Step):
        raise TypeError(f"step() returned {excerpt(step)}, not an au.Step")
    return Step(_shown(step.messages or ()), _bounded(step.reward or 0), step.done, step.error)


def _shown(messages: object) -> list[Message]:
    return [with_known_role(message) for message in as_messages(messages)]


def _bounded(reward: Any) -> float:
    if math.isinf(value := float(reward)):
        raise ValueError(f"it gave the reward {value}")
    return value


@contextmanager
def _seeded(seed: int | None) -> Iterator[None]:
    """A group's episodes must start alike, even where they use global random numbers."""
    if seed is None:
        yield
        return
    import numpy as np

    state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        yield
    finally:
        random.setstate(state)
        np.random.set_state(numpy_state)
