"""The tools of MCP servers, from the usual `mcpServers` file."""

import asyncio
import json
import os
import re
import secrets
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Collection
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from art_unsloth.children import find_program, kill_marked
from art_unsloth.envs.tools import Tool
from art_unsloth.errors import InputError, describe, suggest
from art_unsloth.text_files import read_text
from art_unsloth.threads import event_loop, settle, together

_PLACEHOLDER = re.compile(r"\$?\{scratch\}|\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
_MOST_BYTES = 2**20
_MARK = "ART_UNSLOTH_MCP_SERVER"


class McpToolError(Exception):
    """The server says that the call has failed."""


class _Entry(BaseModel, coerce_numbers_to_str=True):
    """Keys that only other clients know are ignored."""

    type: Literal["stdio", "http", "streamable-http", "streamableHttp", "streamable_http"] = "stdio"
    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str = "."
    url: str = Field(default="", validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: dict[str, str] = {}
    shared: bool = False
    template: str | None = None  # a folder that is copied into the scratch folder
    included: list[str] | None = Field(default=None, validation_alias="includeTools")
    excluded: list[str] = Field([], validation_alias=AliasChoices("disabledTools", "excludeTools"))

    def has_on(self, tool: str) -> bool:
        return tool not in self.excluded and (self.included is None or tool in self.included)


@dataclass(frozen=True)
class _Server:
    name: str
    entry: _Entry
    home: Path  # of the file

    def fill(self, scratch: Path) -> None:
        if self.entry.template:
            source = self.home / self.entry.template
            shutil.copytree(source, scratch, dirs_exist_ok=True, ignore_dangling_symlinks=True)

    async def transport(self, scratch: Path, log: Any, cleanup: AsyncExitStack) -> Any:
        from mcp.client.stdio import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import create_mcp_http_client, streamable_http_client

        project = self.home.parent if self.home.name in (".vscode", ".cursor") else self.home
        known = {"workspaceFolder": str(project), "userHome": str(Path.home()), **os.environ}

        def value_of(found: re.Match[str]) -> str:
            if (value := known.get(found[1], found[2]) if found[1] else str(scratch)) is None:
                raise LookupError(f"the environment variable {found[1]} is not set")
            return value

        def filled(text: str) -> str:
            return _PLACEHOLDER.sub(value_of, text)

        entry = self.entry
        if entry.url:
            http = create_mcp_http_client({name: filled(x) for name, x in entry.headers.items()})
            await cleanup.enter_async_context(http)
            return streamable_http_client(filled(entry.url), http_client=http)
        command, mark = filled(entry.command), secrets.token_hex(8)
        cleanup.callback(kill_marked, _MARK, mark)  # the client leaves what a server has started
        parameters = StdioServerParameters(
            command=find_program(str(self.home / command) if os.sep in command else command),
            args=[self._located(filled(each)) for each in entry.args],
            env={name: filled(value) for name, value in entry.env.items()} | {_MARK: mark},
            cwd=self.home / filled(entry.cwd),
        )
        return stdio_client(parameters, log)

    def _located(self, argument: str) -> str:
        """A file beside mcp.json is also found by a server that runs in the scratch folder."""
        is_moved = self.entry.cwd != "." and os.path.isfile(self.home / argument)  # noqa: PTH113
        return str(self.home / argument) if is_moved else argument


class _Connection:
    """The client has to be opened and closed by one task, so it lives in a task of its own."""

    def __init__(self, server: _Server, scratch: Path | None) -> None:
        """Without a scratch folder, it makes its own."""
        self._opened = asyncio.get_running_loop().create_future()
        self._closing = asyncio.Event()
        self._task = asyncio.create_task(self._hold(server, scratch))

    @property
    def has_ended(self) -> bool:
        return self._task.done()

    async def client(self) -> Any:
        if isinstance(client := await asyncio.shield(self._opened), Exception):
            raise client
        return client

    async def close(self) -> None:
        self._closing.set()
        if not self._opened.done():
            self._task.cancel()
        await asyncio.wait([self._task])

    async def _hold(self, server: _Server, scratch: Path | None) -> None:
        from mcp import Client

        with tempfile.TemporaryFile("w+", errors="replace") as log:
            try:
                async with AsyncExitStack() as cleanup:
                    if scratch is None:
                        server.fill(scratch := Path(cleanup.enter_context(_scratch_folder())))
                    transport = await server.transport(scratch, log, cleanup)
                    self._opened.set_result(await cleanup.enter_async_context(Client(transport)))
                    await self._closing.wait()
            except Exception as error:
                log.seek(0)
                said = " ".join(log.read().split("\n")[-3:]).strip()[-400:]
                cause = f"The MCP server {server.name!r} cannot be used: {_innermost(error)} {said}"
                with suppress(asyncio.InvalidStateError):  # it failed later, which its calls show
                    fix = "Check its entry in the file, and try it in another MCP client."
                    self._opened.set_result(InputError(cause.strip(), fix))


def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="art-scratch-", ignore_cleanup_errors=True)


def _innermost(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error.problems[0].cause if isinstance(error, InputError) else describe(error)


class McpServers:
    """A run's servers, and the tools that the model is offered."""

    def __init__(self, file: Path, named: Collection[str], timeout: float) -> None:
        """`named` are offered even if they do not declare themselves read-only."""
        self.servers = _read(file)
        self.shared: dict[str, _Connection] = {}
        weakref.finalize(self, _close_soon, self.shared)
        listed = settle(together(_list_tools(server, timeout) for server in self.servers))
        found = [(server, x) for server, own in zip(self.servers, listed, strict=True) for x in own]
        counts = Counter(tool.name for _, tool in found)
        self.tools: list[Tool] = []
        self.withheld: list[str] = []
        self.sources: dict[str, tuple[_Server, str]] = {}
        for server, tool in found:
            prefix = re.sub(r"\W", "_", server.name) + "_" if counts[tool.name] > 1 else ""
            is_read_only = tool.annotations and tool.annotations.read_only_hint
            if not ((name := prefix + tool.name) in named or is_read_only):
                self.withheld.append(name)
                continue
            schema = {
                "name": name,
                "description": tool.description,
                "parameters": tool.input_schema,
            }
            self.tools.append(Tool.of((_unbound, schema)))
            self.sources[name] = server, tool.name
        if unknown := [name for name in named if name not in self.sources]:
            cause = f"There is no built-in tool and no MCP tool called {unknown[0]!r}."
            fix = suggest(unknown[0], [*self.sources, *self.withheld])
            raise InputError(cause, fix, "env.tools")
        if not self.tools:
            raise InputError(
                "None of the servers' tools declares itself read-only, so none is offered.",
                "Training calls tools thousands of times at random. Name those that are safe for "
                f"that in env.tools. The servers have: {', '.join(self.withheld) or 'none'}.",
            )


def _unbound() -> None:
    """Each episode calls a tool through its own McpEpisode."""


def _close_soon(connections: dict[str, _Connection]) -> None:
    for connection in connections.values():
        asyncio.run_coroutine_threadsafe(connection.close(), event_loop()[0])


def _read(file: Path) -> list[_Server]:
    fix = 'Write it as {"mcpServers": {"NAME": {"command": ..., "args": [...]}}}, or with a "url".'
    try:
        content = json.loads(read_text(file, max_bytes=_MOST_BYTES))
        entries = (content.get("mcpServers") or content["servers"]).items()
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not JSON: {error}.", fix) from error
    except (AttributeError, KeyError) as error:
        raise InputError(f"{file} names no servers under mcpServers.", fix) from error
    servers = []
    for name, given in entries:
        if isinstance(given, dict) and (
            given.get("disabled") is True or given.get("enabled") is False
        ):
            continue
        if "${input:" in json.dumps(given):
            cause = f"The server {name!r} asks an editor for a value, with ${{input:...}}."
            raise InputError(cause, "Put the value into a variable, and write ${VARIABLE}.")
        try:
            entry = _Entry.model_validate(given)
        except ValidationError as errors:
            why = ": ".join([*map(str, (first := errors.errors()[0])["loc"]), first["msg"]])
            raise InputError(f"The server {name!r} in {file} is wrong ({why}).", fix) from None
        if bool(entry.command) == bool(entry.url):
            raise InputError(f"The server {name!r} needs either a command or a url.", fix)
        if entry.template and (file.parent / entry.template / ".git").is_file():
            raise InputError(
                f"{entry.template} is a git worktree or submodule, so a copy of it would still "
                "write to your real repository.",
                "Make the template with `git clone`.",
            )
        servers.append(_Server(name, entry, file.parent))
    return servers


async def _list_tools(server: _Server, timeout: float) -> list[Any]:
    connection = _Connection(server, None)
    try:
        async with asyncio.timeout(timeout):
            client = await connection.client()
            tools = [*(page := await client.list_tools()).tools]
            while page.next_cursor:
                tools += (page := await client.list_tools(cursor=page.next_cursor)).tools
            return [tool for tool in tools if server.entry.has_on(tool.name)]
    except InputError:
        raise
    except Exception as error:
        cause = f"The MCP server {server.name!r} does not list its tools: {_innermost(error)}"
        raise InputError(cause, "Try it in another MCP client, or raise env.timeout.") from error
    finally:
        await connection.close()


class McpEpisode:
    """One episode's servers and scratch folder. A server starts when it is first called."""

    def __init__(self, servers: McpServers) -> None:
        self._servers, self._own = servers, dict[str, _Connection]()
        self._folder = _scratch_folder()
        self.scratch = Path(self._folder.name)

    def fill_scratch(self) -> None:
        for server in self._servers.servers:
            if not server.entry.shared:
                server.fill(self.scratch)

    async def connected(self, tool: Tool) -> Tool:
        """The tool as this episode calls it. One that is not a server's is returned as it is."""
        if tool.function is not _unbound:
            return tool
        server, name = self._servers.sources[tool.name]
        held = self._servers.shared if server.entry.shared else self._own
        if server.name not in held or held[server.name].has_ended:
            held[server.name] = _Connection(server, None if server.entry.shared else self.scratch)
        client = await (connection := held[server.name]).client()

        async def call(**arguments: Any) -> Any:
            from mcp import ConnectionClosedError

            try:
                result = await client.call_tool(name, arguments)
            except ConnectionClosedError:
                await connection.close()  # so that the next call starts the server again
                raise
            text = "\n".join(map(_text_of, result.content))
            if result.is_error:
                raise McpToolError(text)
            return text or result.structured_content or ""

        return replace(tool, function=call)

    async def close(self) -> None:
        try:
            await together(connection.close() for connection in self._own.values())
        finally:
            self._folder.cleanup()


def _text_of(block: Any) -> str:
    text = getattr(getattr(block, "resource", block), "text", None)
    return f"[{block.type}, which the model cannot read]" if text is None else text
