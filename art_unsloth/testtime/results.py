"""Scores on the hidden tests. They are taken when all is decided, and are only reported."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from art_unsloth.coding.grading import Grader
from art_unsloth.coding.problems import Problem
from art_unsloth.rewards.scoring import mean_of_scored
from art_unsloth.runs.step_log import Row
from art_unsloth.testtime.attempt import Attempt, Cycle, Program
from art_unsloth.testtime.executing import Executor
from art_unsloth.training.evaluation.verdict import paired

SUITES = ("base", "plus")
_BRIEFLY = ("id", "skipped", "ending", "steps", "updates", "pass@1")
# Each comparison of the summary, as the scores that it goes from and to.
_COMPARED = {
    "gain": ("before", "after"),
    "control_gain": ("before", "control"),
    "over_control": ("control", "after"),
    "final_over_control": ("control_final", "final"),
}


def graded(
    problem: Problem, attempt: Attempt, control: Attempt | None, grader: Grader, executor: Executor
) -> Row:
    """With no control, the problem was skipped, and only has its baseline and a final program."""
    final = attempt.candidates.best()
    sides = {"before": attempt.cycles[0].tries, "final": [final]}
    if control:
        sides |= {"after": attempt.last_tries, "control": control.last_tries}
        sides["control_final"] = [control.candidates.best()]
    programs: list[Program] = [*dict.fromkeys(each for side in sides.values() for each in side)]
    each_grade = executor.map(lambda program: grader.grade(problem, program), programs)
    grades = dict(zip(programs, each_grade, strict=True))
    scores = {
        name: {s: mean_of_scored([getattr(grades[p], s) for p in side]) for s in SUITES}
        for name, side in sides.items()
    }
    return {"pass@1": scores, "final_program": final, "final_verdict": grades[final].reason}


def cycle_rows(cycles: Sequence[Cycle]) -> list[Row]:
    return [
        {
            "cycle": number,
            "programs": cycle.programs,
            "triples": [asdict(triple) for triple in cycle.triples],
            "tasks": [{"prompt": t.question, "answer": t.answer, **t.info} for t in cycle.tasks],
            "task_accuracy": cycle.task_accuracy,
            "tries": cycle.tries,
            "visible_score": cycle.progress,
        }
        for number, cycle in enumerate(cycles)
    ]


def summarise(results: Sequence[Row]) -> dict[str, Any]:
    """Paired by problem, over those that were adapted to. `eval` is the strictest suite's gain."""
    scores = [result["pass@1"] for result in results if not result["skipped"]]
    suites = {
        suite: {
            name: paired(((s[old][suite], s[new][suite]) for s in scores), f"pass@1 ({suite})")
            for name, (old, new) in _COMPARED.items()
        }
        for suite in SUITES
    }
    suites = {suite: each for suite, each in suites.items() if each["gain"]["n"]}
    # The one that scores the most problems, and plus if they tie.
    headline = max(reversed(suites.values()), key=lambda each: each["gain"]["n"], default={})
    return {
        "eval": headline.get("gain"),
        "control": headline.get("control_gain"),
        "suites": suites,
        "problems": [{key: r[key] for key in _BRIEFLY} for r in results],
        "steps": sum(result["steps"] for result in results),
    }


def running_means(results: Sequence[Row]) -> dict[str, float]:
    values: dict[str, list[float]] = {}
    for result in (each for each in results if not each["skipped"]):
        for side, scores in result["pass@1"].items():
            for suite in (each for each in SUITES if scores[each] is not None):
                values.setdefault(f"eval/{suite}/{side}", []).append(scores[suite])
    return {key: statistics.fmean(each) for key, each in values.items()}
