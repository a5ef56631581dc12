"""What supervised training and GRPO both do between steps: log, save and evaluate."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from art_unsloth.backends import adapter
from art_unsloth.backends.loading import Backend
from art_unsloth.backends.memory import PeakMemory
from art_unsloth.backends.trainer import Checkpointing, NotFiniteError
from art_unsloth.errors import RunError
from art_unsloth.runs import files
from art_unsloth.runs.folder import RunFolder
from art_unsloth.runs.step_log import Row, read_rows
from art_unsloth.runs.wandb_log import WandbLog
from art_unsloth.training.evaluation import evaluation_metrics
from art_unsloth.training.health import Alarm, not_finite
from art_unsloth.training.job import Job
from art_unsloth.training.schedule import Schedule
from art_unsloth.training.stopping import StopRequests
from art_unsloth.training.terminal import StepDisplay

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workplace:
    job: Job
    backend: Backend
    folder: RunFolder
    wandb: WandbLog
    stop: StopRequests
    memory: PeakMemory

    def write_adapter(self, folder: Path) -> None:
        adapter.save(self.backend.model, folder)
        self.backend.tokenizer.save_pretrained(folder)

    def at_start(self) -> AbstractContextManager[None]:
        """The model holds the adapter that this folder's stage started from, or none."""
        start = self.folder.start_adapter
        return self.holding(start if start.exists() else None)

    @contextmanager
    def holding(self, saved: Path | None) -> Iterator[None]:
        model = self.backend.model
        with adapter.swapped(model, adapter.snapshot(model)):
            if saved:
                adapter.load(model, saved)
            else:
                adapter.load_any(model, None)
            yield


class Stage:
    """Made after the trainer, which takes the adapter as it finds it for its KL reference."""

    def __init__(
        self,
        place: Workplace,
        trainer: Checkpointing,
        steps: int,
        schedule: Schedule | None = None,
        steps_a_batch: int = 1,
    ) -> None:
        self._place, self._folder, self._trainer = place, place.folder, trainer
        self.step = self._saved_step = place.folder.last_checkpoint_step()
        self.steps, self._schedule, self._steps_a_batch = steps, schedule, steps_a_batch
        self._keep = place.job.config.grpo.save_total_limit
        self._sounded = {row["name"] for row in read_rows(place.folder.alarms)}
        self.display = StepDisplay(self.step, steps)
        self.checkpoint = place.folder.checkpoint(self.step) if self.step else None
        if self.checkpoint:
            adapter.load(place.backend.model, self.checkpoint)
            if schedule:
                schedule.load(self.checkpoint)
            place.folder.prune_checkpoints(self._keep)  # a crash may have broken that off

    @contextmanager
    def training(self) -> Iterator[None]:
        try:
            with self.display.shown():
                yield
        except NotFiniteError:
            cause = f"The gradient of step {self.step + 1} is not finite, and was not applied."
            saved = f"--set model.adapter={self._folder.checkpoint(self.step)} keeps its progress."
            self._write_checkpoint()  # also inside a batch: it is for a new run, not a resume
            self.sound([not_finite(cause, saved if self.step else "")])

    def sound(self, alarms: Iterable[Alarm]) -> None:
        """Each is told once in a run. One that stops it does so whenever it holds."""
        for alarm in sorted(alarms, key=lambda alarm: alarm.stops):
            if alarm.name not in self._sounded:
                self._sounded.add(alarm.name)
                files.append_rows(self._folder.alarms, [{"step": self.step, **asdict(alarm)}])
                self._place.wandb.alert(alarm.name, f"{alarm.cause} {alarm.fix}")
                if not alarm.stops:
                    logger.warning("Alarm: %s\n  Fix: %s", alarm.cause, alarm.fix)
            if alarm.stops:
                self.save()
                raise RunError(alarm.cause, alarm.fix) from None

    def record(self, step: int, metrics: dict[str, float]) -> None:
        self.step, metrics = step, {**metrics, "memory/peak_gib": self._place.memory.gib}
        self._folder.log_metrics(step, metrics)
        self._place.wandb.log_step(step, metrics)
        self.display.step(step, metrics)

    def is_due(self, every: int) -> bool:
        return self.step == self.steps or bool(every and self.step % every == 0)

    def save(self) -> None:
        """Not between two updates on one batch, as a resume could not go on with its rollouts."""
        if self.step == self.steps or self.step % self._steps_a_batch == 0:
            self._write_checkpoint()

    def _write_checkpoint(self) -> None:
        if self.step > self._saved_step:
            with self._folder.new_checkpoint(self.step) as partial:
                self._trainer.save_checkpoint(partial)
                if self._schedule:
                    self._schedule.save(partial)
            self._saved_step = self.step
            self._folder.prune_checkpoints(self._keep)

    @contextmanager
    def between_steps(self) -> Iterator[None]:
        """The weights are those of a finished step, so whatever ends this block, they are kept."""
        try:
            with self._place.stop.safe_to_interrupt():
                yield
        except BaseException:
            self.save()
            raise

    def evaluate(self, measure: Callable[[list[Row] | None], list[Row]]) -> None:
        """`measure` gets the rows of the stage's first evaluation, unless this is it."""
        path = self._folder.evaluation(self.step)
        if path.exists():
            return
        logger.info("Evaluating on what was held out.")
        with self.between_steps():
            rows = measure(read_evaluation(self._folder, 0) if self.step else None)
        metrics = evaluation_metrics(rows, self._place.job.rules.rewards)
        self._folder.log_metrics(self.step, metrics)
        path.parent.mkdir(exist_ok=True)
        files.write_json(path, rows)
        self._place.wandb.log_evaluation(self.step, metrics)
        shown = ", ".join(f"{k.removeprefix('eval/')} {value:.3f}" for k, value in metrics.items())
        logger.info("Held out, at step %d: %s", self.step, shown)


def read_evaluation(folder: RunFolder, step: int) -> list[Row]:
    return json.loads(folder.evaluation(step).read_bytes())
