"""Finding a process in which Transformers is as its makers shipped it."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

from art_unsloth.backends.choice import hush_libraries
from art_unsloth.children import dying_with_parent
from art_unsloth.deploy.export.destination import Destination
from art_unsloth.deploy.export.options import Options
from art_unsloth.deploy.export.results import Check
from art_unsloth.errors import ExplainedError, RunError
from art_unsloth.runs.trained import Trained
from art_unsloth.training.terminal import show_log_messages

Order = tuple[Trained, Options, Destination, Path, Path]  # the arguments of `write_checked`


def write_unpatched(order: Order) -> Check:
    """Unsloth patches a process for good, so an export after its training needs another one."""
    if "unsloth" not in sys.modules:
        return _write(order)
    file = order[-1] / "answer"
    done = subprocess.run(
        [sys.executable, "-P", "-c", f"import {__name__} as child; child.answer()", file],
        input=pickle.dumps(order),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        preexec_fn=dying_with_parent(),
    )
    if done.returncode:
        cause = f"The process that writes the export ended with status {done.returncode}."
        raise RunError(cause, "Check the free memory and disk space, and its messages above.")
    outcome = pickle.loads(file.read_bytes())
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _write(order: Order) -> Check:
    hush_libraries()
    from art_unsloth.deploy.export.exporting import write_checked  # loads torch

    return write_checked(*order)


def answer() -> None:
    """What the other process runs."""
    file = Path(sys.argv[1])
    show_log_messages()
    try:
        file.write_bytes(pickle.dumps(_write(pickle.load(sys.stdin.buffer))))
    except ExplainedError as error:
        file.write_bytes(pickle.dumps(error))
