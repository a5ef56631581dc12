"""Following a run folder, and the parts that need no W&B client."""

import json
import math
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from art_unsloth.dashboard import metrics
from art_unsloth.dashboard.metrics import MAX_POINTS, Follower, MetricHistory, MetricsTail
from art_unsloth.dashboard.wandb_api import wandb_path
from art_unsloth.errors import InputError
from art_unsloth.runs.folder import RunFolder
from tests.dashboard import waiting
from tests.dashboard.waiting import points

wait_until = partial(waiting.wait_until, seconds=3)  # a page must be no later than this


def wait_for_rewards(follower, steps, values):
    wait_until(lambda: points(follower) == (steps, values))


def test_a_run_is_followed_from_before_its_folder_exists(follow, tmp_path):
    folder = RunFolder(tmp_path / "later")
    follower = follow(folder.path)
    time.sleep(0.3)
    assert (follower.history.series(), follower.problem) == ({}, None)
    folder.path.mkdir()
    folder.log_metrics(0, {"eval/correctness": 0.25})
    folder.log_metrics(1, {"reward": 1.0, "kl": math.nan})
    wait_for_rewards(follower, [1], [1])
    assert list(follower.history.series()) == ["eval/correctness", "reward"]
    assert points(follower, "eval/correctness") == ([0], [0.25])
    assert "run folder" in follower.source
    folder.log_metrics(2, {"reward": 2.0})
    wait_for_rewards(follower, [1, 2], [1, 2])


def test_a_resume_replaces_the_repeated_steps(follow, folder):
    for step in (1, 2, 3):
        folder.log_metrics(step, {"reward": 1.0})
    follower = follow(folder.path)
    wait_for_rewards(follower, [1, 2, 3], [1, 1, 1])
    folder.rewind(1)
    for step in (2, 3, 4):
        folder.log_metrics(step, {"reward": 2.0})
    wait_for_rewards(follower, [1, 2, 3, 4], [1, 2, 2, 2])


def test_rows_stay_when_the_folder_is_moved_away(follow, folder, tmp_path):
    folder.log_metrics(1, {"reward": 1.0})
    follower = follow(folder.path)
    wait_for_rewards(follower, [1], [1])
    folder.path.rename(tmp_path / "elsewhere")
    wait_until(lambda: "moved" in (follower.problem or ""))
    assert points(follower) == ([1], [1])


def test_damaged_lines_and_odd_values_cost_only_themselves(follow, folder):
    lines = [b'{"step": 1, "reward": 1}', b'{"step": 2, "rew\xff', b"", b"[3]", b'{"reward": 9}']
    lines += [b'{"step": 4, "reward": %b}' % odd for odd in (b'"x"', b"[1]", b"NaN", b"9" * 400)]
    folder.metrics.write_bytes(b"\n".join([*lines, b'{"step": 5, "reward": 5}\n']))
    (folder.path / "run.json").write_text("{")
    wait_for_rewards(follow(folder.path), [1, 5], [1, 5])


@given(
    st.lists(st.tuples(st.sampled_from(["grow", "grow", "read", "cut"]), st.integers(1, 300))),
    st.integers(1, 200),
)
@example([("grow", 100), ("read", 1), ("cut", 1), ("grow", 300)], 200)  # past its old end
def test_the_tail_holds_the_whole_lines_however_the_file_changes(actions, piece_bytes):
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics, "PIECE_BYTES", piece_bytes)
        path = Path(scratch, "metrics.jsonl")
        tail, seen, written, unwritten, serial = MetricsTail(path), [], b"", b"", 0
        for action, amount in [*actions, ("read", 0)]:
            if action == "cut":
                lines = written.splitlines(keepends=True)
                written, unwritten = b"".join(lines[: amount % max(len(lines), 1)]), b""
            while action == "grow" and len(unwritten) < amount:
                serial += 1
                unwritten += f'{{"step": {serial}, "é": {serial / 7}}}\n'.encode()
            if action == "grow":
                written, unwritten = written + unwritten[:amount], unwritten[amount:]
            path.write_bytes(written)
            if action == "read":
                tail.read_into(seen)  # a list takes rows as a history does, and keeps them whole
                assert seen == [json.loads(line) for line in written.split(b"\n")[:-1]]


@given(st.lists(st.integers(1, 700), min_size=1, max_size=8))
def test_thinning_averages_neighbours(batch_sizes):
    history, count = MetricHistory(), 0
    for size in batch_sizes:
        history.extend([{"step": n, "x": math.sin(n)} for n in range(count, count + size)])
        count += size
    steps, values = history.series()["x"]
    assert min(count, MAX_POINTS) / 2 <= len(steps) <= MAX_POINTS
    width = round(2 * steps[0]) + 1
    groups = np.split(np.arange(count), range(width, count, width))
    assert steps == pytest.approx([group.mean() for group in groups])
    assert values == pytest.approx([np.sin(group).mean() for group in groups])


def test_a_huge_value_spoils_only_its_own_point():
    history = MetricHistory()
    history.extend([{"step": n, "kl": 1e30 if n == 0 else 0.5} for n in range(1000)])
    assert set(history.series()["kl"][1][1:]) == {0.5}


def test_each_key_has_its_own_axis_and_each_step_once():
    history = MetricHistory()
    history.extend(
        [{"_step": 0, "step": 5, "reward": 1}, {"_step": 1, "eval/step": 5, "eval/a": 2}]
    )
    history.extend([{"_step": 2, "step": 5, "reward": 9}, {"_step": 3, "loss": 3, "table": {}}])
    assert history.series() == {"reward": ([5], [1]), "eval/a": ([5], [2]), "loss": ([3], [3])}


def test_thinning_a_long_run_does_not_go_through_it():
    history = MetricHistory()
    history.extend([{"step": n, "x": 1.0} for n in range(200_000)])
    tracemalloc.start()
    history.series()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 50_000


@pytest.mark.parametrize(
    "text",
    [
        " team/my project/abc\n",
        "/team/my project/runs/abc",
        "https://wandb.ai/team/my%20project/runs/abc?nw=x#y",
        "wandb.ai/team/my%20project/runs/abc/overview",
        "http://user:secret@localhost:8080/wandb/team/my%20project/runs/abc/",
    ],
)
def test_an_address_is_three_names(text):
    assert wandb_path(text) == "team/my project/abc"


@pytest.mark.parametrize(
    "text", ["", "k" * 400, "a/b", "a/b/c/d", "../../c", "a/b/\0", "https://wandb.ai/team/project"]
)
def test_other_text_is_refused_and_not_quoted(text):
    with pytest.raises(InputError, match="not a W&B run") as caught:
        Follower(text)
    assert "kkk" not in str(caught.value)


def test_following_loads_no_heavy_library():
    code = "import sys, art_unsloth.dashboard.metrics; print(*sys.modules)"
    root = Path(__file__).parents[2]
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).split()
    assert not {"torch", "gradio", "wandb"} & set(loaded)
