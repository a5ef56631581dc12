"""Driving a Transformers trainer one optimizer step at a time."""

import contextvars
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import greenlet
import torch
from transformers import PrinterCallback, TrainerCallback

from art_unsloth.backends import adapter
from art_unsloth.errors import NotFiniteError


class FiniteGradients(TrainerCallback):
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        if self._trainer.accelerator.scaler is not None:
            return  # float16's loss scaler provokes overflows, and skips those steps itself
        weights = adapter.parameters(self._trainer.model).values()
        if not torch.nn.utils.get_total_norm(
            [w.grad for w in weights if w.grad is not None]
        ).isfinite():
            raise NotFiniteError


class _PauseAtStart(TrainerCallback):
    def on_train_begin(self, *_: Any, lr_scheduler: Any, **__: Any) -> None:
        # A checkpoint holds its next step's rate, which is 0 at the end of a run now made longer.
        if lr_scheduler.last_epoch > 0:
            lr_scheduler.last_epoch -= 1
            lr_scheduler.step()
        _pause(None)


def _pause(result: object) -> None:
    caller = greenlet.getcurrent().parent
    assert caller
    caller.switch(result)


class Stepping:
    """Lets the caller own the loop of a Transformers trainer, which takes one step at a time.

    Unsloth wraps `train()` in set-up and speed-ups of its own, so that method cannot be left out.
    It runs as a greenlet instead, which is a coroutine on this same thread, and pauses before its
    first step and after each one.
    """

    def take_over(self: Any) -> None:
        self.remove_callback(PrinterCallback)
        self.add_callback(FiniteGradients(self))
        self.add_callback(_PauseAtStart())

    @contextmanager
    def running(self: Any, checkpoint: Path | None = None) -> Iterator[None]:
        """Set up the optimizer and the schedule, as they were at the checkpoint."""
        self._train = greenlet.greenlet(self.train)
        self._train.gr_context = contextvars.copy_context()
        self._train.switch(resume_from_checkpoint=checkpoint and str(checkpoint))
        try:
            yield
            if self.control.should_training_stop:
                self._train.switch()  # so that it frees what it holds
        finally:
            self._train.throw()

    def take_step(self: Any) -> dict[str, float]:
        return self._train.switch()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Transformers calls this after each optimizer step, and once at the end."""
        if "loss" in logs:
            _pause({name: float(logs[name]) for name in ("loss", "grad_norm", "learning_rate")})

    def save_checkpoint(self: Any, folder: Path) -> None:
        adapter.save(self.model, folder)
        self._save_optimizer_and_scheduler(str(folder))
        self._save_scaler(str(folder))
        self._save_rng_state(str(folder))
        self.state.save_to_json(str(folder / "trainer_state.json"))
