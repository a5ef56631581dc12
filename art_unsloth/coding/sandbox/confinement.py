"""What a forked child does to itself before it runs a program. It imports nothing of ours."""

import ctypes
import os
import resource
import signal
import struct
import sys
import sysconfig

_libc = ctypes.CDLL(None, use_errno=True)

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # Landlock's, on every architecture
_WRITE_FILE, _READ_FILE, _READ_DIR = 2, 4, 8
_REMOVE_DIR, _REMOVE_FILE, _MAKE_DIR, _MAKE_FILE = 16, 32, 128, 256
_EVERY_RIGHT = 2**13 - 1  # of Landlock's first version, which WSL2 has too
_READ = _READ_FILE | _READ_DIR
_SCRATCH = _READ | _WRITE_FILE | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_FILE
_SET_PARENT_DEATH_SIGNAL, _SET_SECCOMP, _SET_NO_NEW_PRIVILEGES = 1, 22, 38
_FILTER_MODE = 2
_MOST_OPEN_FILES = 32

# Python's own library, and the shared libraries that its modules load.
_READABLE = {
    *(path for path in sys.path if path.startswith((sys.base_prefix, sys.base_exec_prefix))),
    *(sysconfig.get_config_var("LIBDIR") or "/lib", "/lib", "/lib64", "/usr/lib", "/usr/lib64"),
}
_FILES = {
    "/etc/ld.so.cache": _READ_FILE,
    "/dev/urandom": _READ_FILE,
    "/dev/null": _READ_FILE | _WRITE_FILE,
}


def limit(memory_bytes: int, file_bytes: int) -> None:
    limits = {
        resource.RLIMIT_AS: memory_bytes,
        resource.RLIMIT_FSIZE: file_bytes,
        resource.RLIMIT_NOFILE: _MOST_OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, most in limits.items():
        hard = resource.getrlimit(kind)[1]
        most = most if hard == resource.RLIM_INFINITY else min(most, hard)
        resource.setrlimit(kind, (most, most))
    if sys.platform == "linux":
        _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)


def confine(scratch: str, seccomp_filter: bytes) -> None:
    """Raises OSError where the kernel lacks Landlock or seccomp."""
    _prctl(_SET_NO_NEW_PRIVILEGES, 1)
    ruleset = _call(
        "Landlock", _libc.syscall, _CREATE_RULESET, struct.pack("Q", _EVERY_RIGHT), 8, 0
    )
    for path, rights in {**dict.fromkeys(_READABLE, _READ), **_FILES, scratch: _SCRATCH}.items():
        if os.path.exists(path) and (path in _FILES or os.path.isdir(path)):  # noqa: PTH110, PTH112
            handle = os.open(path, os.O_PATH)
            _call(
                "Landlock",
                _libc.syscall,
                _ADD_RULE,
                ruleset,
                1,
                struct.pack("=Qi", rights, handle),
                0,
            )
            os.close(handle)
    _call("Landlock", _libc.syscall, _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
    instructions = ctypes.create_string_buffer(seccomp_filter, len(seccomp_filter))
    program = struct.pack("HP", len(seccomp_filter) // 8, ctypes.addressof(instructions))
    _call("seccomp", _libc.prctl, _SET_SECCOMP, _FILTER_MODE, program, 0, 0)


def _prctl(option: int, value: int) -> None:
    _call("prctl", _libc.prctl, option, value, 0, 0, 0)


def _call(what: str, function: "ctypes._NamedFuncPointer", *arguments: int | bytes) -> int:
    result = function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result < 0:
        raise OSError(f"{what}: {os.strerror(ctypes.get_errno())}")
    return result
