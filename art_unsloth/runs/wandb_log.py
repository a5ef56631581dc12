"""A run's log in Weights & Biases, which can fail or hang without harming the run.

The client lives in a child process (`wandb_child`) and is fed JSON lines. Some of its
waits have no limit, it hooks the console and the interpreter's exit, and a failed start keeps hold
of the run's id. A process can simply be killed, and shares no `wandb.run` with Unsloth.
"""

import json
import logging
import os
import queue
import shlex
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from art_unsloth.config.schema import Config, WandbSettings
from art_unsloth.runs import wandb_child
from art_unsloth.runs.wandb_child import EVAL_STEP, STEP
from art_unsloth.types import Message, Rollout

log = logging.getLogger(__name__)

CONNECT_SECONDS = 15.0  # the client's own limits on waiting for the server...
UPLOAD_SECONDS = 30.0
GRACE_SECONDS = 20.0  # ...and how much longer we wait for the client
ORPHAN_SECONDS = 10  # for the client to close the run, after this process is killed
_GO_ON = "The run folder still gets every metric."
_CLIENT_SETTINGS: dict[str, Any] = {
    "console": "off",
    "save_code": False,
    "disable_git": True,
    "x_disable_meta": True,  # it would describe the child, and may ask a cloud's metadata server
    "x_transaction_log_flush_interval": 1.0,  # a dashboard tails the offline file
    "finish_timeout_raises": True,
    "resume": "allow",
}


def settings_to_send(config: Config) -> dict[str, Any]:
    """Free-form options may hold a password, so their values stay here unless the user asks."""
    settings = config.model_dump(mode="json")
    for holder in (
        () if config.wandb.log_options else (settings["env"], *(settings["rewards"] or ()))
    ):
        holder["options"] = dict.fromkeys(holder["options"], "[not sent]")
    return settings


class WandbLog:
    """`logged_through` is None for a fresh run, else the highest step logged before the resume."""

    def __init__(
        self,
        settings: WandbSettings,
        *,
        folder: Path,
        config: dict[str, Any],
        run_id: str,
        logged_through: int | None,
    ) -> None:
        self.info: dict[str, Any] = {"mode": "disabled"}
        self._files = folder.resolve() / "wandb"
        self._client: _Client | None = None
        self._warned = False
        self._last = dict.fromkeys((STEP, EVAL_STEP), -1)
        self._resumed_after = -1
        mode = (
            os.environ.get("WANDB_MODE", "").lower() if settings.mode == "auto" else settings.mode
        )
        mode = "offline" if mode == "dryrun" else mode or "auto"
        if mode == "disabled":
            return
        run_settings = _CLIENT_SETTINGS | {
            "root_dir": str(self._files.parent),
            "run_id": run_id,
            "project": settings.project,
            "entity": settings.entity,
            "run_name": settings.name or self._files.parent.name,
            "run_tags": settings.tags,
            "init_timeout": CONNECT_SECONDS,
            "finish_timeout": UPLOAD_SECONDS,
            "program": sys.argv[0],
            "x_stats_pid": os.getpid(),
        }
        cause = None
        for attempt in dict.fromkeys([mode, "offline"]):
            try:
                self._start(attempt, run_settings, config, logged_through)
                break
            except Exception as error:
                cause = str(error)
        if cause:  # not sooner: a project name that the client refuses fails offline too
            self._warn(cause, "Logging offline instead." if self._client else _GO_ON)

    def log_step(self, step: int, metrics: dict[str, float]) -> None:
        self._log_row(STEP, step, metrics)

    def log_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        self._log_row(EVAL_STEP, step, metrics)

    def log_completions(self, step: int, rollouts: Sequence[Rollout]) -> None:
        if self._client and rollouts and step > self._resumed_after:
            with self._forgiving():
                self._client.send({"table": _table(step, rollouts)})

    def alert(self, name: str, text: str) -> None:
        if self._client:
            with self._forgiving():
                self._client.send({"alert": name, "text": text})

    def finish(self, summary: dict[str, Any], *, failed: bool) -> None:
        client, self._client = self._client, None
        if client is None:
            return
        # A resume reads the two axes back from the summary.
        summary = {key: value for key, value in summary.items() if key not in self._last}
        with closing(client), self._forgiving():
            client.ask({"summary": summary, "failed": failed}, UPLOAD_SECONDS + GRACE_SECONDS)
        unsent = self._offline_folders()
        if self.info["mode"] == "online" and self._warned:
            unsent += ["--include-online", self.info["folder"]]
        if unsent:
            log.info("To upload this run to W&B: %s", shlex.join(["wandb", "sync", *unsent]))

    def _start(self, mode: str, settings: dict, config: dict, through: int | None) -> None:
        client = _Client(self._files, self._warn)
        try:
            request = {"mode": mode, "settings": settings, "config": config}
            reply = client.ask(request, CONNECT_SECONDS + GRACE_SECONDS)
        except BaseException:
            client.close()
            raise
        self._client, self.info = client, reply["info"]
        if through is not None:
            # The server knows best what a killed process lost, but has not seen offline rows.
            trust_server = reply["server_has"] and not self._offline_folders()
            self._last = reply["server_has"] if trust_server else dict.fromkeys(self._last, through)
        self._resumed_after = self._last[STEP]
        log.info("W&B: %s", self.info["url"] or f"logging offline to {self.info['folder']}")

    def _log_row(self, axis: str, step: int, metrics: dict[str, float]) -> None:
        if self._client and step > self._last[axis]:
            self._last[axis] = step
            with self._forgiving():
                self._client.send({"axis": axis, "row": {**metrics, axis: step}})

    def _offline_folders(self) -> list[str]:
        return sorted(str(path) for path in self._files.glob("offline-run-*"))

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(str(error))

    def _warn(self, cause: str, outcome: str = _GO_ON) -> None:
        level, self._warned = logging.DEBUG if self._warned else logging.WARNING, True
        log.log(level, "W&B failed: %s. %s", cause.rstrip(". \n"), outcome)


def _table(step: int, rollouts: Sequence[Rollout]) -> dict[str, list]:
    names = list(dict.fromkeys(name for rollout in rollouts for name in rollout.scores))
    scores = [f"score/{name}" for name in names]  # a reward may itself be called "total"
    rows = [
        [step, _as_text(r.messages[: r.opening_length]), _as_text(r.completion)]
        + [r.scores.get(name) for name in names]
        + [r.total, r.advantage, r.stop_reason]
        for r in rollouts
    ]
    columns = ["step", "prompt", "completion", *scores, "total", "advantage", "stop_reason"]
    return {"columns": columns, "data": rows}


def _as_text(messages: list[Message]) -> str:
    turns = []
    for message in messages:
        speaker = f"{message['role']}: " if len(messages) > 1 else ""
        calls = [json.dumps(call, default=str) for call in message.get("tool_calls") or []]
        turns.append(speaker + "\n".join(filter(None, [message.get("content"), *calls])))
    return "\n\n".join(turns)


class _Client:
    """The child process. Threads work its pipes, so that only `ask` ever waits."""

    def __init__(self, files: Path, on_warning: Callable[[str], None]) -> None:
        files.mkdir(parents=True, exist_ok=True)
        ignored = ("WANDB_SERVICE", "WANDB_MODE")
        environment = {name: value for name, value in os.environ.items() if name not in ignored}
        with (files / "client.log").open("ab") as chatter:
            self._process = subprocess.Popen(
                [sys.executable, "-P", wandb_child.__file__, str(ORPHAN_SECONDS)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=chatter,
                env={**environment, "WANDB_ERROR_REPORTING": "false", "ART_UNSLOTH_TRAINER": ""},
                start_new_session=True,  # out of Ctrl-C's reach, with no terminal to prompt on
                text=True,
            )
        self._requests: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        threading.Thread(target=self._write, daemon=True).start()
        threading.Thread(target=self._read, args=[on_warning], daemon=True).start()

    def send(self, request: dict[str, Any]) -> None:
        if self._process.poll() is not None:
            raise RuntimeError("its client has stopped")
        self._requests.put(json.dumps(request, default=_plain))

    def ask(self, request: dict[str, Any], seconds: float) -> dict[str, Any]:
        self.send(request)
        try:
            reply = self._replies.get(timeout=seconds)
        except queue.Empty:
            reply = {"error": f"no answer in {seconds:.0f} s"}
        if "error" in reply:
            raise RuntimeError(reply["error"])
        return reply

    def close(self) -> None:
        self._requests.put(None)
        self._process.kill()  # the client's own service process ends with its parent
        self._process.wait()

    def _write(self) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:
            for line in iter(self._requests.get, None):
                print(line, file=pipe, flush=True)

    def _read(self, on_warning: Callable[[str], None]) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe:
            for reply in map(json.loads, pipe):
                if "warning" in reply:
                    on_warning(reply["warning"])
                else:
                    self._replies.put(reply)
        self._replies.put({"error": "its client has stopped"})


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
