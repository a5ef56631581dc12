import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from art_unsloth.dashboard import launch
from art_unsloth.dashboard.launch import Command, GpuInUseError, PickedAdapter
from art_unsloth.dashboard.page import Page
from art_unsloth.errors import InputError
from tests.deploy.serving import ROOT, eventually, save_run


@pytest.fixture
def pick(tmp_path, tiny_qwen):
    save_run(tmp_path / "mine", tiny_qwen)
    yield PickedAdapter(tmp_path, "mine", launch.FINAL)
    for command in launch.latest.values():
        command.process.kill()
        command.stop()
        command.process.wait()
    launch.latest.clear()


def test_one_server_is_kept_until_another_adapter_is_picked(pick, tiny_qwen):
    first = launch.chat_server(pick)
    assert launch.chat_server(pick) is first
    assert first.api_key not in str(first.process.args)
    save_run(pick.folder / "other", tiny_qwen)
    second = launch.chat_server(PickedAdapter(pick.folder, "other", None))
    assert (first.status, second.status, second.trained.name) == ("stopped", "running", "other")


def test_whatever_holds_the_gpu_is_named_before_more_is_put_on_it(pick, gpus_listed):
    gpus_listed(("RTX", 8, 8.6))
    launch.chat_server(pick)
    with pytest.raises(GpuInUseError, match="The chat with mine"):
        Command("eval", pick, [])
    with pytest.raises(GpuInUseError, match="The chat with mine"):
        launch.start_run(pick.folder, pick.folder / "mine" / "config.yaml")
    sharing = PickedAdapter(pick.folder, "mine", None, share_gpu=True)
    Command("eval", sharing, [])
    with pytest.raises(InputError, match="still at work on mine"):
        Command("eval", sharing, [])


def test_what_the_page_sends_is_checked_before_anything_starts(pick):
    for start, expected in [
        (
            lambda: Page(ROOT, ROOT, {"n": "-1"}).number("n", "a number of samples"),
            "not a number of samples",
        ),
        (lambda: launch.start_export(pick, "../up", "F16", "trained"), "no format"),
        (
            lambda: launch.chat_server(PickedAdapter(pick.folder, "../mine", None)),
            "There is no run",
        ),
        (lambda: launch.chat_server(PickedAdapter(pick.folder, "mine", "../x")), "no checkpoint"),
    ]:
        with pytest.raises(InputError, match=expected):
            start()
    assert not launch.latest


@pytest.mark.slow
def test_the_server_ends_with_a_dashboard_that_is_killed(pick):
    program = (
        "import sys, time; from pathlib import Path\n"
        "from art_unsloth.dashboard import launch, runs\n"
        "server = launch.chat_server(launch.PickedAdapter(Path(sys.argv[1]), 'mine', None))\n"
        "while server.is_alive and 'Loading' not in runs.last_text(server.stderr):\n"
        "    time.sleep(0.05)\n"
        "print(flush=True); server.process.wait()"
    )
    command = [sys.executable, "-c", program, pick.folder]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as dashboard:
        dashboard.stdout.readline()
        (server,) = psutil.Process(dashboard.pid).children()
        dashboard.kill()

    def has_ended():
        with suppress(psutil.NoSuchProcess):
            return server.status() == psutil.STATUS_ZOMBIE
        return True

    eventually(has_ended, seconds=40)
