"""Each helper process is caught in the middle of its work when the command is killed."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.conftest import ROOT
from tests.wandb_server import API_KEY, WandbServer, isolate_wandb

COMMAND = """
import asyncio, os, pathlib, threading, time
from art_unsloth.config.schema import SandboxSettings, WandbSettings
from art_unsloth.rewards.local_model import LocalModel
from art_unsloth.rewards.answers.maths import are_equivalent
from art_unsloth.runs import wandb_log
from art_unsloth.coding.sandbox import Sandbox

def begin(*call):
    threading.Thread(target=call[0], args=call[1:]).start()

here = pathlib.Path.cwd()
wandb_log.ORPHAN_SECONDS = 1
wandb_log.UPLOAD_SECONDS = 600
log = wandb_log.WandbLog(WandbSettings(), folder=here, config={}, run_id="a", logged_through=None)
log.log_step(1, {"reward": 0.5})
begin(Sandbox(SandboxSettings(unconfined=True)).run, "import time; time.sleep(600)", "", 600)
are_equivalent("x", "x", 0)
os.environ["PYTHONPATH"] = str(here / "stuck")
begin(asyncio.run, LocalModel("chat", str(here / "stuck"), "cpu").request())
while not (here / "loading").exists():
    time.sleep(0.01)
print(log.info["mode"], flush=True)
time.sleep(600)
"""
HELPERS = 5  # for W&B, its own service, the sandbox, math-verify and the local model


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")
def test_no_helper_outlives_a_command_that_is_killed(tmp_path, monkeypatch):
    (stuck := tmp_path / "stuck").mkdir()
    (stuck / "config.json").write_text('{"model_type": "llama"}')
    (stuck / "torch.py").write_text("import time; open('loading', 'w'); time.sleep(600)")
    with WandbServer() as server:
        isolate_wandb(monkeypatch, tmp_path / "home", server.url)
        environment = os.environ | {"WANDB_API_KEY": API_KEY, "PYTHONPATH": str(ROOT)}
        with subprocess.Popen(
            [sys.executable, "-c", COMMAND], cwd=tmp_path, env=environment, stdout=subprocess.PIPE
        ) as command:
            mode = command.stdout.readline()
            helpers = psutil.Process(command.pid).children(recursive=True)
            names = {helper: " ".join(helper.cmdline()) for helper in helpers if is_alive(helper)}
            server.hangs = True
            command.kill()
        deadline = time.monotonic() + 20
        while (left := list(filter(is_alive, helpers))) and time.monotonic() < deadline:
            time.sleep(0.05)
        for helper in left:
            helper.kill()
    assert mode == b"online\n"
    assert len(names) >= HELPERS
    assert [names[helper] for helper in left] == []


@pytest.mark.parametrize("ending", [0, signal.SIGTERM])
def test_what_a_reward_starts_ends_with_the_command(tmp_path, ending):
    (tmp_path / "rows.csv").write_text("prompt,completion\nHello?,Hi.\n")
    (tmp_path / "mine.py").write_text(
        "import os, pathlib, subprocess, sys\n"
        "def start(completions):\n"
        "    sleeper = subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)'])\n"
        "    pathlib.Path('pid').write_text(str(sleeper.pid))\n"
        f"    os.kill(os.getpid(), {ending})\n"
        "    return [1]\n"
    )
    score = ["score", "--input", "rows.csv", "--set", "rewards=mine.py:start"]
    status = subprocess.call([sys.executable, ROOT / "train_agent.py", *score], cwd=tmp_path)
    assert status == -ending
    with suppress(psutil.NoSuchProcess):
        stray, deadline = psutil.Process(int((tmp_path / "pid").read_text())), time.monotonic() + 10
        while (is_left := is_alive(stray)) and time.monotonic() < deadline:
            time.sleep(0.05)
        if is_left:
            stray.kill()
        assert not is_left


STARTING = """
import multiprocessing, os, pathlib, signal, subprocess, time
import art_unsloth as au

@au.reward
def start(rollout):
    pids = [subprocess.Popen(["sleep", "600"], env={}).pid]
    time.sleep(1.5)
    pids.append(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
    fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
    fork.start()
    pathlib.Path("pids").write_text(" ".join(map(str, [*pids, fork.pid])))
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_what_a_reward_starts_ends_after_a_kill_9_too(tiny_qwen, tmp_path):
    (tmp_path / "mine.py").write_text(STARTING)
    train = ["--preset", "smol-demo", "--set", "rewards=mine.py:start", f"--model={tiny_qwen}"]
    assert subprocess.call([sys.executable, ROOT / "train_agent.py", *train], cwd=tmp_path) == -9
    strays, deadline = [], time.monotonic() + 20
    for pid in (tmp_path / "pids").read_text().split():
        with suppress(psutil.NoSuchProcess):
            strays.append(psutil.Process(int(pid)))
    while (left := list(filter(is_alive, strays))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for stray in left:
        stray.kill()
    assert left == []
