"""One problem, from a fresh adapter."""

import dataclasses
import itertools
import logging
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from art_unsloth.coding.problems import Statement
from art_unsloth.errors import NotFiniteError, RunError, excerpt
from art_unsloth.rewards.scoring import assign_advantages
from art_unsloth.testtime.attempt import Attempt, Cycle
from art_unsloth.testtime.executing import Executor
from art_unsloth.testtime.exercises import Exercises, draw_exercises, make_exercises
from art_unsloth.testtime.marking import ExerciseScorer
from art_unsloth.testtime.triples import collect_triples
from art_unsloth.training.metrics import rollout_metrics
from art_unsloth.training.policy import Policy
from art_unsloth.training.run import Run
from art_unsloth.training.terminal import StepDisplay
from art_unsloth.types import Rollout, Task

logger = logging.getLogger(__name__)


class Adaptation:
    """One trainer takes all the cycles' steps, so its optimizer and KL reference carry on."""

    def __init__(
        self, statement: Statement, run: Run, executor: Executor, steps_before: int
    ) -> None:
        self._statement, self._run, self._executor = statement, run, executor
        self._settings, self._steps_before = run.job.config.adapt, steps_before
        self._scorer = ExerciseScorer(statement, executor, run.job.config)
        episode = dataclasses.replace(run.job.episode, rewards=self._scorer.rewards())
        self._job = dataclasses.replace(run.job, episode=episode)
        self._policy = Policy(dataclasses.replace(run, job=self._job))
        self._sampler, self._display = self._policy.sampler, StepDisplay(0, self._job.steps)
        self.attempt = Attempt(statement, run.job, self._sampler, executor)
        self.steps = self.updates = 0  # an update is a step that had a gradient
        self.ending = ""

    def run(self) -> None:
        self.attempt.add_cycle(Cycle())
        best = self.attempt.try_problem()
        try:
            with self._policy.make_trainer().running():
                self.ending = self._run_cycles(best)
        except NotFiniteError:
            cause = f"The gradient of step {self.steps + 1} on {self._statement.id} is not finite."
            raise RunError(cause, "Lower it, in a new run.", "adapt.learning_rate") from None

    def _run_cycles(self, best: float) -> str:
        """Returns why they ended."""
        settings, stalled = self._settings, 0
        for _ in range(settings.max_cycles):
            if stalled >= settings.early_stopping_patience:
                return "the patience ran out"
            if (tasks := self._begin_cycle()) is None:
                has_triples = self.attempt.cycles[-1].triples
                return "no task could be made" if has_triples else "no triple was found"
            self._train_on(tasks)
            progress = self.attempt.try_problem()
            logger.info("Tried again: visible score %.2f, best before %.2f.", progress, best)
            stalled = 0 if progress - best >= settings.min_improvement_threshold else stalled + 1
            best = max(best, progress)
        return "the cycles ran out"

    def _train_on(self, tasks: Iterator[Task]) -> None:
        grpo = self._job.config.grpo
        for _ in range(self._settings.max_adaptation_steps // grpo.num_iterations):
            began = time.perf_counter()
            groups = self._played([*itertools.islice(tasks, grpo.groups_per_step)], self.steps)
            assign_advantages(groups, grpo.scale_rewards)
            for iteration in range(grpo.num_iterations):
                metrics = self._policy.update(groups) | rollout_metrics(groups, "accuracy")
                metrics["step_time"] = time.perf_counter() - began
                self._record(metrics, [] if iteration else groups)
                began = time.perf_counter()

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

    def _begin_cycle(self) -> Iterator[Task] | None:
        """Returns an endless supply of this cycle's tasks, if there are any."""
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
            return None
        if not settings.skip_task_evaluation:
            cycle.task_accuracy = self._evaluate(exercises)
        return draw_exercises(exercises, settings, rng)

    def _fits(self, task: Task) -> bool:
        rules = self._job.episode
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
        seed = self.attempt.seed("play", purpose)
        with self._policy.sampling():
            groups = self._policy.play(tasks, seed, self.steps, defaultdict(float))
        self._scorer.remember(groups)
        return groups

    def _record(self, metrics: dict[str, float], new_groups: list[list[Rollout]]) -> None:
        self.steps, self.updates = self.steps + 1, self.updates + (metrics["grad_norm"] > 0)
        run, overall = self._run, self._steps_before + self.steps
        metrics |= {"cycle": len(self.attempt.cycles) - 1, "memory/peak_gib": run.memory.gib}
        run.folder.log_rollouts(overall, new_groups)
        run.folder.log_metrics(overall, metrics)
        run.clock.record()
        if self._settings.log_training_metrics:
            run.wandb.log_step(overall, metrics)
            if self.steps == 1:
                run.wandb.log_completions(overall, list(itertools.chain(*new_groups)))
            if logger.isEnabledFor(logging.INFO):
                self._display.step(self.steps, metrics)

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
