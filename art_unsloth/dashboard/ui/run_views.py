"""Runs as HTML: the list, and one run in full."""

from contextlib import suppress
from datetime import datetime
from typing import Any

from art_unsloth.dashboard.services.run_list import PROBLEMS, Run
from art_unsloth.dashboard.ui import text
from art_unsloth.dashboard.ui.live import pickable
from art_unsloth.dashboard.ui.text import Html, Tone, join, tag
from art_unsloth.errors import Problem
from art_unsloth.testtime.report import problem_table
from art_unsloth.training.evaluation.verdict import (
    describe_conditions,
    describe_gain,
    describe_retention,
    direction,
    figures,
)

_TONES: dict[str, Tone] = {"running": "good", "stopping": "warn", "failed": "bad"}
_COLUMNS = ("Run", "Status", "Progress", "Time left", "Before → after", "Started")


def run_table(runs: list[Run], picked: Run | None) -> Html:
    if not runs:
        return text.empty("No runs yet. Pick a preset above and press Start.")

    def row(run: Run) -> Html:
        count = len(run.alarms)
        alarms = text.badge(f"{count} alarm{'s' * (count > 1)}", "warn") if count else ""
        cells = (
            tag("button", run.name),
            join(_status(run), " ", alarms),
            _progress(run),
            _duration(run.seconds_left),
            _before_and_after([*run.result.values()][-1]) if run.result else "",
            _local_time(run.started),
        )
        classes = "picked" if run is picked else ""
        return pickable("tr", run.name, *(tag("td", cell) for cell in cells), classes=classes)

    head = tag("thead", tag("tr", *(tag("th", column) for column in _COLUMNS)))
    return tag("div", tag("table", head, tag("tbody", *map(row, runs))), classes="text-table")


def run_title(run: Run) -> Html:
    return tag("div", tag("h2", run.name), _status(run), classes="run-title")


def run_details(run: Run) -> Html:
    parts: list[Html] = []
    if run.cause:
        parts.append(text.notice(run.cause, "bad"))
    if run.stage == PROBLEMS:
        return join(*parts, _problems(run))
    if run.is_alive and not run.step:
        parts.append(text.notice("Checking, loading the model and evaluating come before step 1."))
    if run.status == "stopping":
        parts.append(text.notice("It stops as soon as its last finished step is saved.", "warn"))
    parts += [_comparison(stage, each) for stage, each in (run.result or {}).items()]
    parts += [_comparison(source, each) for source, each in run.also.items()]
    if run.retention and run.retention["worse"]:
        parts.append(text.notice(describe_retention(run.retention), "bad"))
    if run.result == {}:
        parts.append(text.notice("Nothing was evaluated, so it is not known whether it improved."))
    alarms = (
        Problem(str(row.get("cause")), str(row.get("fix")), f"Alarm at step {row['step']}")
        for row in run.alarms
    )
    return join(*parts, text.problems(alarms, "warn"))


def run_log(run: Run) -> Html:
    tail = run.log_tail()
    return (
        tag("div", tag("pre", tail), classes="log-tail")
        if tail
        else text.empty("The log is empty.")
    )


def _problems(run: Run) -> Html:
    if not run.problems:
        return text.empty("No problem is finished yet.")
    header, *rows = problem_table(run.problems)
    words = tag("pre", "\n".join(run.conclusions), classes="conclusions") if run.conclusions else ""
    return join(text.table(header, rows), words)


def _status(run: Run) -> Html:
    return text.badge(run.status, _TONES.get(run.status, "plain"))


def _progress(run: Run) -> Html:
    stage = "" if run.stage == "GRPO" else f" {run.stage}"
    if not run.steps:
        return join(f"step {run.step:,}{stage}" if run.step else "")
    share = min(1, run.step / run.steps)
    bar = Html(f'<span class="run-bar"><span style="width: {share:.0%}"></span></span>')
    return join(bar, f"{run.step:,} / {run.steps:,}{stage}")


def _comparison(stage: str, result: dict[str, Any]) -> Html:
    words = " ".join([describe_gain(result).replace(" -> ", " → "), *describe_conditions(result)])
    tones: tuple[Tone, ...] = ("plain", "good", "bad")
    title = tag("b", f"{stage[0].upper()}{stage[1:]}: ")
    return text.notice(join(title, words), tones[direction(result)])


def _before_and_after(result: dict[str, Any]) -> str:
    return " → ".join(figures(result)[:2])


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{seconds:.0f} s" if seconds < 90 else f"{hours} h " * bool(hours) + f"{minutes} min"


def _local_time(moment: str) -> str:
    with suppress(ValueError):
        return f"{datetime.fromisoformat(moment).astimezone():%Y-%m-%d %H:%M}"
    return ""
