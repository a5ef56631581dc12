"""A process other than the first of a launch: it plays and computes what it is handed."""

import traceback
from collections import Counter
from typing import Any, NoReturn

from art_unsloth.backends.link import Link
from art_unsloth.backends.loading import Backend
from art_unsloth.backends.trainer import Work
from art_unsloth.errors import ExplainedError, RunError, describe
from art_unsloth.rewards.building import judge_of
from art_unsloth.training.failures import explaining_failures
from art_unsloth.training.guard import guard_sampler
from art_unsloth.training.job import Job
from art_unsloth.training.stopping import StopRequests
from art_unsloth.training.team import Play, Played, identity, without_tasks


class _DismissedError(Exception):
    """Carries the run's result out of the trainer's loop."""


class Assistant:
    def __init__(self, link: Link, job: Job, backend: Backend) -> None:
        self._link, self._job, self._backend = link, job, backend
        link.send(0, identity(job))
        link.spread_adapter(backend.model)
        self._trainer = backend.make_trainer(job.config)

    def run(self) -> Any:
        """Returns the first process's result."""
        guard_sampler(self._backend.sampler, self._trainer, self._job.probe_prompt())
        # The launcher passes Ctrl-C on to all, and the first may need us to end its step.
        with (stop := StopRequests(is_quiet=True)).listening():
            try:
                # Inside the trainer's first step, its model and its precision are set up.
                self._trainer.run(self._serve, lambda *_: None)
            except _DismissedError:
                pass
            except RunError:
                if not stop.requested:
                    raise
                raise KeyboardInterrupt from None
        return self._result

    def _serve(self, _step: int) -> NoReturn:
        link, model = self._link, self._backend.model
        while isinstance(message := link.receive(0), tuple):
            order, is_stale = message
            if is_stale:
                link.spread_adapter(model)
            link.send(0, result := self._carry_out(order))
            if isinstance(order, Work) and not isinstance(result, Exception):
                link.sum_gradients(model)
                model.zero_grad()
        self._result = message
        raise _DismissedError

    def _carry_out(self, order: Play | Work) -> Any:
        """A failure goes to the first process, which saves the run and reports it."""
        try:
            with explaining_failures(self._job.config):
                return self._play(order) if isinstance(order, Play) else self._backward(order)
        except ExplainedError as error:
            return error
        except Exception as error:
            traceback.print_exc()
            return RunError(f"Another process failed: {describe(error)}", "Mend it, and resume.")

    def _play(self, order: Play) -> Played:
        judge = judge_of(self._job.rules.rewards)
        counted = judge.counts.copy() if judge else Counter[str]()
        with self._backend.sampler.session():
            groups = without_tasks(order.run(self._job, self._backend.sampler, None))
        if judge is None:
            return Played(groups, counted, (0, ""))
        return Played(groups, judge.counts - counted, (judge.failures_in_a_row, judge.last_failure))

    def _backward(self, work: Work) -> tuple[float, dict[str, list[float]]]:
        self._trainer.measured.clear()
        return float(self._trainer.backward(work)), dict(self._trainer.measured)
