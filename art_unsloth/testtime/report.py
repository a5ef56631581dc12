"""Summarises the results of `adapt`, and puts them in words for the terminal and the dashboard."""

import statistics
from collections.abc import Sequence
from typing import Any

from art_unsloth.runs.files import Row
from art_unsloth.training.evaluation.verdict import FEWEST_TASKS, direction, figures, paired

SUITES = ("base", "plus")
_SUMMARY_KEYS = ("id", "skipped", "ending", "steps", "updates", "pass@1")
# Each comparison in the summary goes from the first of these scores to the second.
_COMPARED = {
    "gain": ("before", "after"),
    "control_gain": ("before", "control"),
    "over_control": ("control", "after"),
    "final_over_control": ("control_final", "final"),
}
_VERDICTS = {
    1: "Adapting beat the control.",
    0: "The difference from the control is within noise.",
    -1: "Adapting did worse than the control.",
}
_LABELS = {
    "gain": "Adapted",
    "control_gain": "Control, which only samples",
    "over_control": "From the control to adapted",
    "final_over_control": "From the control's final program to the adapted one's",
}


def summarise(results: Sequence[Row]) -> dict[str, Any]:
    """Compares the scores problem by problem, leaving out the problems that were skipped."""
    scores = [result["pass@1"] for result in results if not result["skipped"]]
    suites = {
        suite: {
            name: paired(((s[old][suite], s[new][suite]) for s in scores), f"pass@1 ({suite})")
            for name, (old, new) in _COMPARED.items()
        }
        for suite in SUITES
    }
    suites = {suite: each for suite, each in suites.items() if each["gain"]["n"]}
    # The headline suite is the one that scores the most problems. In a tie it is plus.
    headline = max(reversed(suites.values()), key=lambda each: each["gain"]["n"], default={})
    return {
        "eval": headline.get("gain"),
        "control": headline.get("control_gain"),
        "suites": suites,
        "problems": [{key: r[key] for key in _SUMMARY_KEYS} for r in results],
        "steps": sum(result["steps"] for result in results),
    }


def running_means(results: Sequence[Row]) -> dict[str, float]:
    values: dict[str, list[float]] = {}
    for result in (each for each in results if not each["skipped"]):
        for side, scores in result["pass@1"].items():
            for suite in (each for each in SUITES if scores[each] is not None):
                values.setdefault(f"eval/{suite}/{side}", []).append(scores[suite])
    return {key: statistics.fmean(each) for key, each in values.items()}


def problem_table(results: Sequence[Row]) -> list[list[str]]:
    """A header and a row for each problem. Scores are base / plus."""

    def cell(scores: dict[str, float | None] | None) -> str:
        return " / ".join(f"{x:.2f}" for x in (scores or {}).values() if x is not None) or "-"

    sides = ("before", "after", "control", "final")
    return [
        ["Problem", "Before", "After", "Control", "Final program", "Updates", "Ending"],
        *(
            [
                result["id"],
                *(cell(result["pass@1"].get(side)) for side in sides),
                f"{result['updates']} of {result['steps']}",
                "skipped: " * result["skipped"] + result["ending"],
            ]
            for result in results
        ),
    ]


def conclusions(summary: dict[str, Any]) -> list[str]:
    if not summary["eval"]:
        return ["No gain was measured, because every problem was skipped or has no hidden tests."]
    lines = []
    for comparisons in summary["suites"].values():
        gain = comparisons["gain"]
        lines.append(f"{gain['metric']} on {gain['n']} of {len(summary['problems'])} problems:")
        lines += [f"  {_LABELS[name]}: {_change(each)}" for name, each in comparisons.items()]
    headline = next(each for each in summary["suites"].values() if each["gain"] == summary["eval"])
    if headline["over_control"]["n"] < FEWEST_TASKS:
        return [*lines, "That is too few problems to tell whether adapting beats the control."]
    return [*lines, _VERDICTS[direction(headline["over_control"])]]


def _change(comparison: dict[str, Any]) -> str:
    before, after, gain, span = figures(comparison)
    return f"{before} -> {after} ({gain}, {f'95% interval {span}' if span else 'too few to tell'})"
