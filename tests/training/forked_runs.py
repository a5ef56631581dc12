"""Commands that die at a chosen change to their run folder, so that no test depends on timing.

As a program, this runs the first command that it reads itself. Every import is then done, and each
later command gets a fork.
"""

import errno
import gc
import json
import os
import signal
import subprocess
import sys
import traceback
from fnmatch import fnmatch
from pathlib import Path

from art_unsloth.cli import main

_CHANGES = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir")
_LOST_READERS = {"Ctrl-C with tee": (os.pipe, "SIGINT"), "closed terminal": (os.openpty, "SIGHUP")}
_TRACEBACK = 99  # no status of the command's own


class ForkedRuns:
    def __init__(self, log):
        self.log = log
        single = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}  # forks lose threads
        self._process = subprocess.Popen(
            [sys.executable, "-m", __spec__.name],
            cwd=Path(__file__).parents[2],
            env=os.environ | single | {"CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, folder, *arguments, at=None, after=0, fault="SIGKILL"):
        """The exit status. `fault` is a signal's name, "full disk" or one of `_LOST_READERS`.

        It comes just before a change that matches the glob `at`, once `after` of those have passed.
        """
        sabotage = {"folder": folder, "at": at, "after": after, "fault": fault}
        request = {"arguments": arguments, "log": self.log, "sabotage": sabotage}
        print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
        return int(self._process.stdout.readline())

    @property
    def said(self):
        return self.log.read_text()

    def close(self):
        self._process.communicate()


class _Saboteur:
    """An audit hook, which Python calls just before each file operation."""

    def __init__(self, folder, at, after, fault):
        self.folder, self.at, self.to_pass, self.fault = Path(folder), at, after, fault

    def __call__(self, event, arguments):
        if not (event in _CHANGES and isinstance(arguments[0], str | Path)):
            return
        path = Path(arguments[0])
        if event in ("os.remove", "os.rmdir") and arguments[1] not in (None, -1):
            path = Path(f"/proc/self/fd/{arguments[1]}").resolve() / path
        is_read = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if is_read or not path.is_relative_to(self.folder) or path.name == "run.log":
            return
        change = f"{event.removeprefix('os.')} {path.relative_to(self.folder)}"
        if not fnmatch(change, self.at):
            return
        self.to_pass -= 1
        if self.to_pass == -1:
            print(f"{self.fault} before: {change}", flush=True)
            self._strike(path, is_append=event == "open" and arguments[2] & os.O_APPEND)

    def _strike(self, path, is_append):
        if self.fault == "full disk":
            sys.addaudithook(self._refuse_writes)
            self._refuse_writes("open", (path, None, os.O_CREAT))
        if is_append and self.fault == "SIGKILL":
            with path.open("a") as file:
                file.write('{"step": 1, "half a r')
        connect, name = _LOST_READERS.get(self.fault, (None, self.fault))
        if connect:
            reader, writer = connect()
            os.close(reader)
            for stream in (1, 2):
                os.dup2(writer, stream)
        os.kill(os.getpid(), signal.Signals[name])

    def _refuse_writes(self, event, arguments):
        is_ours = event == "open" and str(arguments[0]).startswith(str(self.folder))
        if is_ours and arguments[2] & os.O_CREAT:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _command(arguments, log, sabotage):
    os.environ["RUN_FOLDER"] = sabotage["folder"]
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    if sabotage["at"] is not None:
        sys.addaudithook(_Saboteur(**sabotage))
    with Path(log).open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    try:
        main(arguments)
        return 0
    except SystemExit as end:
        return end.code
    except BaseException:
        traceback.print_exc()
        return _TRACEBACK
    finally:
        sys.stdout.flush()


def _in_a_fork(request):
    gc.freeze()  # or the fork's collector would copy the whole heap
    if (child := os.fork()) == 0:
        os._exit(_command(**request))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as replies:
        for number, request in enumerate(map(json.loads, sys.stdin)):
            print(_in_a_fork(request) if number else _command(**request), file=replies, flush=True)
    os._exit(0)  # unloading PyTorch takes seconds
