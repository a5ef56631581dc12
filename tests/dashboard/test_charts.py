import math
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from art_unsloth.dashboard.metrics import Watchlist
from art_unsloth.dashboard.tabs.plots import charts, smoothed
from art_unsloth.errors import InputError
from tests.dashboard.waiting import wait_until
from tests.written_runs import write_run

EVERYWHERE = (-math.inf, math.inf)


def curve(*values):
    return np.arange(len(values), dtype=float), np.array(values, float)


def test_smoothing_starts_at_the_first_value():
    assert smoothed(np.array([4.0, 1.0]), np.arange(2), 0.5) == pytest.approx([4, 2])


def test_runs_are_overlaid_and_absent_metrics_are_named():
    rich = {"reward": curve(1), "rewards/brief/mean": curve(1), "eval/total": curve(0, 1)}
    drawn, absent = charts({"plain": {"reward": curve(1, 2)}, "rich": rich}, 0.9, EVERYWHERE)
    lines = {chart["title"]: chart["lines"] for chart in drawn}
    assert [line["run"] for line in lines["Reward"]] == [0, 1]
    assert [line["run"] for line in lines["Reward: brief"]] == [1]
    assert lines["Reward"][0]["last"] == 2
    assert lines["Evaluation: total"][0]["trend"] is None
    assert "KL" in absent and "Reward" not in absent


@given(st.integers(1, 20_000), st.integers(1, 20_000), st.floats(0, 1), st.integers(0, 20_000))
def test_a_long_run_shows_only_logged_values_and_keeps_its_spike(length, other, place, start):
    steps, values = np.arange(length, dtype=float), np.sin(np.arange(length))
    values[spike := int(place * (length - 1))] = 100
    runs = {
        "a": {"kl": (steps, values)},
        "b": {"kl": (np.arange(other, dtype=float), np.ones(other))},
    }
    [chart], _ = charts(runs, 0.6, (start, math.inf))
    first, second = chart["lines"]
    assert first["values"] == values[np.array(first["steps"], int)].tolist()
    assert (100 in first["values"]) == (spike >= start)
    assert len(first["steps"]) < 1000
    assert [x for x in first["steps"] if x < other] == [x for x in second["steps"] if x < length]


def test_a_warm_start_is_followed_apart(tmp_path):
    folder = write_run(tmp_path / "run")
    folder.warm_start.path.mkdir()
    folder.warm_start.log_metrics(1, {"loss": 0.5})
    assert Watchlist(tmp_path).names() == ["run", "run (warm start)"]
    follower = Watchlist(tmp_path, idle_seconds=5).follower("run (warm start)")
    wait_until(lambda: list(follower.history.series()) == ["loss"])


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
