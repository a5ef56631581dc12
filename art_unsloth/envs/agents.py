"""Running the user's own agent for one episode: a Python function, or a command in any language."""

import asyncio
import copy
import inspect
import json
import os
import re
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import IO, Any

import psutil

from art_unsloth.children import find_program, kill_all, kill_marked
from art_unsloth.config import Config
from art_unsloth.envs.tools import as_result
from art_unsloth.envs.withholding import columns_to_show
from art_unsloth.errors import InputError, describe, excerpt
from art_unsloth.threads import Worker, awaited_by
from art_unsloth.types import Message, Score, Task, ToolSchema
from art_unsloth.user_code import describe_failure, users_line

NO_TRACES = {"OPENAI_AGENTS_DISABLE_TRACING": "1"}  # or the Agents SDK uploads every episode
PROMPT = "{prompt}"
_HOLDS_ONLY_THE_PROMPT = re.compile(r"(-[\w-]+=)?\{prompt\}")
_POLL_SECONDS = 0.1
_TAIL_BYTES = 2**16
_SHORTEST_KEY = 8


@dataclass(frozen=True)
class Access:
    """How an episode reaches the policy."""

    base_url: str
    key: str


@dataclass(frozen=True)
class Ending:
    text: str | None = None  # what a function returned
    reward: float | None = None
    failure: str | None = None
    printed: str = ""  # the line in which a command reported its reward


class Agent(ABC):
    setting: str
    how_to_call: str

    def __init__(self, config: Config) -> None:
        self.timeout, self.system_prompt = config.env.timeout, config.data.system_prompt
        self.openings: dict[str, tuple[list[Message], list[ToolSchema]]] = {}

    @abstractmethod
    async def run(
        self, task: Task, access: Access, is_over: Callable[[], bool], patience: Callable[[], float]
    ) -> Ending:
        """The agent is ended once `is_over` says so, or once `patience` has no seconds left."""

    def _hung(self, where: str = "") -> Ending:
        return Ending(
            failure=f"the agent neither ended nor called the model for the {self.timeout:g} "
            f"seconds of env.timeout{where}."
        )


class FunctionAgent(Agent):
    setting = "env.agent"
    how_to_call = "Have the function send its requests through the client that it is given."

    def __init__(self, config: Config, function: Any) -> None:
        super().__init__(config)
        try:
            inspect.signature(function).bind("task", "client")
        except (TypeError, ValueError) as error:
            cause = f"{excerpt(function)} is not a function of a task and a client."
            raise InputError(cause, "Define it as `def solve(task, client)`.") from error
        self._function = function
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

    async def run(
        self, task: Task, access: Access, is_over: Callable[[], bool], patience: Callable[[], float]
    ) -> Ending:
        # The Agents SDK reads NO_TRACES only once, which in a notebook was before the run.
        getattr(sys.modules.get("agents"), "set_tracing_disabled", bool)(True)
        own, thread = copy.deepcopy(task), Worker()
        job = None if self._is_async else thread.submit(lambda: self._solve(own, access))
        running = asyncio.wrap_future(job) if job else asyncio.create_task(self._await(own, access))
        try:
            if await _ends_in_time(running, is_over, patience):
                is_lost = running.cancelled()
                return Ending(failure="the agent was cancelled.") if is_lost else running.result()
            return self._hung(users_line(thread.stack() if job else awaited_by(running)))
        finally:
            running.cancel()
            if job:
                thread.interrupt(job)
            thread.finish()

    def _solve(self, task: Task, access: Access) -> Ending:
        import openai

        try:
            with _client(openai.OpenAI, openai.DefaultHttpxClient, access) as client:
                return _returned(self._function(task, client))
        except BaseException as error:  # on this thread, none of them is Ctrl-C
            return Ending(failure=f"the agent raised {describe_failure(error)}")

    async def _await(self, task: Task, access: Access) -> Ending:
        import openai

        # A framework may keep one episode's client for all, as set_default_openai_client does. So
        # each request gets its own episode's key, and no connection is kept that needs closing.
        _episode_key.set(access.key)
        options = {"event_hooks": {"request": [_with_own_key]}, "headers": {"Connection": "close"}}
        try:
            client = _client(openai.AsyncOpenAI, openai.DefaultAsyncHttpxClient, access, **options)
            return _returned(await self._function(task, client))
        except (Exception, SystemExit) as error:
            return Ending(failure=f"the agent raised {describe_failure(error)}")


_episode_key = ContextVar[str]("episode_key")


async def _with_own_key(request: Any) -> None:
    if key := _episode_key.get(None):
        request.headers["Authorization"] = f"Bearer {key}"


def _client(kind: Any, transport: Any, access: Access, **options: Any) -> Any:
    # Loopback needs neither a proxy nor certificates, which would be read again for each episode.
    direct = transport(trust_env=False, verify=False, **options)
    return kind(
        base_url=access.base_url,
        api_key=access.key,
        timeout=None,
        max_retries=0,
        http_client=direct,
    )


def _returned(value: Any) -> Ending:
    if inspect.iscoroutine(value):
        value.close()
        return Ending(failure="the agent returned a coroutine. Define it with `async def`.")
    if isinstance(value, Score):
        return _with_reward(value)
    return Ending(None if value is None else as_result(value, sys.maxsize))


def _with_reward(reward: Any) -> Ending:
    if reward is None or (isinstance(reward, int | float) and not abs(reward) > 1e100):
        return Ending(reward=reward)
    return Ending(failure=f"the agent reported the reward {excerpt(reward)}, not a finite number.")


async def _ends_in_time(
    running: asyncio.Future[Any], is_over: Callable[[], bool], patience: Callable[[], float]
) -> bool:
    while not (running.done() or is_over() or patience() <= 0):
        await asyncio.wait([running], timeout=_POLL_SECONDS)
    return running.done()


class CommandAgent(Agent):
    setting = "env.command"
    how_to_call = "Have it send its requests to OPENAI_BASE_URL, with OPENAI_API_KEY."

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        program, *self._arguments = config.env.command or [""]
        self._program, self._data = find_program(program), config.data
        self.columns: Sequence[str] = ()  # those that it is shown
        for each in self._arguments:
            if PROMPT in each and not _HOLDS_ONLY_THE_PROMPT.fullmatch(each):
                raise InputError(
                    f"{excerpt(each)} puts the prompt into other text, where it may run as code.",
                    'Make "{prompt}" an argument of its own, or write "--name={prompt}".',
                )

    def withhold_answers(self, tasks: Sequence[Task]) -> list[str]:
        """Returns the columns that it will not be shown."""
        self.columns = columns_to_show(tasks, self._data)
        every = dict.fromkeys(name for task in tasks for name in task.info)
        return [str(name) for name in every if name not in self.columns]

    async def run(
        self, task: Task, access: Access, is_over: Callable[[], bool], patience: Callable[[], float]
    ) -> Ending:
        info = {name: cell for name, cell in task.info.items() if name in self.columns}
        shown = {"question": task.question, "prompt": task.prompt, "info": info, "seed": task.seed}
        # Files, as a pipe would fill up, or be held open by whatever the agent has started.
        with _temporary() as given, _temporary() as output, _temporary() as errors:
            given.write(as_result(shown, sys.maxsize).encode(errors="replace") + b"\n")
            given.seek(0)
            try:
                process = await asyncio.create_subprocess_exec(
                    self._program,
                    *(each.replace(PROMPT, task.question) for each in self._arguments),
                    stdin=given,
                    stdout=output,
                    stderr=errors,
                    env=_variables(access),
                    start_new_session=True,
                )
            except (OSError, ValueError) as error:
                fix = "A very long prompt, or one with a NUL, has to come from standard input."
                return Ending(failure=f"the agent could not start: {describe(error)}. {fix}")
            started = set[psutil.Process]()
            watching = asyncio.create_task(_note_descendants(process.pid, started))
            try:
                if not await _ends_in_time(asyncio.create_task(process.wait()), is_over, patience):
                    return self._hung()
            finally:
                watching.cancel()
                _end_processes(process.pid, started, access)
            if status := process.returncode:
                said = " ".join(_last_lines(errors)[-4:])[-600:].replace(access.key, "[key]")
                return Ending(failure=f"the agent ended with status {status}. {said}".strip())
            with suppress(ValueError, RecursionError, LookupError, TypeError):
                line = _last_lines(output)[-1]
                return replace(_with_reward(json.loads(line)["reward"]), printed=line)
            return Ending()


def _temporary() -> IO[bytes]:
    return tempfile.TemporaryFile()


def _variables(access: Access) -> dict[str, str]:
    """The user's own, without their OpenAI account, under whatever name its key is kept."""
    key = os.environ.get("OPENAI_API_KEY", "")
    is_real = len(key) >= _SHORTEST_KEY  # and no placeholder such as "none"
    kept = {
        name: value
        for name, value in os.environ.items()
        if not (is_real and key in value)
        and not re.match(r"OPENAI_\w*(KEY|ORG|PROJECT|HEADERS|SECRET)", name)
    }
    unproxied = ",".join(filter(None, [kept.get("no_proxy") or kept.get("NO_PROXY"), "127.0.0.1"]))
    return {
        **kept,
        **NO_TRACES,
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), access.base_url),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), unproxied),
        "OPENAI_API_KEY": access.key,
    }


async def _note_descendants(leader: int, started: set[psutil.Process]) -> None:
    with suppress(psutil.Error):
        while True:
            await asyncio.sleep(1)
            started.update(psutil.Process(leader).children(recursive=True))


def _end_processes(leader: int, started: set[psutil.Process], access: Access) -> None:
    """One that has detached itself from the agent was seen earlier, or has the episode's key."""
    kill_all(leader)
    for process in started:
        with suppress(psutil.Error):
            process.kill()
    kill_marked("OPENAI_API_KEY", access.key)


def _last_lines(file: IO[bytes]) -> list[str]:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
    lines = (line.strip() for line in file.read().decode(errors="replace").split("\n"))
    return [line for line in lines if line.strip("^~")]
