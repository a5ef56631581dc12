"""Sampling programs for one problem, cycle by cycle. The adapted side and its control share it."""

import logging
from dataclasses import dataclass, field, replace

from art_unsloth.coding.problems import Statement
from art_unsloth.coding.programs import program_in
from art_unsloth.rollout.episodes import play
from art_unsloth.testtime import prompts
from art_unsloth.testtime.candidates import Candidates
from art_unsloth.testtime.executing import Executor
from art_unsloth.testtime.notation import Input, inputs_in
from art_unsloth.testtime.triples import Triple
from art_unsloth.training.job import Job
from art_unsloth.types import Sampler, Task, derive_seed

logger = logging.getLogger(__name__)

Program = str | None  # None where the reply held none

_PROPOSALS = 2  # replies that are asked for inputs


@dataclass
class Cycle:
    """Cycle 0 is the baseline, which only tries."""

    programs: list[Program] = field(default_factory=list)
    inputs: list[Input] = field(default_factory=list)
    triples: list[Triple] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)
    task_accuracy: dict[str, float] | None = None  # by kind, before training
    tries: list[Program] = field(default_factory=list)
    progress: float | None = None


class Attempt:
    """Seeds depend on the problem and the cycle alone, so two attempts differ only by weights."""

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
        """Begin a cycle with varied programs and new inputs."""
        statement, settings = self._statement, self._settings
        count = settings.num_program_variations
        asked = [prompts.variation(statement, number) for number in range(count)]
        asked += [prompts.proposal(statement)] * _PROPOSALS
        replies = self._ask(asked, settings.diverse_generation_temperature, "explore")
        inputs = [given for reply in replies[count:] for given in inputs_in(statement, reply)]
        return self.add_cycle(Cycle(self._programs(replies[:count]), inputs))

    def try_problem(self) -> float:
        """End the cycle. Returns how good the tries look from what is visible."""
        settings, cycle = self._settings, self.cycles[-1]
        asked = [self._statement.request] * settings.baseline_evaluation_rounds
        cycle.tries = self._programs(
            self._ask(asked, settings.baseline_generation_temperature, "try")
        )
        self.candidates.add(cycle.tries)
        cycle.progress = self.candidates.progress(cycle.tries)
        return cycle.progress

    def _ask(self, questions: list[str], temperature: float, purpose: str) -> list[str]:
        job, tasks = self._job, [Task(each) for each in questions]
        rules = replace(job.episode, rewards=[])
        with self._sampler.session():
            groups = play(
                tasks, 1, rules, self._sampler, job.sampling(temperature), self.seed(purpose)
            )
        return [rollout.text for (rollout,) in groups]

    def _programs(self, replies: list[str]) -> list[Program]:
        programs = [program_in(reply, self._statement) for reply in replies]
        for program in dict.fromkeys(programs):
            logger.debug("Program:\n%s", program)
        return programs
