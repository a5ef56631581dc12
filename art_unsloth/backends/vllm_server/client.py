"""Talking to a vLLM server: many HTTP calls at once, and adapters through a shared folder."""

import asyncio
import functools
import os
import re
import secrets
import shutil
import ssl
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
from anyio.from_thread import start_blocking_portal

from art_unsloth.backends.vllm_server.server_process import KEY_VARIABLE
from art_unsloth.config.training_schema import GrpoSettings
from art_unsloth.errors import InputError, describe

Body = dict[str, Any]
_Result = TypeVar("_Result")

_MOST_IN_FLIGHT = 256  # as many as vLLM decodes at once by default
_QUICK_SECONDS = 10.0  # for what a server answers without its engine
_LONGEST_ANSWER_SECONDS = 3600.0  # an engine can hang while /health still answers
_POLL_SECONDS = 0.01
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class OutageError(Exception):
    """The server failed in a way that may pass, so a retry makes sense."""


@dataclass(frozen=True)
class HttpReply:
    status: int
    body: Body  # empty unless it is a JSON object
    complaint: str  # the error message, which is empty on success

    @property
    def is_transient_failure(self) -> bool:
        busy = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
        return self.status in busy or self.status >= HTTPStatus.INTERNAL_SERVER_ERROR


@dataclass(frozen=True)
class Client:
    url: str  # without /v1
    key: str = field(repr=False)
    quick_seconds: float = _QUICK_SECONDS

    @classmethod
    def of(cls, base_url: str, timeout: float, key: str | None = None) -> "Client":
        key = key or os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            fix = "Export the server's key again."
            raise InputError(f"{KEY_VARIABLE} holds characters that HTTP cannot carry.", fix)
        return cls(base_url.rstrip("/").removesuffix("/v1"), key, min(timeout, _QUICK_SECONDS))

    def ask(self, path: str, body: Body | None = None) -> HttpReply:
        """A call that the server answers at once. It is a GET unless there is a body."""
        return self._run(lambda http: self._send(http, path, body, self.quick_seconds))

    def post(self, path: str, body: Body) -> HttpReply:
        answers, bodies = list[HttpReply](), iter([{0: body}])
        self.post_each(path, lambda: next(bodies, {}), lambda _, answer: answers.append(answer))
        return answers[0]

    def post_each(
        self,
        path: str,
        more: Callable[[], Mapping[int, Body]],
        take: Callable[[int, HttpReply], None],
    ) -> None:
        """Keep posting the bodies that `more` returns, and hand each reply to `take`.

        It waits for as long as the server is healthy. Any failure cancels the other requests.
        """

        async def post_all(http: httpx.AsyncClient) -> None:
            slots = asyncio.Semaphore(_MOST_IN_FLIGHT)

            async def post_one(index: int, body: Body) -> None:
                async with slots:
                    answer = await self._send(http, path, body, _LONGEST_ANSWER_SECONDS)
                take(index, answer)

            try:
                async with asyncio.TaskGroup() as group:
                    waiting, checked = set[asyncio.Task[None]](), time.monotonic()
                    while (new := more()) or waiting:
                        waiting |= {group.create_task(post_one(*each)) for each in new.items()}
                        waiting = (await asyncio.wait(waiting, timeout=_POLL_SECONDS))[1]
                        if waiting and time.monotonic() - checked > self.quick_seconds:
                            await self._require_health(http)
                            checked = time.monotonic()
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

        self._run(post_all)

    async def _require_health(self, http: httpx.AsyncClient) -> None:
        answer = await self._send(http, "/health", None, self.quick_seconds)
        if answer.is_transient_failure:  # a proxy that does not pass /health on says nothing
            raise OutageError(answer.complaint)

    def _run(self, work: Callable[[httpx.AsyncClient], Awaitable[_Result]]) -> _Result:
        """Runs on a thread of its own, as a notebook's thread already has an event loop.

        Ctrl-C closes the connections, which makes vLLM drop their requests.
        """

        async def connected() -> _Result:
            async with httpx.AsyncClient(
                base_url=self.url,
                headers={"Authorization": f"Bearer {self.key}"} if self.key else None,
                # httpx looks through every idle connection for each request.
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
                verify=_certificates(),
                trust_env=urlsplit(self.url).hostname not in _LOOPBACK,  # no proxy for this machine
            ) as http:
                return await work(http)

        with start_blocking_portal() as portal:
            return portal.call(connected)

    async def _send(
        self, http: httpx.AsyncClient, path: str, body: Body | None, seconds: float
    ) -> HttpReply:
        timeout = httpx.Timeout(seconds, connect=self.quick_seconds)
        try:
            method = "GET" if body is None else "POST"
            response = await http.request(method, path, json=body, timeout=timeout)
        except httpx.RequestError as error:
            raise OutageError(describe(error)) from None
        try:
            parsed = response.json()
        except ValueError:
            parsed = None
        content = parsed if isinstance(parsed, dict) else {}
        if response.status_code == HTTPStatus.OK:
            return HttpReply(HTTPStatus.OK, content, "")
        failure = content.get("error")
        said = str(failure.get("message") if isinstance(failure, dict) else response.text)
        if self.key:  # the message is logged, so hide the key, but only as a whole word
            said = re.sub(rf"(?<!\w){re.escape(self.key)}(?!\w)", "[key]", said)
        complaint = " ".join(f"status {response.status_code}, {said}".split())
        return HttpReply(response.status_code, content, complaint.rstrip(",.")[:400])


@functools.cache
def _certificates() -> ssl.SSLContext:
    """Cached, as reading the certificates takes longer than a call does."""
    return httpx.create_ssl_context()


@dataclass(frozen=True)
class SharedAdapter:
    """One adapter's folder, as this process and the server see it."""

    name: str
    path: Path
    server_path: str

    @property
    def load_request(self) -> dict[str, str]:
        return {"lora_name": self.name, "lora_path": self.server_path}


@contextmanager
def shared_adapter(grpo: GrpoSettings, scratch: Path) -> Iterator[SharedAdapter]:
    """An empty folder for one adapter, removed afterwards.

    No run may use its name again, because vLLM keys its prefix cache on that name.
    """
    name = f"art-unsloth-{secrets.token_hex(8)}"
    shared = Path(grpo.vllm_adapter_dir or scratch).absolute()
    try:
        (shared / name).mkdir(parents=True)
    except OSError as error:
        cause = f"Adapters cannot be written into {shared}: {error.strerror}."
        fix = "Name a folder that you can write and the server can read."
        raise InputError(cause, fix, "grpo.vllm_adapter_dir") from error
    try:
        theirs = PurePosixPath(grpo.vllm_server_adapter_dir or shared)
        yield SharedAdapter(name, shared / name, str(theirs / name))
    finally:
        shutil.rmtree(shared / name, ignore_errors=True)
