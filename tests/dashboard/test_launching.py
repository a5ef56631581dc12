import os
import subprocess
import sys
import time

import pytest

from art_unsloth.dashboard import launch
from art_unsloth.dashboard.launch import GpuInUseError, resume_run, start_run, stop_run
from art_unsloth.dashboard.runs import LaunchRecord, find_process, list_runs, read_run
from art_unsloth.errors import InputError
from tests.written_runs import write_run

HOLD_THE_LOCK = """
import sys, filelock
with filelock.FileLock(sys.argv[1]):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def preset(tmp_path, tiny_qwen):
    """It is valid, and fails the opening check."""
    path = tmp_path / "my preset.yaml"
    path.write_text(f"model: {{name: {tiny_qwen}, device: cpu}}\ndata: {{train: absent.jsonl}}\n")
    return path


@pytest.fixture
def hold(tmp_path):
    """Starts a process that holds a lock file, as a run does."""
    started = []

    def start(file, **variables):
        command = [sys.executable, "-c", HOLD_THE_LOCK, file]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen(command, env=os.environ | variables, **pipes))
        started[-1].stdout.readline()
        return started[-1]

    yield start
    for process in started:
        process.communicate()


def ended(path):
    deadline = time.monotonic() + 60
    while LaunchRecord.read(path).exit_status is None:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return read_run(path)


def test_a_run_that_fails_its_opening_check_shows_why(tmp_path, preset, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "random.py").touch()  # a user's file, which must not stand in for Python's own
    path = tmp_path / "runs" / start_run(tmp_path / "runs", preset)
    assert read_run(path).status == "starting"
    assert os.getsid(find_process(path).pid) != os.getsid(0)
    run = ended(path)
    assert (run.status, run.can_resume) == ("failed", False)
    assert "absent.jsonl" in run.cause and "Fix:" in run.cause


def test_so_does_a_resume_which_cannot_be_launched_twice(tmp_path, preset):
    folder = write_run(tmp_path / "run")
    folder.config.write_text(preset.read_text())
    resume_run(tmp_path, "run", {})
    with pytest.raises(InputError, match="still starting"):
        resume_run(tmp_path, "run", {})
    run = ended(folder.path)
    assert (run.status, run.step, run.can_resume) == ("stopped", 3, True)
    assert "absent.jsonl" in run.refusal
    folder.record(pid=1, status="stopped")  # as after a resume from the command line
    assert read_run(folder.path).refusal is None


def test_a_stop_and_a_kill_during_the_check_are_told_apart(tmp_path, preset):
    stopped, killed = (tmp_path / start_run(tmp_path, preset) for _ in range(2))
    stop_run(stopped)
    find_process(killed).kill()
    assert ended(stopped).status == "stopped"
    assert "SIGKILL" in ended(killed).cause


def test_a_bad_setting_starts_nothing(tmp_path, preset):
    preset.write_text("lora: {r: -1}\n")
    with pytest.raises(InputError, match=r"lora\.r"):
        start_run(tmp_path / "runs", preset)
    assert not (tmp_path / "runs").exists()


def test_an_extended_python_file_does_not_run_in_the_dashboard(tmp_path, preset, monkeypatch):
    monkeypatch.setattr(launch, "_train", lambda *_: None)
    (tmp_path / "base.py").write_text(
        f"import os\nassert os.getpid() != {os.getpid()}\nconfig = {{}}"
    )
    preset.write_text("extends: base.py")
    start_run(tmp_path / "runs", preset)


def test_a_finished_run_resumes_only_with_more_steps(tmp_path):
    with pytest.raises(InputError, match="more than 3 steps"):
        resume_run(tmp_path, write_run(tmp_path / "run", status="finished").path.name, {})


def test_only_the_process_that_holds_the_run_is_signalled(tmp_path, hold):
    bystander = hold(tmp_path / "unrelated")
    folder = write_run(tmp_path / "run", status="running", pid=bystander.pid)
    LaunchRecord(bystander.pid, None, "", "cpu").write(folder.path)
    with pytest.raises(InputError, match="not running"):
        stop_run(folder.path)
    trainer = hold(folder.path / ".lock")
    with pytest.raises(InputError, match="another machine"):
        stop_run(folder.path)
    folder.record(pid=trainer.pid)
    stop_run(folder.path)
    assert trainer.wait(10) < 0
    assert bystander.poll() is None


def test_a_second_run_on_the_same_gpu_needs_consent(
    tmp_path, preset, hold, gpus_listed, monkeypatch
):
    launched = []
    gpus_listed(("RTX", 8, 8.6), ("RTX", 8, 8.6))
    monkeypatch.setattr(launch, "_train", lambda path, *_: launched.append(path))
    folder = write_run(tmp_path / "first", status="running", device="cuda:0")
    folder.record(pid=hold(folder.path / ".lock", CUDA_VISIBLE_DEVICES="1").pid)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    start_run(tmp_path, preset)  # on the CPU
    preset.write_text("model: {device: auto}\n")
    with pytest.raises(GpuInUseError, match="first is using the same GPU"):
        start_run(tmp_path, preset)
    assert len(launched) == len(list_runs(tmp_path)) == 1
    start_run(tmp_path, preset, share_gpu=True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    start_run(tmp_path, preset)
    assert len(launched) == 3
