"""The process that holds the W&B client. It is run as a script, and imports nothing of ours."""

import json
import os
import select
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

STEP, EVAL_STEP = "step", "eval/step"


def _serve(requests: Iterator[dict[str, Any]], reply: Callable[..., None]) -> None:
    """The child's whole life: start a run, log to it, finish it."""
    import wandb

    start = next(requests)
    mode = start["mode"]
    # After `wandb offline` the client finds no login, unless it is set up to be online.
    asked: dict[str, Any] = {"mode": "online"} if mode == "online" else {}
    # The viewer is off, or logging in would ask the server.
    session = wandb.setup(wandb.Settings(x_disable_viewer=True, **asked))
    if mode == "auto" and session.settings.mode != "online":  # after `wandb offline`
        mode = "offline"
    if mode != "offline" and not wandb.login(prompt=False, verify=False):
        if mode != "auto":
            reply(warning="you are not logged in (run `wandb login`), so it logs offline")
        mode = "offline"
    settings = wandb.Settings(
        **start["settings"],
        mode="offline" if mode == "offline" else "online",
        stop_fn=lambda: reply(warning="the run was stopped on its web page"),
    )

    def overhear(text: str) -> None:  # the client raises nothing when it gives up uploading
        print(text, file=sys.stderr)
        if "Fatal error" in text:
            reply(warning="the server stopped taking this run's rows")

    listener: Any = SimpleNamespace(warning=overhear)
    wandb.termsetup(wandb.Settings(show_warnings=False), listener)
    run = wandb.init(settings=settings, config=start["config"])
    info: dict[str, Any] = {"mode": settings.mode, "id": run.id, "project": run.project}
    info |= {"entity": run.entity or None, "folder": run.settings.sync_dir}
    info["url"] = None if run.offline else run.url
    axes = (STEP, EVAL_STEP) if run.resumed and not run.offline else ()
    reply(info=info, server_has={axis: run.summary.get(axis, -1) for axis in axes})

    charted: set[str] = set()
    for request in requests:
        try:
            if "row" in request:
                # By name, as "*" would also match the evaluation's keys.
                for key in request["row"].keys() - charted - {request["axis"]}:
                    run.define_metric(key, step_metric=request["axis"], step_sync=False)
                    charted.add(key)
                run.log(request["row"])
            elif "alert" in request:  # in the summary too, since an offline run shows no alerts
                run.summary[f"alarms/{request['alert']}"] = request["text"]
                run.alert(request["alert"][:64], request["text"][:4000], level="WARN")
            elif "table" in request:
                run.log({"completions": wandb.Table(**request["table"], allow_mixed_types=True)})
            else:
                run.summary.update(request["summary"])
        except Exception as error:
            reply(warning=str(error))
        if "failed" in request:
            run.finish(exit_code=int(request["failed"]))
            reply()
            return
    run.finish(exit_code=1)  # the trainer was killed


def _limit_life_as_orphan(seconds: int) -> None:
    """Once the trainer is gone, nobody else would end a client that hangs."""
    trainer = select.poll()
    trainer.register(sys.stdin, select.POLLHUP)
    trainer.poll()
    signal.alarm(seconds)


if __name__ == "__main__":
    threading.Thread(target=_limit_life_as_orphan, args=[int(sys.argv[1])], daemon=True).start()
    _reply_pipe = os.dup(1)
    os.dup2(2, 1)  # whatever the client prints stays out of the replies

    def _reply(**fields: Any) -> None:
        with suppress(BrokenPipeError):
            os.write(_reply_pipe, json.dumps(fields).encode() + b"\n")

    try:
        _serve(map(json.loads, sys.stdin), _reply)
    except Exception as error:
        _reply(error=str(error) or type(error).__name__)
        raise
