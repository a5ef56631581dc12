import re
import threading
import time

import pytest

from art_unsloth.dashboard.tabs.metrics import Watchlist
from art_unsloth.dashboard.tabs.plots import draw_plots, plot, smooth
from art_unsloth.errors import InputError
from tests.dashboard.waiting import points, wait_until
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
    wait_until(lambda: points(followers[0])[0] and len(points(followers[1], "eval/total")[0]) == 2)
    page = draw_plots([follower.history.series() for follower in followers], 0.9)
    figures = dict(re.findall(r"<h3>(.*?)</h3>(.*?)</figure>", page))
    runs_in = {title: re.findall(r"smoothed series-(\d)", svg) for title, svg in figures.items()}
    assert runs_in["Reward"] == ["0", "1"]
    assert runs_in["Reward: brief"] == runs_in["Memory"] == ["1"]
    assert "<title>1 at step 1</title>" in figures["Evaluation: total"]  # it is not smoothed
    absent = page.partition("Not logged so far:")[2]
    assert "KL" in absent and "Memory" not in absent


@pytest.mark.parametrize("values", [[0], [0, 0], [5, 5], [-3, 1e-12], [1e-300, 0], [-1e100, 1e100]])
def test_every_point_falls_inside_the_picture(values):
    drawn = plot("Reward", "", {0: (list(range(len(values))), values)}, 0)
    dots = re.findall(r'cx="([^"]+)" cy="([^"]+)"', drawn)
    assert len(dots) == len(values)
    assert all(0 < float(x) < 300 and 0 < float(y) < 150 for x, y in dots)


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
