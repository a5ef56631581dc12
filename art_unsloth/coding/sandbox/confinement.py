"""What a program may do: its resource limits, its files (Landlock) and its system calls (seccomp).

The forked child applies all three to itself. server.py imports this, so it imports nothing of ours.
"""

import ctypes
import errno
import fcntl
import functools
import os
import resource
import signal
import struct
import sys
import sysconfig

_libc = ctypes.CDLL(None, use_errno=True)

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # Landlock's system call numbers
_WRITE_FILE, _READ_FILE, _READ_DIR = 2, 4, 8
_REMOVE_DIR, _REMOVE_FILE, _MAKE_DIR, _MAKE_FILE = 16, 32, 128, 256
_EVERY_RIGHT = 2**13 - 1  # of Landlock's first version, which WSL2 has too
_READ = _READ_FILE | _READ_DIR
_SCRATCH = _READ | _WRITE_FILE | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_FILE
_SET_PARENT_DEATH_SIGNAL, _SET_SECCOMP, _SET_NO_NEW_PRIVILEGES = 1, 22, 38
_FILTER_MODE = 2
_MOST_OPEN_FILES = 32

# Python's own library, and the shared libraries that its modules load.
READABLE = {
    *(path for path in sys.path if path.startswith((sys.base_prefix, sys.base_exec_prefix))),
    *(sysconfig.get_config_var("LIBDIR") or "/lib", "/lib", "/lib64", "/usr/lib", "/usr/lib64"),
}
_FILES = {
    "/etc/ld.so.cache": _READ_FILE,
    "/dev/urandom": _READ_FILE,
    "/dev/null": _READ_FILE | _WRITE_FILE,
}
_ALLOWED_CALLS = """
    read readv pread64 write writev pwrite64 lseek close dup dup2 dup3 pipe2 ftruncate
    stat lstat fstat newfstatat statx access faccessat faccessat2 readlink readlinkat getdents64
    getcwd chdir mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2
    brk mmap munmap mremap mprotect madvise futex set_robust_list rseq sched_yield
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall alarm setitimer
    clock_gettime clock_getres gettimeofday time times getrusage nanosleep clock_nanosleep
    poll ppoll select pselect6 getrandom getpid gettid getuid geteuid getgid getegid
    exit exit_group
""".split()  # noqa: SIM905
_CLONE_THREAD = 0x10000
# Not F_SETOWN, through which a file can send signals to another process.
_FCNTL = (fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC)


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
    for path, rights in {**dict.fromkeys(READABLE, _READ), **_FILES, scratch: _SCRATCH}.items():
        if os.path.exists(path) and (path in _FILES or os.path.isdir(path)):  # noqa: PTH110, PTH112
            handle = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", rights, handle)
            _call("Landlock", _libc.syscall, _ADD_RULE, ruleset, 1, rule, 0)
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


@functools.cache
def compiled_filter() -> bytes:
    """Runs outside the sandbox. Any system call that is not allowed here fails."""
    import tempfile

    import pyseccomp as seccomp

    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EACCES))

    def allow(name: str, *conditions: object) -> None:
        rules.add_rule(seccomp.ALLOW, name, *conditions)

    for name in _ALLOWED_CALLS:
        allow(name)
    for command in _FCNTL:
        allow("fcntl", seccomp.Arg(1, seccomp.EQ, command))
    for name, flags in (("open", 1), ("openat", 2)):
        # Before its third version, Landlock lets a file that is opened for reading be emptied.
        allow(name, seccomp.Arg(flags, seccomp.MASKED_EQ, os.O_TRUNC, 0))
        for mode in (os.O_WRONLY, os.O_RDWR):
            allow(name, seccomp.Arg(flags, seccomp.MASKED_EQ, os.O_ACCMODE, mode))
    allow("prlimit64", seccomp.Arg(0, seccomp.EQ, 0), seccomp.Arg(2, seccomp.EQ, 0))  # only to read
    allow("clone", seccomp.Arg(0, seccomp.MASKED_EQ, _CLONE_THREAD, _CLONE_THREAD))
    rules.add_rule(seccomp.ERRNO(errno.ENOSYS), "clone3")  # so that threads fall back on clone
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
