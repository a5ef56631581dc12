"""Following a run folder, and the parts that need no W&B client."""

import json
import math
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from art_unsloth.dashboard import metrics
from art_unsloth.dashboard.metrics import MetricHistory, MetricsFollower, MetricsTail
from art_unsloth.dashboard.wandb_api import poll_seconds, wandb_path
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


def as_lists(history):
    return {key: tuple(x.tolist() for x in curve) for key, curve in history.series().items()}


@given(st.lists(st.integers(1, 700), min_size=1, max_size=8))
def test_every_logged_value_is_kept(batch_sizes):
    history, count = MetricHistory(), 0
    for size in batch_sizes:
        history.extend([{"step": n, "x": math.sin(n)} for n in range(count, count + size)])
        count += size
    assert as_lists(history) == {"x": ([*range(count)], [*map(math.sin, range(count))])}


def test_each_key_has_its_own_axis_and_each_step_once():
    history = MetricHistory()
    history.extend(
        [{"_step": 0, "step": 5, "reward": 1}, {"_step": 1, "eval/step": 5, "eval/a": 2}]
    )
    history.extend([{"_step": 2, "step": 5, "reward": 9}, {"_step": 3, "loss": 3, "table": {}}])
    assert as_lists(history) == {"reward": ([5], [1]), "eval/a": ([5], [2]), "loss": ([3], [3])}


def test_a_run_that_logs_nothing_is_asked_less_and_less_often():
    waits = [poll_seconds(idle, has_ended=False) for idle in (0, 20, 100, 10_000)]
    assert waits == [1.5, 5, 25, 30] and poll_seconds(0, has_ended=True) == 60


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
        MetricsFollower(text)
    assert "kkk" not in str(caught.value)


def test_following_loads_no_heavy_library():
    code = "import sys, art_unsloth.dashboard.metrics; print(*sys.modules)"
    root = Path(__file__).parents[2]
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True).split()
    assert not {"torch", "gradio", "wandb"} & set(loaded)
