"""Adapts the model to one problem. A cycle is: write programs, make tasks, train, and try again.

The control goes through the same cycles with the same seeds, but is never trained.
"""

import itertools
import logging
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from art_unsloth.coding.problems import Statement
from art_unsloth.coding.programs import program_in
from art_unsloth.errors import NotFiniteError, RunError, excerpt
from art_unsloth.rewards.scoring import assign_advantages
from art_unsloth.rollout.episodes import play
from art_unsloth.testtime.tasks import TasksByKind, TaskScorer, draw_tasks, make_tasks
from art_unsloth.testtime.triples import (
    Candidates,
    Executor,
    Input,
    Triple,
    inputs_in,
)
from art_unsloth.training.job import Job
from art_unsloth.training.metrics import rollout_metrics
from art_unsloth.training.policy import Policy
from art_unsloth.training.run import Run
from art_unsloth.training.terminal import StepDisplay
from art_unsloth.types import Rollout, Sampler, Task, derive_seed

logger = logging.getLogger(__name__)

_NUDGES = (
    "",
    "Keep it as short and simple as you can.",
    "Take care of the edge cases.",
    "Use a different method from the most obvious one.",
)

Program = str | None  # None where the reply held none

_PROPOSALS = 2  # how many replies are asked for new inputs


@dataclass
class Cycle:
    """What one cycle produced. Cycle 0 is the baseline, which has only tries."""

    programs: list[Program] = field(default_factory=list)
    inputs: list[Input] = field(default_factory=list)
    triples: list[Triple] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)
    task_accuracy: dict[str, float] | None = None  # by kind, before training
    tries: list[Program] = field(default_factory=list)
    visible_score: float | None = None


class Attempt:
    """Samples programs for one problem, either for the adapted model or for the control.

    Seeds depend only on the problem and the cycle, so the two differ only by their weights.
    """

    def __init__(
        self, statement: Statement, job: Job, sampler: Sampler, executor: Executor
    ) -> None:
        self._statement, self._job, self._sampler = statement, job, sampler
        self._settings = job.config.adapt
        self.candidates = Candidates(statement, executor)
        self.cycles: list[Cycle] = []

    @property
    def last_tries(self) -> list[Program]:
        return next(cycle.tries for cycle in reversed(self.cycles) if cycle.tries)

    def seed(self, *purpose: object) -> int:
        return derive_seed(
            self._job.config.grpo.seed, self._statement.id, len(self.cycles), *purpose
        )

    def add_cycle(self, cycle: Cycle) -> Cycle:
        self.cycles.append(cycle)
        self.candidates.add([*cycle.programs, *cycle.tries], cycle.inputs)
        return cycle

    def explore(self) -> Cycle:
        """Begins a cycle by asking for varied programs and for new inputs."""
        statement, settings = self._statement, self._settings
        count = settings.num_program_variations
        nudges = itertools.islice(itertools.cycle(_NUDGES), count)
        asked = [f"{statement.request}\n\n{nudge}".strip() for nudge in nudges]
        asked += [_inputs_prompt(statement)] * _PROPOSALS
        replies = self._ask(asked, settings.diverse_generation_temperature, "explore")
        inputs = [given for reply in replies[count:] for given in inputs_in(statement, reply)]
        return self.add_cycle(Cycle(self._programs(replies[:count]), inputs))

    def try_problem(self) -> float:
        """Ends a cycle by trying the problem itself. Returns the visible score of the tries."""
        settings, cycle = self._settings, self.cycles[-1]
        asked = [self._statement.request] * settings.baseline_evaluation_rounds
        replies = self._ask(asked, settings.baseline_generation_temperature, "try")
        cycle.tries = self._programs(replies)
        self.candidates.add(cycle.tries)
        cycle.visible_score = self.candidates.visible_score(cycle.tries)
        return cycle.visible_score

    def _ask(self, questions: list[str], temperature: float, purpose: str) -> list[str]:
        job, tasks = self._job, [Task(each) for each in questions]
        episode, sampling = replace(job.episode, rewards=[]), job.sampling(temperature)
        with self._sampler.session():
            groups = play(tasks, 1, episode, self._sampler, sampling, self.seed(purpose))
        return [rollout.text for (rollout,) in groups]

    def _programs(self, replies: list[str]) -> list[Program]:
        programs = [program_in(reply, self._statement) for reply in replies]
        for program in dict.fromkeys(programs):
            logger.debug("Program:\n%s", program)
        return programs


def _inputs_prompt(statement: Statement) -> str:
    wanted = "Put each, exactly as the program would read it, in a code block of its own."
    if statement.function:
        wanted = f"Write each on its own line as a call, {statement.function}(...), with literals."
    return (
        f"{statement.text.strip()}\n\n"
        f"Do not solve this. Give five new, small and varied test inputs for it. {wanted}"
    )


class Adaptation:
    """One trainer takes all the cycles' steps, so its optimizer and KL reference carry on."""

    def __init__(
        self, statement: Statement, run: Run, executor: Executor, steps_before: int
    ) -> None:
        self._statement, self._run, self._executor = statement, run, executor
        self._settings, self._steps_before = run.job.config.adapt, steps_before
        self._scorer = TaskScorer(statement, executor, run.job.config)
        episode = replace(run.job.episode, rewards=self._scorer.rewards())
        self._job = replace(run.job, episode=episode)
        self._policy = Policy(replace(run, job=self._job))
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
            raise RunError(cause, "Lower it, and start a new run.", "adapt.learning_rate") from None

    def _run_cycles(self, best: float) -> str:
        """Returns why the cycles ended."""
        settings, stalled = self._settings, 0
        for _ in range(settings.max_cycles):
            if stalled >= settings.early_stopping_patience:
                return "the tries stopped improving"
            if (tasks := self._begin_cycle()) is None:
                has_triples = self.attempt.cycles[-1].triples
                return "no task could be made" if has_triples else "no triple was found"
            self._train_on(tasks)
            score = self.attempt.try_problem()
            logger.info("The new tries score %.2f on the examples (best was %.2f).", score, best)
            stalled = 0 if score - best >= settings.min_improvement_threshold else stalled + 1
            best = max(best, score)
        return "adapt.max_cycles was reached"

    def _train_on(self, tasks: Iterator[Task]) -> None:
        grpo = self._job.config.grpo
        for _ in range(self._settings.max_adaptation_steps // grpo.num_iterations):
            began = time.perf_counter()
            groups = self._play([*itertools.islice(tasks, grpo.groups_per_step)], self.steps)
            assign_advantages(groups, grpo.scale_rewards)
            for iteration in range(grpo.num_iterations):
                metrics = self._policy.update(groups) | rollout_metrics(groups, "accuracy")
                metrics["step_time"] = time.perf_counter() - began
                self._record(metrics, [] if iteration else groups)
                began = time.perf_counter()

    def run_control(self) -> Attempt:
        """Needs the fresh adapter back in place. It reuses the samples from before any update."""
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
        cycle.triples = candidates.triples([*cycle.programs, *tries], settings, rng)
        by_kind = make_tasks(
            self._statement, cycle.triples, candidates.passes_examples, self._fits, settings, rng
        )
        cycle.tasks = [task for tasks in by_kind.values() for task in tasks]
        self._log_cycle(cycle)
        if not by_kind:
            return None
        if not settings.skip_task_evaluation:
            cycle.task_accuracy = self._evaluate(by_kind)
        return draw_tasks(by_kind, settings, rng)

    def _fits(self, task: Task) -> bool:
        episode = self._job.episode
        length = len(episode.chat.prompt_ids(task.prompt))
        return length + episode.max_completion_length <= episode.context_length

    def _evaluate(self, by_kind: TasksByKind) -> dict[str, float]:
        accuracy: dict[str, float] = {}
        for kind, tasks in by_kind.items():
            rollouts = itertools.chain(*self._play(tasks, kind))
            accuracy[kind] = statistics.fmean(r.scores["accuracy"] or 0 for r in rollouts)
        shown = ", ".join(f"{kind} {share:.0%}" for kind, share in accuracy.items())
        logger.info("Accuracy before training: %s.", shown)
        return accuracy

    def _play(self, tasks: Sequence[Task], purpose: object) -> list[list[Rollout]]:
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
        number = len(self.attempt.cycles) - 1
        logger.info("Cycle %d: %d programs, %d triples, %d tasks.", number, *counts)
        for triple in cycle.triples if self._settings.log_triples else ():
            program = excerpt(triple.program)
            logger.info("  Triple: %r gives %r, by %s", triple.input, triple.output, program)
        for task in cycle.tasks if self._settings.log_tasks else ():
            logger.info("  Task (%s): %r", task.info["kind"], task.question)
