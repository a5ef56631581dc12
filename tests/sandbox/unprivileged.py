"""The sandbox's tests once more, in a process that gives up root if it has it."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from art_unsloth.coding import sandbox as sandbox_module
from art_unsloth.coding.sandbox import Sandbox
from art_unsloth.config.schema import SandboxSettings
from tests.sandbox import test_sandbox as tests

NOBODY = 65534


def usable_python():
    """Root's own may lie in a folder that is closed to others."""
    for python in (sys.executable, "/usr/bin/python3"):
        try:
            subprocess.run([python, "-PsS", "-c", "import ctypes"], env={}, cwd="/", check=True)
        except (OSError, subprocess.CalledProcessError):
            continue
        return python
    raise SystemExit("No Python 3.11 is open to an unprivileged user.")


def give_up_root(folder):
    sandbox_module._SERVER = (
        shutil.copytree(sandbox_module._SERVER.parent, folder / "sandbox") / "server.py"
    )
    for path in (folder, *folder.rglob("*")):
        os.chown(path, NOBODY, NOBODY)
    Sandbox()  # imports what it needs while that can still be read
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    os.chdir(folder)
    tempfile.tempdir = str(folder)
    sys.executable = usable_python()


def main():
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        if os.getuid() == 0:
            give_up_root(Path(folder))
        sandbox = Sandbox(SandboxSettings(memory_mib=256, output_mib=8))
        unconfined = Sandbox(SandboxSettings(unconfined=True))
        tests.test_large_results_and_the_standard_library(sandbox)
        tests.test_a_script_reads_its_input_and_may_use_threads_and_its_scratch_folder(sandbox)
        tests.test_a_scratch_folder_is_removed_even_if_its_program_locked_it(sandbox)
        for body in tests.REFUSED:
            own = Path(tempfile.mkdtemp(dir=folder))
            tests.test_what_works_unconfined_is_refused(sandbox, unconfined, own, body)
        for limit in tests.LIMITS:
            tests.test_a_limit_or_an_early_exit_costs_one_input(sandbox, *limit)
    print(f"all held for user {os.getuid()}")


if __name__ == "__main__":
    main()
