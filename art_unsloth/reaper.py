"""A small program that ends what a trainer has started, once the trainer is killed.

After kill -9 the trainer can end nothing itself. Its children are known by three signs, as each
misses some: they were seen as its descendants, they have its mark in their environment, or they
are forks and still hold this program's input open. It imports nothing of ours.
"""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

MARK = "ART_UNSLOTH_TRAINER"  # empty in processes that see to their own end
_POLL_SECONDS, _GRACE_SECONDS = 0.5, 2


def reap(trainer_pid: int, mark: str) -> None:
    seen, began = set[psutil.Process](), psutil.Process().create_time()
    while os.getppid() == trainer_pid:
        with suppress(psutil.Error):
            seen = {each for each in seen if each.is_running()}
            for child in psutil.Process(trainer_pid).children():
                if child.create_time() >= began:  # not the shell's `> >(tee log)`
                    seen.update([child, *child.children(recursive=True)])
        time.sleep(_POLL_SECONDS)
    pipe, strays = f"pipe:[{os.fstat(0).st_ino}]", []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            own = process.environ().get(MARK)
            files = Path(f"/proc/{process.pid}/fd").glob("*")
            is_ours = process in seen or own == mark or pipe in (str(x.readlink()) for x in files)
            if is_ours and own != "" and process.pid != os.getpid():
                process.terminate()
                strays.append(process)
    for process in psutil.wait_procs(strays, _GRACE_SECONDS)[1]:
        with suppress(psutil.Error):
            process.kill()


if __name__ == "__main__":
    reap(int(sys.argv[1]), sys.argv[2])
