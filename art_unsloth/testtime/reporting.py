"""An adaptation's result in words, for the terminal and the dashboard alike."""

from collections.abc import Sequence
from typing import Any

from art_unsloth.runs.step_log import Row
from art_unsloth.training.evaluation.verdict import FEWEST_TASKS, direction, figures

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
        return ["No problem was both adapted to and scored, so nothing is known of a gain."]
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
