import os

import pytest

from art_unsloth.dashboard.runs import list_runs, read_run, run_path
from art_unsloth.errors import InputError
from art_unsloth.runs import files
from art_unsloth.training.terminal import copying_to, say
from tests.written_runs import write_run


def test_the_lock_tells_a_live_run_from_a_dead_one_whatever_its_pid(tmp_path):
    folder = write_run(tmp_path / "run", status="running", pid=os.getpid())
    folder.log.write_text("step 3/10\n")
    with folder.locked():
        live = read_run(folder.path)
    assert (live.status, live.step, live.steps, live.seconds_left) == ("running", 3, 10, 14.0)
    dead = read_run(folder.path)
    assert (dead.status, dead.seconds_left, dead.can_resume) == ("failed", None, True)
    assert "killed" in dead.cause and "step 3/10" in dead.cause
    with folder.locked():  # looking has left it free
        pass


def test_a_warm_start_shows_its_own_progress_until_it_is_over(tmp_path):
    folder = write_run(tmp_path / "run", steps_taken=0, supervised_steps=5)
    folder.warm_start.path.mkdir()
    folder.warm_start.log_metrics(2, {"loss": 1.0})
    run = read_run(folder.path)
    assert (run.stage, run.step, run.steps) == ("warm start", 2, 5)
    folder.start_adapter.mkdir()
    run = read_run(folder.path)
    assert (run.stage, run.step, run.steps) == ("GRPO", 0, 10)


def test_result_and_alarms(tmp_path):
    folder = write_run(tmp_path / "run", status="finished", kind="sft")
    gain = {"metric": "correctness", "n": 8, "before": 0.1, "after": 0.9, "interval": [0.2, 1]}
    files.write_json(folder.summary, {"eval": gain, "steps": 3})
    files.append_rows(folder.alarms, [{"step": 2, "name": "stuck"}])
    run = read_run(folder.path)
    assert run.result == {"supervised": gain}
    assert [alarm["name"] for alarm in run.alarms] == ["stuck"]
    folder.record(status="stopped")  # since made longer, so the summary is out of date
    assert read_run(folder.path).result is None


def test_a_run_of_a_newer_format_is_not_read(tmp_path):
    write_run(tmp_path / "run", status="finished").record(format_version=99)
    run = read_run(tmp_path / "run")
    assert "Upgrade art-unsloth" in run.cause and not run.can_resume


@pytest.mark.parametrize("damage", ["{", "[1]", '{"kind": "adapt", "status": "stopped"}'])
def test_a_damaged_run_does_not_hide_the_others(tmp_path, damage):
    write_run(tmp_path / "old")
    write_run(tmp_path / "new", started="2026-02-01T00:00:00+00:00")
    (write_run(tmp_path / "damaged").path / "run.json").write_text(damage)
    (tmp_path / "no-run").mkdir()
    listed = [(run.name, run.status) for run in list_runs(tmp_path)]
    assert listed == [("new", "stopped"), ("old", "stopped"), ("damaged", "failed")]


@pytest.mark.parametrize("name", ["../outside", "..", "", "link", "missing", "a\0b"])
def test_a_name_cannot_leave_the_runs_folder(tmp_path, name):
    outside = write_run(tmp_path / "outside")
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "link").symlink_to(outside.path)
    with pytest.raises(InputError, match=r"(?i)no run"):
        run_path(tmp_path / "runs", name)


def test_the_log_tail_is_what_the_run_said(tmp_path):
    folder = write_run(tmp_path / "run")
    folder.log.write_text("old\n" * 50_000 + "10%\r\x1b[32m100%\x1b[0m\n")
    with copying_to(folder.log):
        say("step 3/10")
    say("after the run")
    assert read_run(folder.path).log_tail().splitlines()[-3:] == ["old", "100%", "step 3/10"]
