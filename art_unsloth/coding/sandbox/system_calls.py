"""The system calls that a program may make, as a seccomp filter. Any other fails."""

import errno
import fcntl
import functools
import os
import tempfile

_ALLOWED = """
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


@functools.cache
def compiled_filter() -> bytes:
    import pyseccomp as seccomp

    rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.EACCES))

    def allow(name: str, *conditions: object) -> None:
        rules.add_rule(seccomp.ALLOW, name, *conditions)

    for name in _ALLOWED:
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
