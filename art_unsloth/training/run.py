"""A run in progress: what it logs, saves and reports between its steps."""

import logging
import math
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from art_unsloth.backends.choice import load_backend
from art_unsloth.config.schema import WandbSettings
from art_unsloth.errors import NotFiniteError, RunError
from art_unsloth.rewards.scoring import Groups
from art_unsloth.runs import files
from art_unsloth.runs.files import Row, read_rows
from art_unsloth.runs.folder import RunFolder
from art_unsloth.runs.wandb_log import WandbLog
from art_unsloth.training.alarms import Alarm, not_finite
from art_unsloth.training.clock import OUT_OF_TIME, Clock
from art_unsloth.training.failures import explaining_failures
from art_unsloth.training.job import Job
from art_unsloth.training.seen import record_seen
from art_unsloth.training.task_queue import TaskQueue
from art_unsloth.training.terminal import StepDisplay, StopRequests
from art_unsloth.types import Task

if TYPE_CHECKING:  # these import torch, which has to come after Unsloth
    from art_unsloth.backends.backend import Backend
    from art_unsloth.backends.memory import PeakMemory
    from art_unsloth.backends.stepping import Stepping

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunResult:
    folder: Path
    adapter: Path  # `adapt` leaves none here, but one beside each problem's result
    summary: dict[str, Any]


def load_model(job: Job, cleanup: ExitStack) -> "Backend":
    """Its scratch files, and a vLLM server that it starts, go with `cleanup`."""
    scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="art-unsloth-")))
    logger.info("Loading %s.", job.config.model.name)
    with explaining_failures(job.config, is_loading=True):
        length, budget = job.context_length, job.budget
        return load_backend(job.choice, job.config, job.chat, length, scratch, cleanup, budget)


@dataclass
class Run:
    job: Job
    backend: "Backend"
    folder: RunFolder
    wandb: WandbLog
    stop: StopRequests
    memory: "PeakMemory"
    clock: Clock
    summary: dict[str, Any] = field(default_factory=dict)
    step: int = 0  # the steps taken so far
    saved_step: int = 0
    deadline: float = math.inf  # by time.monotonic(), for the whole run with its last evaluation
    stage_deadline: float = math.inf  # for the steps of a warm start
    doubts_evaluations: bool = True  # whether those in its folder are made again

    @property
    def result(self) -> RunResult:
        return RunResult(self.folder.path, self.folder.adapter, self.summary)

    def warm_start_stage(self) -> "Run":
        """It has a folder of its own, and no W&B log, where its steps would collide with GRPO's."""
        own, off = self.folder.warm_start, WandbSettings(mode="disabled")
        own.path.mkdir(exist_ok=True)
        silent = WandbLog(off, folder=own.path, config={}, run_id="", logged_through=None)
        is_main_part = self.job.is_rescued and not self.job.has_hints  # GRPO will add little
        now, share = time.monotonic(), 0.75 if is_main_part else 0.5  # of the time that is left
        deadline = now + share * (self.deadline - now)
        return replace(
            self,
            folder=own,
            wandb=silent,
            summary={},
            step=0,
            saved_step=0,
            stage_deadline=deadline,
        )

    def restore(
        self, trainer: "Stepping", steps: int, queue: TaskQueue | None = None, per_batch: int = 1
    ) -> None:
        """Go to the last checkpoint, if there is one. `per_batch` steps share their rollouts."""
        self._trainer, self.steps, self._queue, self._per_batch = trainer, steps, queue, per_batch
        self.step = self.saved_step = self.folder.last_checkpoint_step()
        self._display = StepDisplay(self.step, steps)
        self._checkpoint = self.folder.checkpoint(self.step) if self.step else None
        if self._checkpoint:
            self.backend.load_adapter(self._checkpoint)
            if queue:
                queue.load(self._checkpoint)
            # A crash may have broken this off.
            self.folder.prune_checkpoints(self.job.config.grpo.save_total_limit)

    @contextmanager
    def training(self) -> Iterator[None]:
        """The trainer takes steps inside this block."""
        try:
            with self._display.shown(), self._trainer.running(self._checkpoint):
                yield
        except NotFiniteError:
            cause = f"The gradient of step {self.step + 1} is not finite, and was not applied."
            saved = f"--set model.adapter={self.folder.checkpoint(self.step)} keeps its progress."
            self._write_checkpoint()  # also inside a batch: it is for a new run, not a resume
            self.raise_alarms([not_finite(cause, saved if self.step else "")])

    def steps_left(self, until: int | None = None) -> Iterator[int]:
        while self.step < min(self.steps, until or self.steps):
            yield self.step + 1

    def end_early(self, reason: str) -> None:
        """The step just taken becomes the last one."""
        if self.step < self.steps:
            logger.info("This stage ends at step %d of %d, as %s.", self.step, self.steps, reason)
            self.steps, self.summary["ended_early"] = self.step, reason
            if self.folder.info():  # a warm start's folder has no record of its own
                self.folder.record(ended_early_at=self.step)

    def is_due(self, every: int) -> bool:
        return self.step == self.steps or bool(every and self.step % every == 0)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Ctrl-C takes effect at once here. Whatever ends the block, the last step is saved."""
        try:
            with self.stop.safe_to_interrupt():
                yield
        except BaseException:
            self.save()
            raise

    def record(self, step: int, metrics: dict[str, float]) -> None:
        self.step, metrics = step, {**metrics, "memory/peak_gib": self.memory.gib}
        self.folder.log_metrics(step, metrics)
        self.wandb.log_step(step, metrics)
        self._display.step(step, metrics)
        self.clock.record()
        self.end_if_out_of_time(metrics)

    def end_if_out_of_time(self, last_step: dict[str, float]) -> None:
        latest = self.deadline - self.clock.seconds_needed(self.job, last_step)
        if time.monotonic() > min(latest, self.stage_deadline):
            self.end_early(OUT_OF_TIME)

    def show_rollouts(self, groups: Groups) -> None:
        self._display.sample(groups[0][0])
        self.wandb.log_completions(self.step, [rollout for group in groups for rollout in group])

    def raise_alarms(self, alarms: Iterable[Alarm]) -> None:
        """Each is reported once in a run. One that stops the run does so whenever it holds."""
        for alarm in sorted(alarms, key=lambda alarm: alarm.stops):
            if all(row["name"] != alarm.name for row in read_rows(self.folder.alarms)):
                files.append_rows(self.folder.alarms, [{"step": self.step, **asdict(alarm)}])
                self.wandb.alert(alarm.name, f"{alarm.cause} {alarm.fix}")
                if not alarm.stops:
                    logger.warning("Alarm: %s\n  Fix: %s", alarm.cause, alarm.fix)
            if alarm.stops:
                self.save()
                raise RunError(alarm.cause, alarm.fix) from None

    def save(self) -> None:
        """Not between two updates on one batch, as a resume could not go on with its rollouts."""
        is_new = self.step > self.saved_step
        if is_new and (self.step == self.steps or self.step % self._per_batch == 0):
            self._write_checkpoint()

    def _write_checkpoint(self) -> None:
        if self.step > self.saved_step:
            with self.folder.new_checkpoint(self.step) as partial:
                self._trainer.save_checkpoint(partial)
                if self._queue:
                    self._queue.save(partial)
            self.saved_step = self.step
            self.folder.prune_checkpoints(self.job.config.grpo.save_total_limit)

    def keep_adapter(
        self,
        folder: Path,
        seen: Iterable[Task] = (),
        records: dict[str, Row] | None = None,
        has_learned_transcripts: bool = True,
    ) -> None:
        """With the digests of the tasks that shaped it, and with `records` as JSON files."""
        with files.whole_folder(folder) as partial:
            self.backend.save_adapter(partial)
            record_seen(partial, self.job, seen, has_learned_transcripts)
            for name, content in (records or {}).items():
                files.write_json(partial / name, content)

    def at_start(self) -> AbstractContextManager[None]:
        """Inside the block, the model has the adapter that this stage started from, or none."""
        start = self.folder.start_adapter
        return self.backend.using_adapter(start if start.exists() else None)
