"""The `code` reward."""

import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from art_unsloth.coding.formats import problem_of
from art_unsloth.coding.grading import Grader
from art_unsloth.coding.problems import CodingProblem
from art_unsloth.coding.programs import program_in
from art_unsloth.coding.sandbox import Sandbox
from art_unsloth.config.schema import SandboxSettings
from art_unsloth.errors import InputError, excerpt
from art_unsloth.types import Reward, Rollout, Score, Task

_MOST_WORKERS = 8  # each may take sandbox.memory_mib


def code(*, sandbox: SandboxSettings, tasks: Sequence[Task] | None, plus: bool = True) -> Reward:
    """The share of the task's tests that the reply's program passes: its hidden ones, if any.

    `plus` also counts the plus tests of HumanEval+ and MBPP+.
    """
    for task in tasks or ():
        _require_tests(task)
    grader = Grader(Sandbox(sandbox), sandbox.timeout, plus)

    def score(group: list[Rollout]) -> list[Score | None]:
        # A run's group shares one task, but the rows of `score` each have their own.
        distinct = {id(rollout.task): rollout.task for rollout in group}
        problems = {key: problem_of(task) for key, task in distinct.items()}
        tries = [(p := problems[id(r.task)], _program(r, p)) for r in group]
        with ThreadPoolExecutor(_workers()) as pool:
            running = {
                key: pool.submit(grader.share_passed, *each)
                for key, each in {(p.digest, text): (p, text) for p, text in tries}.items()
            }
        return [running[problem.digest, program].result() for problem, program in tries]

    return Reward("code", score)


def _program(rollout: Rollout, problem: CodingProblem) -> str | None:
    asked = "\n".join(message["content"] for message in rollout.task.prompt)
    is_told = re.search(rf"\b{problem.statement.function}\b", asked)
    return program_in(rollout.text, problem.statement, any_name=not is_told)


def _workers() -> int:
    """No more than there are cores, or a program's time would depend on its neighbours."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_WORKERS)


def _require_tests(task: Task) -> None:
    suites = problem_of(task).read_suites()
    if not (suites.base or suites.plus):
        raise InputError(
            f"code needs tests, and the task {task.label} has none. "
            f"Its columns are {excerpt([*task.info], 200)}.",
            "Add a column named tests, with lines such as `assert add(1, 2) == 3`. "
            "docs/sandbox.md has the other formats.",
        )
