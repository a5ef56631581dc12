import threading
import time

import pytest

from art_unsloth.dashboard.services.charts import make_charts, smooth
from art_unsloth.dashboard.services.watching import Watchlist, followable
from art_unsloth.errors import InputError
from tests.workbench.waiting import wait_until
from tests.written_runs import write_run


def test_smoothing_starts_at_the_first_value():
    assert smooth([4, 1], 0.5) == [4, 2]
    assert smooth([4, 1], 0) == [4, 1]


def test_runs_are_overlaid_and_absent_metrics_are_named(tmp_path):
    write_run(tmp_path / "plain")
    rich = write_run(tmp_path / "rich", steps_taken=0)
    rich.log_metrics(0, {"eval/total": 0.0})
    rich.log_metrics(1, {"reward": 1.0, "rewards/brief/mean": 1.0, "memory/peak_gib": 2.0})
    rich.log_metrics(1, {"eval/total": 1.0})
    watchlist = Watchlist(tmp_path, idle_seconds=5)
    followers = [watchlist.follower(name) for name in ("plain", "rich")]
    wait_until(lambda: followers[0].keys() and len(followers[1].series("eval/total", 9)[0]) == 2)
    charts, absent = make_charts(followers, 0.9)
    lines = {chart.title: chart.lines for chart in charts}
    assert [line.run for line in lines["Reward"]] == [0, 1]
    assert [line.run for line in lines["Reward: brief"] + lines["Memory"]] == [1, 1]
    assert lines["Evaluation: total"][0].smoothed == [0, 1]
    assert "KL" in absent and "Memory" not in absent


def test_a_warm_start_is_followed_apart(tmp_path):
    folder = write_run(tmp_path / "run")
    folder.warm_start.path.mkdir()
    folder.warm_start.log_metrics(1, {"loss": 0.5})
    assert followable(tmp_path) == ["run", "run (warm start)"]
    follower = Watchlist(tmp_path, idle_seconds=5).follower("run (warm start)")
    wait_until(lambda: follower.keys() == ["loss"])


def test_a_follower_is_shared_while_watched_and_then_closed(tmp_path):
    write_run(tmp_path / "run")
    before = set(threading.enumerate())
    watchlist = Watchlist(tmp_path, idle_seconds=1)
    first = watchlist.follower("run")
    for _ in range(15):
        time.sleep(0.1)
        assert watchlist.follower("run") is first
    wait_until(lambda: set(threading.enumerate()) <= before)
    assert watchlist.follower("run") is not first


def test_a_folder_outside_the_runs_is_refused(tmp_path):
    outside = write_run(tmp_path / "outside")
    with pytest.raises(InputError, match="cannot open folders"):
        Watchlist(tmp_path / "runs").follower(str(outside.path))
