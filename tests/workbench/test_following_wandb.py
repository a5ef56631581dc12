"""Following with the real W&B client: offline, and online against a stand-in on loopback."""

import math
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from art_unsloth.config.schema import WandbSettings
from art_unsloth.dashboard.services.following import online
from art_unsloth.dashboard.services.following.address import Address
from art_unsloth.dashboard.services.following.offline import OfflineRun
from art_unsloth.runs.wandb_log import WandbLog
from tests.wandb_server import API_KEY, ENTITY, WandbServer, isolate_wandb
from tests.workbench.waiting import wait_until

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
    wait_until(lambda: follower.series("reward", 10_000)[0] == list(steps), seconds)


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
    wait_until(lambda: follower.series("eval/correctness", 10) == ([3, 6], [0.3, 0.6]))
    assert follower.series("reward", 10) == ([*range(1, 7)], [n / 100 for n in range(1, 7)])
    assert follower.series("kl", 10)[0] == [1, 3, 4, 5, 6]
    assert follower.keys() == ["eval/correctness", "kl", "reward"]
    assert follower.problem is None


def wait_until_ended(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    assert len(processes) >= 2  # ours, and the client's service
    wait_until(lambda: not any(map(is_alive, processes)), 10)


@slow
def test_a_live_offline_run_its_resume_and_its_move(follow, start, folder, server, tmp_path):
    follower = follow(folder.path)
    log = start("offline")
    train(log, [1, 2, 3])
    wait_for_steps(follower, [1, 2, 3])
    train(log, [4])
    wait_for_steps(follower, [1, 2, 3, 4], seconds=3)
    assert "offline" in follower.source
    log.finish({}, failed=True)

    log = start("offline", logged_through=2)  # so both of its files hold steps 3 and 4
    train(log, [3, 4, 5, 6])
    assert_six_steps(follower)
    log.finish({}, failed=False)
    assert_six_steps(follow(folder.path.rename(tmp_path / "moved")))
    assert server.paths == []


@slow
def test_offline_files_are_read_from_any_step_and_in_any_pieces(start, folder, tmp_path):
    log = start("offline")
    for step in range(1, 301):
        width = 1500 if step == 150 else 30  # one row that spans several blocks
        log.log_step(step, {f"metric/{n}": step / 7 for n in range(width)})
    log.finish({}, failed=False)

    for known_step in (0, 77, 149, 150, 151, 300, 999):
        steps = [row["step"] for row in OfflineRun(folder.path, known_step).read()]
        assert steps == list(range(steps[0], 301))
        assert min(known_step, 300) - 70 < steps[0] <= known_step + 1

    (original,) = folder.path.glob("wandb/offline-run-*/*.wandb")
    copy = tmp_path / "copy/wandb/offline-run-1/run-abc.wandb"
    copy.parent.mkdir(parents=True)
    reader, rows = OfflineRun(tmp_path / "copy", 0), []
    with original.open("rb") as source, copy.open("wb", buffering=0) as growing:
        for size in range(0, 10**6, 3):
            if not growing.write(source.read(size)) and size:
                break
            rows += reader.read()
            assert reader.problem is None
    assert [(row["step"], row["metric/0"]) for row in rows] == [(n, n / 7) for n in range(1, 301)]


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
    assert len(follower.series("reward", 10_000)[0]) == 2501
    upload(server, [2502])
    server.status = 200
    wait_for_steps(follower, range(1, 2503))
    assert follower.problem is None
    assert [page.start for page in server.pages] == [2500, 2501]
    assert set(server.paths) == {"/graphql"}  # no telemetry

    children = set(psutil.Process().children(recursive=True)) - set(before)
    follower.close()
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
    code = f"from art_unsloth.dashboard.services.following import follow; follow({RUN!r}); input()"
    with psutil.Popen([sys.executable, "-c", code], cwd=ROOT, stdin=subprocess.PIPE) as dashboard:
        wait_until(lambda: server.paths)
        children = dashboard.children(recursive=True)
        dashboard.kill()
    wait_until_ended(children)


def test_retries_come_further_and_further_apart(monkeypatch):
    clock, starts = SimpleNamespace(now=0), []

    def failing_child(*_):
        starts.append(clock.now)
        return SimpleNamespace(answer=lambda: {"failure": "rate_limited"}, kill=lambda: None)

    monkeypatch.setattr(online, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(online, "_Child", failing_child)
    run = online.OnlineRun(Address("a", "b", "c"))
    for clock.now in range(200):
        run.read()
    assert starts == [0, 1, 3, 7, 15, 31, 63, 123, 183]
