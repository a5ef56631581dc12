import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from art_unsloth.dashboard.services import commands, launching, using
from art_unsloth.dashboard.services.gpus import GpuInUseError
from art_unsloth.dashboard.services.using import Pick
from art_unsloth.errors import InputError
from tests.deploy.serving import ROOT, eventually, save_run


@pytest.fixture
def pick(tmp_path, tiny_qwen):
    save_run(tmp_path / "mine", tiny_qwen)
    yield Pick(tmp_path, "mine", using.FINAL)
    for command in commands.latest.values():
        command._process.kill()
        command.stop()
        command.wait()
    commands.latest.clear()


def test_one_server_is_kept_until_another_adapter_is_picked(pick, tiny_qwen):
    first = using.chat_server(pick)
    assert using.chat_server(pick) is first
    assert not any(key in str(first._process.args) for key in first.variables.values())
    save_run(pick.runs / "other", tiny_qwen)
    second = using.chat_server(Pick(pick.runs, "other", None))
    assert (first.status, second.status, second.trained.name) == ("stopped", "running", "other")


def test_whatever_holds_the_gpu_is_named_before_more_is_put_on_it(pick, gpus_listed):
    gpus_listed(("RTX", 8, 8.6))
    using.chat_server(pick)
    with pytest.raises(GpuInUseError, match="The chat with mine"):
        using.start_eval(pick, None, "")
    with pytest.raises(GpuInUseError, match="The chat with mine"):
        launching.start_run(pick.runs, pick.runs / "mine" / "config.yaml")
    sharing = Pick(pick.runs, "mine", None, share_gpu=True)
    using.start_eval(sharing, None, "")
    with pytest.raises(InputError, match="still at work on mine"):
        using.start_eval(sharing, None, "")


def test_what_the_page_sends_is_checked_before_anything_starts(pick):
    for start, expected in [
        (lambda: using.start_eval(pick, None, "-1"), "not a number of samples"),
        (lambda: using.start_export(pick, "../up", "F16"), "no format"),
        (lambda: using.chat_server(Pick(pick.runs, "../mine", None)), "There is no run"),
        (lambda: using.chat_server(Pick(pick.runs, "mine", "../x")), "no checkpoint"),
    ]:
        with pytest.raises(InputError, match=expected):
            start()
    assert not commands.latest


@pytest.mark.slow
def test_the_server_ends_with_a_dashboard_that_is_killed(pick):
    program = (
        "import sys, time; from pathlib import Path\n"
        "from art_unsloth.dashboard.services import using\n"
        "server = using.chat_server(using.Pick(Path(sys.argv[1]), 'mine', None))\n"
        "while server.is_alive and 'Loading' not in server.log(): time.sleep(0.05)\n"
        "print(flush=True); server.wait()"
    )
    command = [sys.executable, "-c", program, pick.runs]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as dashboard:
        dashboard.stdout.readline()
        (server,) = psutil.Process(dashboard.pid).children()
        dashboard.kill()

    def has_ended():
        with suppress(psutil.NoSuchProcess):
            return server.status() == psutil.STATUS_ZOMBIE
        return True

    eventually(has_ended, seconds=40)
