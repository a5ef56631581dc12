"""One problem, from a fresh adapter. This imports TRL, so after Unsloth."""

import dataclasses
import itertools
import logging
import random
import statistics
import time
from collections.abc import Iterator, Sequence

from art_unsloth.backends.trainer import NotFiniteError
from art_unsloth.coding.problems import Statement
from art_unsloth.errors import RunError, excerpt
from art_unsloth.rewards.scoring import assign_advantages
from art_unsloth.rollout.episodes import play
from art_unsloth.testtime.attempt import Attempt, Cycle
from art_unsloth.testtime.executing import Executor
from art_unsloth.testtime.exercises import Exercises, draw_exercises, make_exercises
from art_unsloth.testtime.marking import Marker
from art_unsloth.testtime.triples import collect_triples
from art_unsloth.training.metrics import rollout_metrics
from art_unsloth.training.stage import Workplace
from art_unsloth.training.terminal import StepDisplay
from art_unsloth.types import Rollout, Task

logger = logging.getLogger(__name__)


class _DoneError(Exception):
    """The way out of the trainer's loop before its last step."""


class Adaptation:
    """One trainer takes all the cycles' steps, so its optimizer and KL reference carry on."""

    def __init__(
        self, statement: Statement, place: Workplace, executor: Executor, steps_before: int
    ) -> None:
        self._statement, self._place, self._executor = statement, place, executor
        self._job, self._settings = place.job, place.job.config.adapt
        self._sampler, self._steps_before = place.backend.sampler, steps_before
        self._marker = Marker(statement, executor, self._job.config)
        self._rules = dataclasses.replace(self._job.rules, rewards=self._marker.rewards())
        self._display = StepDisplay(0, self._job.steps)
        self._queue: Iterator[Task] = iter(())
        self._groups: list[list[Rollout]] = []
        self._measured: dict[str, float] = {}
        self._began, self._best, self._stalled = 0.0, 0.0, 0
        self.attempt = Attempt(statement, self._job, self._sampler, executor)
        self.steps = self.updates = 0  # an update is a step that had a gradient
        self.ending = "the cycles ran out"

    def run(self) -> None:
        self.attempt.add_cycle(Cycle())
        self._best = self.attempt.try_problem()
        try:
            self._begin_cycle()
            self._place.backend.make_trainer(self._job.config).run(self._play, self._after_step)
        except _DoneError as done:
            self.ending = str(done)
        except NotFiniteError:
            cause = f"The gradient of step {self.steps + 1} on {self._statement.id} is not finite."
            raise RunError(cause, "Lower it, in a new run.", "adapt.learning_rate") from None

    def run_control(self) -> Attempt:
        """Call it with the fresh adapter back in place. What came before any update is shared."""
        control = Attempt(self._statement, self._job, self._sampler, self._executor)
        baseline, first, *later = self.attempt.cycles
        control.add_cycle(baseline)
        control.add_cycle(Cycle(first.programs, first.inputs))
        control.try_problem()
        for cycle in later:
            control.explore()
            if cycle.tries:
                control.try_problem()
        return control

    def _begin_cycle(self) -> None:
        attempt, settings = self.attempt, self._settings
        tries, cycle = attempt.last_tries, attempt.explore()
        rng, candidates = random.Random(attempt.seed("tasks")), attempt.candidates
        programs = [*cycle.programs, *tries]
        cycle.triples = collect_triples(candidates, programs, self._executor, settings, rng)
        exercises = make_exercises(
            self._statement, cycle.triples, candidates.passes_examples, self._fits, settings, rng
        )
        cycle.tasks = [task for tasks in exercises.values() for task in tasks]
        self._log_cycle(cycle)
        if not exercises:
            raise _DoneError("no task could be made" if cycle.triples else "no triple was found")
        if not settings.skip_task_evaluation:
            cycle.task_accuracy = self._evaluate(exercises)
        self._queue = draw_exercises(exercises, settings, rng)

    def _end_cycle(self) -> None:
        progress = self.attempt.try_problem()
        logger.info("Tried again: visible score %.2f, best before %.2f.", progress, self._best)
        has_risen = progress - self._best >= self._settings.min_improvement_threshold
        self._best, self._stalled = max(self._best, progress), 0 if has_risen else self._stalled + 1
        if self.steps < self._job.steps:
            if self._stalled >= self._settings.early_stopping_patience:
                raise _DoneError("the patience ran out")
            self._begin_cycle()

    def _fits(self, task: Task) -> bool:
        rules = self._rules
        length = len(rules.chat.prompt_ids(task.prompt))
        return length + rules.max_completion_length <= rules.context_length

    def _evaluate(self, exercises: Exercises) -> dict[str, float]:
        accuracy: dict[str, float] = {}
        for kind, tasks in exercises.items():
            rollouts = itertools.chain(*self._played(tasks, kind))
            accuracy[kind] = statistics.fmean(r.scores["accuracy"] or 0 for r in rollouts)
        logger.info("Before training: %s.", ", ".join(f"{k} {x:.0%}" for k, x in accuracy.items()))
        return accuracy

    def _played(self, tasks: Sequence[Task], purpose: object) -> list[list[Rollout]]:
        job, seed = self._job, self.attempt.seed("play", purpose)
        size = job.config.grpo.num_generations
        with self._sampler.session():
            groups = play(tasks, size, self._rules, self._sampler, job.sampling(), seed, self.steps)
        self._marker.remember(groups)
        return groups

    def _play(self, step: int) -> list[Rollout]:
        grpo, self._began = self._job.config.grpo, time.perf_counter()
        self._groups = self._played([*itertools.islice(self._queue, grpo.groups_per_step)], step)
        assign_advantages(self._groups, grpo.scale_rewards)
        self._measured = rollout_metrics(self._groups, "accuracy")
        return list(itertools.chain(*self._groups))

    def _after_step(self, step: int, update: dict[str, float]) -> None:
        place, overall = self._place, self._steps_before + step
        self.steps, self.updates = step, self.updates + (update["grad_norm"] > 0)
        metrics = update | self._measured | {"step_time": time.perf_counter() - self._began}
        metrics |= {"cycle": len(self.attempt.cycles) - 1, "memory/peak_gib": place.memory.gib}
        place.folder.log_rollouts(overall, self._groups)
        place.folder.log_metrics(overall, metrics)
        if self._settings.log_training_metrics:
            place.wandb.log_step(overall, metrics)
            if step == 1:
                place.wandb.log_completions(overall, list(itertools.chain(*self._groups)))
            if logger.isEnabledFor(logging.INFO):
                self._display.step(step, metrics)
        self._groups, self._began = [], time.perf_counter()
        if step % self._settings.max_adaptation_steps == 0:
            self._end_cycle()

    def _log_cycle(self, cycle: Cycle) -> None:
        counts = (len(set(cycle.programs) - {None}), len(cycle.triples), len(cycle.tasks))
        logger.info(
            "Cycle %d: %d programs, %d triples, %d tasks.", len(self.attempt.cycles) - 1, *counts
        )
        for triple in cycle.triples if self._settings.log_triples else ():
            logger.info(
                "  Triple: %r gives %r, by %s", triple.input, triple.output, excerpt(triple.program)
            )
        for task in cycle.tasks if self._settings.log_tasks else ():
            logger.info("  Task (%s): %r", task.info["kind"], task.question)
