"""The clean process that each program is forked from. It is run as `python -PsS server.py`.

It only passes file descriptors on, and never reads a program, an input or a result. So a child
finds nothing of an earlier one in the memory that it inherits.
"""

import atexit
import builtins
import json
import os
import signal
import socket
import sys
import traceback
import types
from typing import Any, BinaryIO

sys.path.insert(0, os.path.dirname(__file__))  # noqa: PTH120
import confinement
import values

del sys.path[0]

# What most programs import, loaded once here to save each of them the time.
_PRELOADED = "bisect collections functools heapq itertools linecache math random re string typing"
_PROGRAM = "<program>"


def _run(job: dict[str, Any], requests: BinaryIO, results: int) -> None:
    sys.set_int_max_str_digits(0)
    sys.modules["random"].seed()  # or every child would draw the same numbers
    sys.argv = [_PROGRAM]
    vars(builtins).update(exit=sys.exit, quit=sys.exit)  # -S leaves them out
    sys.modules["linecache"].cache[_PROGRAM] = (0, None, job["code"].splitlines(True), _PROGRAM)
    if job["function"]:
        _answer_calls(job, requests, os.fdopen(results, "wb"))
        return
    with open("stdin", "w+", encoding="utf-8", errors="replace") as file:  # noqa: PTH123
        file.write(job["stdin"])
        file.seek(0)
        os.dup2(file.fileno(), 0)
    os.unlink("stdin")  # noqa: PTH108
    for stream in (1, 2) if job["show_errors"] else (1,):
        os.dup2(results, stream)
    _run_script(job["code"])


def _module(name: str) -> dict[str, Any]:
    """Dataclasses and unittest look a program up among the modules."""
    sys.modules[name] = types.ModuleType(name)
    return vars(sys.modules[name])


def _run_script(code: str) -> None:
    status = 0
    try:
        exec(compile(code, _PROGRAM, "exec"), _module("__main__"))
        if threading := sys.modules.get("threading"):  # solutions use one for its deeper stack
            for thread in threading.enumerate()[1:]:
                thread.join()
    except SystemExit as exit_:
        status = int(bool(exit_.code))
    except BaseException as error:
        _flush()
        inner = error.__traceback__ and error.__traceback__.tb_next
        traceback.print_exception(type(error), error, inner)
        status = 1
    atexit._run_exitfuncs()
    _flush()
    os._exit(status)


def _flush() -> None:
    if not getattr(sys.stdout, "closed", False):
        sys.stdout.flush()


def _answer_calls(job: dict[str, Any], requests: BinaryIO, results: BinaryIO) -> None:
    function = None
    for line in requests:
        try:
            if function is None:
                scope = _module("program")
                exec(compile(job["code"], _PROGRAM, "exec"), scope)
                function = eval(job["function"], scope)
            answer = b"=" + values.encode(function(*values.decode(line)))
        except BaseException as error:
            answer = b"!" + values.encode(f"{type(error).__name__}: {error}"[:500])
        results.write(answer + b"\n")
        results.flush()


def _be_child(requests: int, results: int, seccomp_filter: bytes) -> None:
    reader = os.fdopen(requests, "rb")
    job = json.loads(reader.readline())
    try:
        os.chdir(job["scratch"])
        confinement.limit(job["memory_bytes"], job["output_bytes"])
        if seccomp_filter:
            confinement.confine(job["scratch"], seccomp_filter)
    except OSError as error:
        os.write(results, f"{error}\n".encode())
        return
    os.write(results, b"\n")  # before any of the program's code, so the program cannot forge it
    _run(job, reader, results)


def _serve(control: socket.socket, seccomp_filter: bytes) -> None:
    for name in _PRELOADED.split():
        __import__(name)
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        if (child := os.fork()) == 0:
            try:
                control.close()
                _be_child(descriptors[0], descriptors[1], seccomp_filter)
            finally:
                os._exit(1)
        for descriptor in descriptors:
            os.close(descriptor)
        control.recv(1)  # the caller is done with the child, or has died
        os.kill(child, signal.SIGKILL)
        control.sendall(b"0" if os.waitpid(child, 0)[1] == 0 else b"1")


if __name__ == "__main__":
    descriptor, compiled, set_up, *libraries = sys.argv[1:]
    sys.path += libraries
    confinement.READABLE.update(libraries)
    exec(set_up, {})
    _serve(socket.socket(fileno=int(descriptor)), bytes.fromhex(compiled))
