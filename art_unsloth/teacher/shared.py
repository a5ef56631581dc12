"""One teacher for all the wrappers that have the same model settings.

Inside a process they share a `Teacher`. Several processes, such as a vector environment's workers,
share one loaded model: the first to ask starts a host process, which serves it on a socket in a
private folder. The host ends when its last client leaves or dies, whichever of them started it.
"""

import asyncio
import functools
import hashlib
import json
import math
import os
import signal
import socket
import stat
import sys
import tempfile
import threading
import warnings
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path
from typing import Any

from filelock import FileLock

from art_unsloth.children import Child, ChildError
from art_unsloth.errors import InputError, RunError
from art_unsloth.rewards.judge import (
    ChatModel,
    Endpoint,
    Judge,
    LocalChat,
    ModelReply,
    NoReplyError,
    number_between,
)
from art_unsloth.teacher.config import LLMRewardConfig, judge_settings, model_fields, require_model
from art_unsloth.teacher.llama_server import LlamaServer, llama_server
from art_unsloth.threads import Worker, settle
from art_unsloth.types import Message

_STATES_TO_WARN = 20
_ANSWERS_IN_A_SMALL_GAME = 50  # a small game may have fewer states than that
_FOREVER = 1e9  # seconds
_teachers: "weakref.WeakValueDictionary[str, Teacher]" = weakref.WeakValueDictionary()
_teachers_lock = threading.Lock()


def read_score(verdict: Mapping[str, Any]) -> float:
    return number_between(verdict.get("score"), -1, 1)


def _checked(verdict: dict[str, Any]) -> dict[str, Any]:
    read_score(verdict)
    return verdict


class Teacher:
    """Get one with `join`, and call `leave` once for each `join`."""

    def __init__(self, fields: dict[str, Any]) -> None:
        require_model(cfg := LLMRewardConfig(**fields))
        model = _endpoint(cfg) if cfg.backend == "openai" else HostedModel(fields)
        self._judge, owner = Judge(model), os.getpid()
        self._users = self._answers = self._failures = 0
        self._states, self._scores = set[str](), set[float]()

        def close() -> None:
            if os.getpid() == owner:  # a forked copy must not end its parent's connection
                model.close()

        self._close = close
        weakref.finalize(self, close)  # this also runs at exit

    @classmethod
    def join(cls, cfg: LLMRewardConfig) -> "Teacher":
        fields = model_fields(cfg)
        key = json.dumps([os.getpid(), fields], default=float)
        with _teachers_lock:
            teacher = _teachers[key] = _teachers.get(key) or cls(fields)
            teacher._users += 1
        return teacher

    def leave(self) -> None:
        with _teachers_lock:
            self._users -= 1
            if not self._users:
                self._close()

    def ask(
        self, messages: list[Message], schema: dict[str, Any], state: str, max_failures: int
    ) -> dict[str, Any] | None:
        """Returns None for an unusable reply, and raises after `max_failures` of them in a row."""
        try:
            verdict = settle(self._judge.ask(messages, schema, _checked))
        except NoReplyError as error:
            self._failures += 1
            if 0 < max_failures <= self._failures:
                cause = f"The teacher failed {self._failures} times in a row: {error}"
                fix = "Check the model, its address and n_ctx. To never stop, set max_failures=0."
                raise RunError(cause, fix) from None
            return None
        self._failures = 0  # unlike the judge's own count, a cached answer resets this one too
        if len(self._scores) < 2:
            self._warn_if_constant(state, read_score(verdict))
        return verdict

    def _warn_if_constant(self, state: str, score: float) -> None:
        self._answers += 1
        self._states.add(state)
        self._scores.add(score)
        least = 2 if self._answers >= _ANSWERS_IN_A_SMALL_GAME else _STATES_TO_WARN
        if len(self._scores) == 1 and len(self._states) >= least:
            self._scores.add(math.nan)  # so that it warns only once
            warnings.warn(
                f"The teacher gave {len(self._states)} different states the same score, "
                f"{score:g}. That teaches nothing about them, and only pays for longer or shorter "
                "episodes. Try a larger model, or a clearer goal or description.",
                stacklevel=5,
            )


def _endpoint(cfg: LLMRewardConfig) -> Endpoint:
    try:
        return Endpoint(judge_settings(cfg, str(cfg.model), cfg.base_url), cfg.top_p)
    except InputError as error:
        [fault] = error.problems
        raise InputError(fault.cause, fault.fix, str(fault.key).removeprefix("judge.")) from None


class HostedModel:
    """A client of the host. They exchange JSON, not pickles, so a message cannot run code."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields, self._lock = json.dumps(fields, default=float), threading.RLock()
        self._connection: Connection | None = None

    async def complete(self, messages: list[Message], schema: dict[str, Any]) -> ModelReply:
        answer = await asyncio.to_thread(self._exchange, [messages, schema])
        if "fatal" in answer:
            raise InputError(*answer["fatal"])
        if "error" in answer:
            raise NoReplyError(answer["error"])
        return ModelReply(json.dumps(answer["verdict"]))

    def close(self) -> None:
        """The host hangs up on an empty request. If it has no other client, it ends first."""
        if self._connection and self._lock.acquire(blocking=False):  # Ctrl-C may leave it locked
            try:
                self._exchange([])
            finally:
                self._lock.release()

    def _exchange(self, request: list[Any]) -> dict[str, Any]:
        with self._lock:
            connection = self._connection = self._connection or _connect(self._fields)
            try:
                connection.send_bytes(json.dumps(request).encode())
                return json.loads(connection.recv_bytes())
            except (EOFError, OSError):
                self._connection = None  # the next question starts another host
                connection.close()
                return {"error": "the teacher's process has ended"}


def _connect(fields: str) -> Connection:
    name = hashlib.sha256(f"{sys.executable}{__file__}{fields}".encode()).hexdigest()[:16]
    address = _private_folder() / name
    with FileLock(f"{address}.lock"):
        # A host that is ending may still take a connection, so wait for its greeting.
        with suppress(EOFError, OSError):
            (connection := Client(str(address))).recv_bytes()
            return connection
        address.unlink(missing_ok=True)
        direct = f"127.0.0.1,{os.environ.get('no_proxy', '')}"
        host = Child(os.environ | {"no_proxy": direct, "NO_PROXY": direct}, grace=_FOREVER)
        try:
            host.call(_listen, str(address))
            connection = Client(str(address))  # before it serves, so that it never has no client
            host.submit(_serve, fields).add_done_callback(lambda _: host.close())
            connection.recv_bytes()
        except (ChildError, EOFError, OSError) as error:
            host.close()
            cause = f"The teacher's process did not start: {error}"
            raise InputError(cause, "Read any message that it printed above.") from error
        return connection


def _private_folder() -> Path:
    folder = Path(tempfile.gettempdir(), f"art-unsloth-{os.getuid()}")
    if len(str(folder)) > 80:  # a socket's path has room for about 100 characters
        folder = Path("/tmp", folder.name)
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
        raise InputError(f"{folder} is not your private folder.", "Remove it, or set TMPDIR.")
    return folder


@functools.cache
def _listener() -> socket.socket:
    """This function, and all that follows it, runs in the host."""
    return socket.socket(socket.AF_UNIX)


def _listen(address: str) -> None:
    _listener().bind(address)
    _listener().listen(128)


def _serve(fields: str) -> None:
    """Another thread answers, so that a client's death is noticed during a long call too."""
    host, worker = _Host(LLMRewardConfig(**json.loads(fields))), Worker()
    clients: list[Any] = []
    while True:
        for ready in wait([_listener(), *clients]):
            if ready is _listener():
                clients.append(Connection(_listener().accept()[0].detach()))
                with suppress(OSError):
                    clients[-1].send_bytes(b"hello")
                continue
            assert isinstance(ready, Connection)
            with suppress(EOFError, OSError):
                if request := json.loads(ready.recv_bytes()):
                    worker.submit(functools.partial(host.answer, ready, *request))
                    continue
            clients.remove(ready)
            if not clients:
                host.cleanup.close()
                os.killpg(0, signal.SIGKILL)  # with a llama-server that is still starting
            ready.close()


class _Host:
    def __init__(self, cfg: LLMRewardConfig) -> None:
        self._cfg, self.cleanup = cfg, ExitStack()
        self._judge: Judge | None = None
        self._server: LlamaServer | None = None

    def answer(self, client: Connection, messages: list[Message], schema: dict[str, Any]) -> None:
        try:
            if self._server and not self._server.is_running():  # memory may have run out
                self.cleanup.close()
                self._judge = self._server = None
            self._judge = self._judge or Judge(self._load())
            answer = {"verdict": settle(self._judge.ask(messages, schema, _checked))}
        except InputError as error:
            answer = {"fatal": [error.problems[0].cause, error.problems[0].fix]}
        except Exception as error:
            answer = {"error": str(error) if isinstance(error, NoReplyError) else repr(error)}
        client.send_bytes(json.dumps(answer).encode())

    def _load(self) -> ChatModel:
        cfg = self._cfg
        if cfg.backend == "qwen2_5_vl":
            settings = judge_settings(cfg, str(cfg.vlm_model_dir))
            model = LocalChat(settings, "vision", temperature=cfg.temperature, top_p=cfg.top_p)
            self.cleanup.callback(model.close)
            return model
        threads = min(cfg.n_threads, os.cpu_count() or 1)  # more than the cores is far slower
        layers = 999 if cfg.n_gpu_layers < 0 else cfg.n_gpu_layers
        options = ("-c", cfg.n_ctx, "-t", threads, "-ngl", layers, "--parallel", 1)
        self._server = self.cleanup.enter_context(llama_server(Path(cfg.model_path), options))
        settings = judge_settings(cfg, "teacher", f"{self._server.url}/v1")
        return Endpoint(settings, cfg.top_p, self._server.key)
