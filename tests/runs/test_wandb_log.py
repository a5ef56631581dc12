"""WandbLog with the real client: offline, and online against a stand-in on loopback."""

import json
import logging
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from art_unsloth.config.schema import WandbSettings
from art_unsloth.runs import wandb_log
from art_unsloth.types import Rollout, Task
from tests.wandb_server import API_KEY, ENTITY, WandbServer, isolate_wandb

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    logger = logging.getLogger("art_unsloth")  # an earlier test's run may have sent it to stderr
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    with WandbServer() as server:
        isolate_wandb(monkeypatch, tmp_path / "home", server.url)
        yield server


@pytest.fixture
def logged_in(server, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", API_KEY)


@pytest.fixture
def start(tmp_path):
    started = []

    def start(logged_through=None, **settings):
        log = wandb_log.WandbLog(
            WandbSettings(**settings),
            folder=tmp_path / "my run",
            config={"lora": {"r": 8}},
            run_id="abc",
            logged_through=logged_through,
        )
        started.append(log)
        return log

    yield start
    for log in started:
        log.finish({}, failed=True)


def train(log, first, last):
    for step in range(first, last + 1):
        log.log_step(step, {"reward": step / 100})
        if step % 5 == 0:
            log.log_evaluation(step, {"eval/correctness": step / 10})


def column(rows, key):
    return [row[key] for row in rows if key in row]


def run_wandb(*arguments):
    command = [sys.executable, "-m", "wandb", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout


def offline_rewards(log):
    history = json.loads(run_wandb("leet", "history", log.info["folder"], "--keys", "reward"))
    return column(history["rows"], "reward")


def sync_arguments(caplog):
    return shlex.split(caplog.messages[-1].partition(": wandb ")[2])


def warnings(caplog):
    return [record.message for record in caplog.records if record.levelno == logging.WARNING]


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def clients():
    """The client processes that this test started."""
    alive = [each for each in psutil.Process().children() if each.status() != psutil.STATUS_ZOMBIE]
    return [child for child in alive if child.environ().get("NETRC") == os.environ["NETRC"]]


def test_online_run_and_its_resume(start, server, caplog, capfd):
    netrc = f"machine 127.0.0.1:{server.server_port} login user password {API_KEY}"
    Path(os.environ["NETRC"]).write_text(netrc)
    log = start(tags=["small"])
    log.log_evaluation(0, {"eval/correctness": 0.0})
    train(log, 1, 10)
    log.finish({"step": 99}, failed=True)
    run = server.runs["abc"]
    assert run.exit_code == 1

    log = start(logged_through=12)  # the server never got 11 and 12
    train(log, 5, 15)
    log.finish({"eval": {"after": 0.5}}, failed=False)

    assert column(run.history, "step") == list(range(1, 16))
    assert column(run.history, "eval/step") == [0, 5, 10, 15]
    assert not any("step" in row and "eval/step" in row for row in run.history)
    config = json.loads(run.fields["config"])
    charts = config["_wandb"]["value"]["m"]  # "1" is a key, "5" the position of its axis, from 1
    axes = {chart["1"]: charts[chart["5"] - 1]["1"] for chart in charts if "5" in chart}
    assert axes == {"reward": "step", "eval/correctness": "eval/step"}
    assert config["lora"]["value"] == {"r": 8}
    assert (run.fields["displayName"], run.fields["tags"]) == ("my run", ["small"])
    assert (run.exit_code, run.summary["eval"]) == (0, {"after": 0.5})
    assert log.info["url"] == f"{server.url}/{ENTITY}/art-unsloth/runs/abc"
    assert API_KEY not in json.dumps(log.info)
    assert set(run.files) <= {"config.yaml", "requirements.txt", "wandb-summary.json"}
    assert all(path.startswith(("/graphql", "/files/", "/upload/")) for path in server.paths)
    assert not warnings(caplog) and "wandb sync" not in caplog.text
    assert capfd.readouterr() == ("", "")
    assert not clients()


def test_completions_are_a_table_of_text(start, server, logged_in, caplog):
    plain = Rollout.of(Task("6 + 1?"), "007")
    plain.scores, plain.total, plain.advantage = {"total": 1.0, "judge": None}, 1.0, 0.5
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "add"}]}
    with_tool = Rollout.of(Task("é?"), [call, {"role": "tool", "content": "7"}])
    with_tool.scores, with_tool.stop_reason = {"judge": 0.25}, "turn_limit"
    log = start()
    log.log_completions(3, [plain, with_tool])
    log.finish({}, failed=False)

    run = server.runs["abc"]
    table = json.loads(run.files[run.history[0]["completions"]["path"]])
    assert " ".join(table["columns"]) == (
        "step prompt completion score/total score/judge total advantage stop_reason"
    )
    assert table["data"] == [
        [3, "6 + 1?", "007", 1.0, None, 1.0, 0.5, "done"],
        [3, "é?", 'assistant: {"name": "add"}\n\ntool: 7', None, 0.25, 0.0, 0.0, "turn_limit"],
    ]
    assert not warnings(caplog)


def test_logged_out_is_offline_and_the_printed_command_uploads_each_step_once(
    start, server, caplog, monkeypatch
):
    log = start()
    train(log, 1, 10)
    wait_until(lambda: len(offline_rewards(log)) == 10)  # readable while the run lives
    log.finish({}, failed=True)
    log = start(logged_through=10)
    train(log, 5, 15)
    log.finish({}, failed=False)
    assert log.info["mode"] == "offline"
    assert not server.paths and not warnings(caplog)

    monkeypatch.setenv("WANDB_API_KEY", API_KEY)
    run_wandb(*sync_arguments(caplog))
    assert column(server.runs["abc"].history, "step") == list(range(1, 16))
    assert column(server.runs["abc"].history, "eval/step") == [5, 10, 15]


@pytest.mark.parametrize(("mode", "variable"), [("disabled", "online"), ("auto", "Disabled")])
def test_disabled_starts_nothing(start, monkeypatch, tmp_path, mode, variable):
    monkeypatch.setenv("WANDB_MODE", variable)
    log = start(mode=mode)
    train(log, 1, 5)
    log.log_completions(5, [Rollout.of(Task("?"), "!")])
    assert log.info == {"mode": "disabled"}
    assert not clients() and not (tmp_path / "my run").exists()


@pytest.mark.parametrize("fault", ["401", "dead port", "hang", "malformed key", "no key"])
def test_a_failed_start_warns_once_and_logs_offline(
    start, server, logged_in, monkeypatch, caplog, fault
):
    monkeypatch.setattr(wandb_log, "CONNECT_SECONDS", 1.0)
    server.status, server.hangs = 401, fault == "hang"
    if fault.endswith("key"):
        monkeypatch.setenv("WANDB_API_KEY", "short" if fault == "malformed key" else "")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))  # ours, and not listening
        if fault == "dead port":
            monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{unused.getsockname()[1]}")
        log = start(mode="online")
        train(log, 1, 2)
        log.finish({}, failed=False)
    (warning,) = warnings(caplog)
    assert "offline" in warning and API_KEY not in warning
    assert sync_arguments(caplog) == ["sync", log.info["folder"]]
    assert b"reward" in Path(log.info["folder"], "run-abc.wandb").read_bytes()


def test_settings_that_the_client_refuses_promise_no_offline_log(start, caplog):
    assert start(project="me/mine").info == {"mode": "disabled"}
    (warning,) = warnings(caplog)
    assert "Invalid project name" in warning and "offline" not in warning


@pytest.mark.parametrize(("mode", "outcome"), [("auto", "offline"), ("online", "online")])
def test_only_auto_follows_the_wandb_offline_command(start, logged_in, caplog, mode, outcome):
    Path("wandb").mkdir()
    Path("wandb/settings").write_text("[default]\nmode = offline\n")
    assert start(mode=mode).info["mode"] == outcome
    assert not warnings(caplog)


@pytest.mark.parametrize("fault", ["401", "hang"])
def test_rows_that_the_server_missed_can_be_sent_later(
    start, server, logged_in, monkeypatch, caplog, fault
):
    monkeypatch.setattr(wandb_log, "UPLOAD_SECONDS", 1.0)
    monkeypatch.setenv("WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL", "1")
    log = start()
    train(log, 1, 2)
    run = server.runs["abc"]
    wait_until(lambda: len(run.history) == 2)
    assert run.summary["step"] == 2  # a resume relies on the summary keeping up with the rows
    server.status, server.hangs = 401, fault == "hang"
    train(log, 3, 4)
    log.finish({}, failed=False)
    assert len(warnings(caplog)) == 1

    server.status, server.hangs = 200, False
    run_wandb(*sync_arguments(caplog))
    # It sends the first two again, under the row numbers they had before.
    assert {row["_step"]: row["step"] for row in run.history} == {0: 1, 1: 2, 2: 3, 3: 4}


def test_bad_rows_warn_once_and_later_rows_arrive(start, logged_in, server, monkeypatch, caplog):
    monkeypatch.setenv("WANDB_MODE", "offline")
    log = start()
    log.log_step(1, {"": 1.0})  # the client refuses this one
    log.log_step(2, {("not", "text"): 1.0})
    train(log, 3, 3)
    log.finish({}, failed=False)
    assert len(warnings(caplog)) == 1
    assert offline_rewards(log) == [0.03]
    assert not server.paths


def test_a_frozen_client_holds_up_neither_logging_nor_finish(start, monkeypatch, caplog):
    log = start()
    (client,) = clients()
    client.suspend()
    monkeypatch.setattr(wandb_log, "UPLOAD_SECONDS", 0.1)
    monkeypatch.setattr(wandb_log, "GRACE_SECONDS", 0.1)
    log.log_completions(1, [Rollout.of(Task("?"), "more than a pipe holds " * 10**5)])
    log.finish({}, failed=False)
    assert ["no answer" in warning for warning in warnings(caplog)] == [True]
    assert not client.is_running()


TRAINER = """
import pathlib, sys, time
from art_unsloth.config.schema import WandbSettings
from art_unsloth.runs.wandb_log import WandbLog

log = WandbLog(WandbSettings(), folder=pathlib.Path(), config={}, run_id="abc", logged_through=None)
try:
    log.log_step(1, {"reward": 0.5})
    time.sleep(0.2)
    print("training", flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    log.finish({"imported": "wandb" in sys.modules}, failed=False)
"""


@pytest.mark.parametrize(("ending", "exit_code"), [(signal.SIGINT, 0), (signal.SIGKILL, 1)])
def test_a_signal_to_the_process_group_still_closes_the_run(
    server, logged_in, monkeypatch, ending, exit_code
):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, "-c", TRAINER]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as trainer:
        assert trainer.stdout.readline() == b"training\n"
        os.killpg(trainer.pid, ending)
    run = server.runs["abc"]
    wait_until(lambda: run.exit_code is not None)
    assert (run.exit_code, column(run.history, "reward")) == (exit_code, [0.5])
    assert not run.summary.get("imported")
