"""Logs a run to Weights & Biases (W&B), which may fail or hang without harming the run.

The W&B client runs in a child process. Some of its waits have no time limit, it hooks the console
and the interpreter's exit, and a failed start keeps hold of the run's id. A process can simply be
killed, and it does not share `wandb.run` with Unsloth. Only starting and finishing wait for it.
"""

import atexit
import json
import logging
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from art_unsloth.children import Child
from art_unsloth.config.schema import Config, WandbSettings
from art_unsloth.types import Message, Rollout

log = logging.getLogger(__name__)

STEP, EVAL_STEP = "step", "eval/step"  # the x-axes of the charts
CONNECT_SECONDS = 15.0  # the client's own limit on reaching the server
UPLOAD_SECONDS = 30.0  # and on its last upload
GRACE_SECONDS = 20.0  # how much longer than those we wait for the client
ORPHAN_SECONDS = 10  # the client's time to close the run after this process is killed
_STILL_LOGGED = "The run folder still gets every metric."
_CLIENT_SETTINGS: dict[str, Any] = {
    "console": "off",
    "save_code": False,
    "disable_git": True,
    "x_disable_meta": True,  # it would describe the child, and may ask a cloud's metadata server
    "x_transaction_log_flush_interval": 1.0,  # so that an offline run is readable while it trains
    "finish_timeout_raises": True,
    "resume": "allow",
}


def settings_to_send(config: Config) -> dict[str, Any]:
    """Free-form options may hold a password, so their values are sent only if the user asks."""
    settings = config.model_dump(mode="json")
    if not config.wandb.log_options:
        for holder in (settings["env"], *(settings["rewards"] or ())):
            holder["options"] = dict.fromkeys(holder["options"], "[not sent]")
    return settings


class WandbLog:
    """`logged_through` is the last step that was logged before a resume, or None for a new run."""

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
        self._child: Child | None = None
        self._warned = False
        self._last = dict.fromkeys((STEP, EVAL_STEP), -1)
        self._resumed_after = -1
        mode: str = settings.mode
        if mode == "auto":
            mode = os.environ.get("WANDB_MODE", "").lower().replace("dryrun", "offline") or mode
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
        if cause:  # only now is the outcome known: a bad project name fails offline too
            self._warn(cause, "Logging offline instead." if self._child else _STILL_LOGGED)

    def log_step(self, step: int, metrics: dict[str, float]) -> None:
        self._log_once(STEP, step, metrics)

    def log_evaluation(self, step: int, metrics: dict[str, float]) -> None:
        self._log_once(EVAL_STEP, step, metrics)

    def log_completions(self, step: int, rollouts: Sequence[Rollout]) -> None:
        if self._child and rollouts and step > self._resumed_after:
            with self._warning_on_failure():
                self._send(_log_table, _table(step, rollouts))

    def alert(self, name: str, text: str) -> None:
        self._send(_alert, name, text)

    def finish(self, summary: dict[str, Any], *, failed: bool) -> None:
        # A resume reads the two axes back from W&B's summary, so they must not be overwritten.
        self._send(_update_summary, {k: v for k, v in summary.items() if k not in self._last})
        child, self._child = self._child, None
        if child is None:
            return
        with closing(child), self._warning_on_failure():
            self._result(_submit(child, _finish, failed), UPLOAD_SECONDS + GRACE_SECONDS)
        unsent = self._offline_folders()
        if self.info["mode"] == "online" and self._warned:
            unsent += ["--include-online", self.info["folder"]]
        if unsent:
            log.info("To upload this run to W&B: %s", shlex.join(["wandb", "sync", *unsent]))

    def _start(self, mode: str, settings: dict, config: dict, through: int | None) -> None:
        self._files.mkdir(parents=True, exist_ok=True)
        env = {k: v for k, v in os.environ.items() if k not in ("WANDB_SERVICE", "WANDB_MODE")}
        with (self._files / "client.log").open("ab") as output:
            child = Child(env | {"WANDB_ERROR_REPORTING": "false"}, output, grace=ORPHAN_SECONDS)
        try:
            started = _submit(child, _init, mode, settings, config)
            self.info, on_server = self._result(started, CONNECT_SECONDS + GRACE_SECONDS)
        except BaseException:
            child.close()
            raise
        self._child = child
        if through is not None:
            # The server knows best which rows a killed process lost, but has not seen offline ones.
            trusts_server = on_server and not self._offline_folders()
            self._last = on_server if trusts_server else dict.fromkeys(self._last, through)
        self._resumed_after = self._last[STEP]
        log.info("W&B: %s", self.info["url"] or f"logging offline to {self.info['folder']}")

    def _log_once(self, axis: str, step: int, metrics: dict[str, float]) -> None:
        if step > self._last[axis]:
            self._last[axis] = step
            self._send(_log_row, axis, {**metrics, axis: step})

    def _send(self, function: Callable[..., None], *arguments: Any) -> None:
        """Queue a call in the child, without waiting for it. A failure only gives a warning."""

        def report(call: Future[Any]) -> None:
            with self._warning_on_failure():
                self._result(call, 0)

        if self._child:
            with self._warning_on_failure():
                _submit(self._child, function, *arguments).add_done_callback(report)

    def _result(self, call: Future[Any], seconds: float) -> Any:
        try:
            result, warnings = call.result(seconds)
        except TimeoutError:
            raise TimeoutError(f"its client gave no answer in {seconds:.0f} s") from None
        for warning in warnings:
            self._warn(warning)
        return result

    def _offline_folders(self) -> list[str]:
        return sorted(str(path) for path in self._files.glob("offline-run-*"))

    @contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._warn(str(error))

    def _warn(self, cause: str, outcome: str = _STILL_LOGGED) -> None:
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


def _submit(child: Child, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """The arguments travel as JSON, so that a tensor among them does not load torch over there."""
    text = json.dumps(arguments, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
    return child.submit(_call, function, text)


# Everything below runs in the child process.

_client = SimpleNamespace(run=None, charted=set(), warnings=[])


def _call(function: Callable[..., Any], arguments: str) -> tuple[Any, list[str]]:
    """The function's result, and what the client has warned of since the last call."""
    result = function(*json.loads(arguments))
    warnings, _client.warnings = _client.warnings, []
    return result, warnings


def _init(mode: str, run_settings: dict, config: dict) -> tuple[dict[str, Any], dict[str, int]]:
    """Returns what run.json records, and for a resumed run the server's last step on each axis."""
    import wandb

    # After `wandb offline` the client finds no login, unless it is told to be online.
    forced: dict[str, Any] = {"mode": "online"} if mode == "online" else {}
    # The viewer is disabled, because logging in would otherwise ask the server.
    session = wandb.setup(wandb.Settings(x_disable_viewer=True, **forced))
    wants_online = session.settings.mode == "online" if mode == "auto" else mode != "offline"
    is_online = wants_online and wandb.login(prompt=False, verify=False)
    if wants_online and not is_online and mode != "auto":
        _client.warnings.append("you are not logged in (run `wandb login`), so it logs offline")
    settings = wandb.Settings(
        **run_settings,
        mode="online" if is_online else "offline",
        stop_fn=lambda: _client.warnings.append("the run was stopped on its web page"),
    )

    def on_warning(text: str) -> None:  # the client raises nothing when it gives up uploading
        print(text, file=sys.stderr)
        if "Fatal error" in text:
            _client.warnings.append("the server stopped accepting this run's rows")

    listener: Any = SimpleNamespace(warning=on_warning)
    wandb.termsetup(wandb.Settings(show_warnings=False), listener)
    run = _client.run = wandb.init(settings=settings, config=config)
    atexit.register(wandb.teardown, exit_code=1)  # we only exit by ourselves if the trainer died
    info: dict[str, Any] = {"mode": settings.mode, "id": run.id, "project": run.project}
    info |= {"entity": run.entity or None, "folder": run.settings.sync_dir}
    axes = (STEP, EVAL_STEP) if run.resumed and is_online else ()
    on_server = {axis: run.summary.get(axis, -1) for axis in axes}
    return {**info, "url": run.url if is_online else None}, on_server


def _log_row(axis: str, row: dict[str, float]) -> None:
    # Each key is defined by name, because "*" would also match the keys of the other axis.
    for key in row.keys() - _client.charted - {axis}:
        _client.run.define_metric(key, step_metric=axis, step_sync=False)
        _client.charted.add(key)
    _client.run.log(row)


def _log_table(table: dict[str, Any]) -> None:
    import wandb

    _client.run.log({"completions": wandb.Table(**table, allow_mixed_types=True)})


def _alert(name: str, text: str) -> None:
    _client.run.summary[f"alarms/{name}"] = text  # an offline run shows no alerts
    _client.run.alert(name[:64], text[:4000], level="WARN")


def _update_summary(summary: dict[str, Any]) -> None:
    _client.run.summary.update(summary)


def _finish(failed: bool) -> None:
    _client.run.finish(exit_code=int(failed))
