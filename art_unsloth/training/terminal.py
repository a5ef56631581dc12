"""What a run shows on stderr, and how it takes Ctrl-C. No text is ever read as markup."""

import logging
import os
import re
import shlex
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from types import FrameType

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from art_unsloth.types import Rollout

logger = logging.getLogger(__name__)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would end the process


_console = _Console(stderr=True, soft_wrap=True)
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SAMPLE_CHARACTERS = 400
_copies: list[Path] = []


def as_plain_text(text: str) -> str:
    return _CONTROL_CODES.sub("\ufffd", text)


def program_name() -> str:
    """How the user started this program, for the commands that it suggests."""
    started = Path(sys.argv[0])
    is_script = started.name == "train_agent.py"
    return f"python {shlex.quote(str(started))}" if is_script else "art-unsloth"


def say(text: str, style: str = "") -> None:
    text = as_plain_text(text)
    with _outliving_the_reader():
        _console.print(Text(text, style))
    for path in _copies:
        # A full disk must not hide its own message.
        with suppress(OSError), path.open("a", encoding="utf-8", errors="replace") as file:
            print(text, file=file)


@contextmanager
def _outliving_the_reader() -> Iterator[None]:
    """Ctrl-C ends a `tee` first, and a terminal may close. The run still has to be saved."""
    try:
        yield
    except OSError:
        with suppress(OSError), Path(os.devnull).open("w") as nowhere:
            for stream in (1, 2) if os.path.sameopenfile(1, 2) else (2,):
                os.dup2(nowhere.fileno(), stream)


@contextmanager
def copying_to(path: Path) -> Iterator[None]:
    """Append what is said to a file too, for those who cannot see this terminal."""
    _copies.append(path)
    try:
        yield
    finally:
        _copies.remove(path)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "")


def show_log_messages() -> None:
    logger = logging.getLogger("art_unsloth")
    if not logger.handlers:
        logger.addHandler(_Handler())
        logger.setLevel(logging.INFO)
        logger.propagate = False


class StepDisplay:
    """A line for each step, with a bar below the lines where there is a terminal."""

    def __init__(self, done: int, total: int) -> None:
        self._total = total
        self._seconds_a_step: float | None = None
        columns = (
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
        )
        self._bar = Progress(
            *columns, console=_console, transient=True, disable=not _console.is_terminal
        )
        self._task = self._bar.add_task("", total=total, completed=done)

    @contextmanager
    def shown(self) -> Iterator[None]:
        with _outliving_the_reader():
            self._bar.start()
        try:
            yield
        finally:
            with _outliving_the_reader():
                self._bar.stop()

    def step(self, step: int, metrics: dict[str, float]) -> None:
        seconds = metrics["step_time"]
        self._seconds_a_step = 0.8 * (self._seconds_a_step or seconds) + 0.2 * seconds
        left = f"{timedelta(seconds=round(self._seconds_a_step * (self._total - step)))} left"
        say(f"step {step}/{self._total}  {_headline(metrics)}  {seconds:.1f} s  {left}")
        self._bar.update(self._task, completed=step, description=left)

    def sample(self, rollout: Rollout) -> None:
        for asked in rollout.messages[: rollout.opening_length][-1:]:
            say(f"  prompt: {_shortened(asked['content'])}", "dim")
        for call in rollout.tool_calls:
            say(f"  call: {_shortened(f'{call.name} {call.arguments}')}", "dim")
        say(f"  reply (total {rollout.total:.2f}): {_shortened(rollout.text)}", "dim")


def _headline(metrics: dict[str, float]) -> str:
    if "reward" not in metrics:
        return f"loss {metrics['loss']:.3f}"
    terms = ", ".join(
        f"{key.removeprefix('rewards/').removesuffix('/mean')} {value:.2f}"
        for key, value in metrics.items()
        if key.startswith("rewards/") and key.endswith("/mean")
    )
    line = (
        f"reward {metrics['reward']:.3f} ({terms})  dead groups {metrics['dead_groups']:.0%}  "
        f"{metrics['completions/mean_length']:.0f} tokens"
    )
    if "tools/calls" in metrics:
        line += f"  {metrics['tools/calls']:.1f} calls, {metrics['tools/errors']:.1f} failed"
    return line


def _shortened(text: str) -> str:
    text, half = " ".join(text.split()), _SAMPLE_CHARACTERS // 2
    return text if len(text) <= _SAMPLE_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


class StopRequests:
    """Ctrl-C, SIGTERM and a closed terminal, held back while the weights or the folder change."""

    def __init__(self, is_quiet: bool = False) -> None:
        self.requested, self._is_quiet = False, is_quiet
        self._is_safe = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM] if is_main else []
        if is_main and os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)  # unless under nohup
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def safe_to_interrupt(self) -> Iterator[None]:
        """In this block a request raises KeyboardInterrupt at once, as does an earlier one."""
        self._is_safe = True
        try:
            if self.requested:
                raise KeyboardInterrupt
            yield
        finally:
            self._is_safe = False

    def _on_signal(self, _number: int, _frame: FrameType | None) -> None:
        if not (self.requested or self._is_safe or self._is_quiet):
            logger.warning("Stopping as soon as this step is saved.")
        self.requested = True
        if self._is_safe:
            self._is_safe = False  # a second Ctrl-C must not break into the save
            raise KeyboardInterrupt
