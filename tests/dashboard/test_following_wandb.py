"""Following with the real W&B client: offline, and online against a stand-in on loopback."""

import math
import subprocess
import sys
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from art_unsloth.config.schema import WandbSettings
from art_unsloth.dashboard import wandb_api
from art_unsloth.runs.wandb_log import WandbLog
from tests.dashboard.waiting import points, wait_until
from tests.wandb_server import API_KEY, ENTITY, WandbServer, isolate_wandb

ROOT = Path(__file__).parents[2]
RUN = f"{ENTITY}/art-unsloth/abc"
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    with WandbServer() as server:
        isolate_wandb(monkeypatch, tmp_path / "home", server.url)
        monkeypatch.setenv("WANDB_API_KEY", API_KEY)
        monkeypatch.setenv("WANDB_DIR", str(tmp_path / "home"))
        yield server


@pytest.fixture
def start(server, folder):
    def start(mode, logged_through=None):
        settings = WandbSettings(mode=mode)
        log = WandbLog(
            settings, folder=folder.path, config={}, run_id="abc", logged_through=logged_through
        )
        stack.callback(log.finish, {}, failed=True)
        folder.record(wandb=log.info)
        return log

    with ExitStack() as stack:
        yield start


def wait_for_steps(follower, steps, seconds=30):
    wait_until(lambda: points(follower)[0] == [*steps], seconds)


def wait_for_problem(follower, words):
    wait_until(lambda: words in (follower.problem or ""))
    assert API_KEY not in follower.problem


def upload(server, steps):
    history = server.runs["abc"].history
    for step in steps:
        history.append({"_step": len(history), "step": step, "reward": step / 100})


def train(log, steps):
    for step in steps:
        log.log_step(step, {"reward": step / 100, "kl": math.nan if step == 2 else 0.5})
        if step % 3 == 0:
            log.log_evaluation(step, {"eval/correctness": step / 10})


def assert_six_steps(follower):
    wait_until(lambda: points(follower, "eval/correctness") == ([3, 6], [0.3, 0.6]))
    assert points(follower, "reward") == ([*range(1, 7)], [n / 100 for n in range(1, 7)])
    assert points(follower, "kl")[0] == [1, 3, 4, 5, 6]
    assert list(follower.history.series()) == ["eval/correctness", "kl", "reward"]
    assert follower.problem is None


def wait_until_ended(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    assert len(processes) >= 2  # ours, and the client's service
    wait_until(lambda: not any(map(is_alive, processes)), 10)


def test_an_offline_run_is_read_from_its_folder_alone(follow, folder, server):
    folder.record(wandb={"mode": "offline"})
    follower = follow(folder.path)
    folder.log_metrics(1, {"reward": 1.0})
    wait_for_steps(follower, [1], seconds=3)
    assert (follower.problem, server.paths) == (None, [])


@slow
def test_a_pasted_url_follows_a_resumed_run_on_our_own_server(follow, start):
    log = start("online")
    train(log, [1, 2, 3, 4])
    log.finish({}, failed=True)
    with WandbServer() as pasted:
        follower = follow(f"{pasted.url}/{ENTITY}/art-unsloth/runs/abc?nw=1")
        wait_for_steps(follower, [1, 2, 3, 4])
        log = start("online", logged_through=4)
        train(log, [3, 4, 5, 6])
        log.finish({}, failed=False)
        assert_six_steps(follower)
    assert pasted.paths == []
    assert follower.source == f"W&B run {RUN}"


@slow
def test_paging_new_rows_and_rate_limits(follow, server):
    upload(server, range(1, 2501))
    before = psutil.Process().children(recursive=True)
    follower = follow(RUN)
    wait_for_steps(follower, range(1, 2501))
    assert len(server.pages) >= 3
    server.pages.clear()
    upload(server, [2501])
    wait_for_steps(follower, range(1, 2502), seconds=3)

    server.status = 429
    wait_for_problem(follower, "rate")
    wait_for_steps(follower, range(1, 2502), seconds=0)
    upload(server, [2502])
    server.status = 200
    wait_for_steps(follower, range(1, 2503))
    assert follower.problem is None
    assert [page.start for page in server.pages] == [2500, 2501]
    assert set(server.paths) == {"/graphql"}  # no telemetry

    children = set(psutil.Process().children(recursive=True)) - set(before)
    follower.expires_at = 0
    wait_until_ended(children)


@slow
def test_a_local_online_run_outlasts_a_wrong_key_and_a_lost_server(follow, server, folder):
    folder.record(wandb={"mode": "online", "entity": ENTITY, "project": "art-unsloth", "id": "abc"})
    for step in range(1, 11):
        folder.log_metrics(step, {"reward": 0.0})
    server.status = 401
    follower = follow(folder.path)
    wait_for_problem(follower, "API key")
    assert "because W&B cannot be read" in follower.source
    wait_for_steps(follower, range(1, 11))

    upload(server, range(1, 12))
    server.status = 200
    wait_for_steps(follower, range(1, 12))
    assert RUN in follower.source
    assert server.pages[0].start == 9
    folder.log_metrics(12, {"reward": 0.0})  # W&B never gets this one...
    wait_for_steps(follower, range(1, 13), seconds=3)
    folder.log_metrics(13, {"reward": 0.0})  # ...nor this, but it does get the next
    upload(server, [14])
    wait_for_steps(follower, range(1, 15), seconds=3)

    server.shutdown()
    server.server_close()
    wait_for_problem(follower, "cannot be reached")
    folder.log_metrics(15, {"reward": 0.0})
    wait_for_steps(follower, range(1, 16), seconds=3)


@slow
@pytest.mark.parametrize(("key", "words"), [("", "not logged in"), ("short", "API key")])
def test_an_unusable_key_is_reported_without_a_prompt(follow, server, monkeypatch, key, words):
    monkeypatch.setenv("WANDB_API_KEY", key)
    wait_for_problem(follow(RUN), words)
    assert server.paths == []


@slow
def test_a_missing_run_is_named(follow):
    wait_for_problem(follow(RUN), f"no run {RUN}")


@slow
def test_a_killed_dashboard_leaves_no_process(server):
    server.hangs = True
    code = f"import art_unsloth.dashboard.metrics as m; m.MetricsFollower({RUN!r}); input()"
    with psutil.Popen([sys.executable, "-c", code], cwd=ROOT, stdin=subprocess.PIPE) as dashboard:
        wait_until(lambda: server.paths)
        children = dashboard.children(recursive=True)
        dashboard.kill()
    wait_until_ended(children)


def test_retries_come_further_and_further_apart(monkeypatch):
    clock, starts = SimpleNamespace(now=0), []

    def failing_child(*_):
        starts.append(clock.now)
        reply = Future()
        reply.set_exception(OSError())
        return SimpleNamespace(submit=lambda *_: reply, close=lambda: None)

    monkeypatch.setattr(wandb_api, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(wandb_api, "Child", failing_child)
    reader = wandb_api.WandbReader("a/b/c")
    for clock.now in range(200):
        reader.read(0)
    assert starts == [0, 1, 3, 7, 15, 31, 63, 123, 183]
