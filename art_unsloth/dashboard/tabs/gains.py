"""What training changed: by stage, by label and source, and in what the model knew before."""

import json
from contextlib import suppress

from art_unsloth.dashboard import html
from art_unsloth.dashboard.controls import fold
from art_unsloth.dashboard.html import Html
from art_unsloth.dashboard.runs import RunState
from art_unsloth.runs.files import Row
from art_unsloth.runs.folder import RunFolder
from art_unsloth.training.evaluation import verdict
from art_unsloth.training.evaluation.verdict import Comparison
from art_unsloth.training.rescue.report import describe_stages

_TONES: tuple[html.Tone, ...] = ("plain", "good", "bad")
_PARTS = {
    "classes": "label",
    "sources": "source",
    "fields": "field",
    "rewards": "reward",
    "by": "value",
}


def headline(result: Comparison, title: str = "Result") -> Html:
    gain = verdict.describe_gain(result).replace(" -> ", " → ")
    conditions = html.div("fix", " ".join(verdict.describe_conditions(result)))
    words = html.join(html.tag("b", f"{title}: "), gain, conditions)
    return html.notice(words, _TONES[verdict.direction(result)])


def of_run(run: RunState) -> Html:
    if run.result is None:
        return Html()
    unknown = html.notice("Nothing was evaluated, so it is not known whether it improved.")
    last = [*run.result.items()][-1:]
    parts = [headline(result, stage[0].upper() + stage[1:]) for stage, result in last] or [unknown]
    parts += [headline(result, source) for source, result in run.summary.get("also", {}).items()]
    if (retention := run.summary.get("retention")) and retention["worse"]:
        parts.append(html.notice(verdict.describe_retention(retention), "bad"))
    if "warm_start" in run.summary or "rescue" in run.summary:
        said = (
            x
            for x in describe_stages(run.summary)
            if not x.startswith(("Warm start:", "GRPO:", "In all:"))
        )
        stages = html.join(table("Stage", run.result), *map(html.muted, said))
        parts.append(html.tag("div", html.tag("h3", "Stages"), stages, id="stages"))
    if retention:
        parts.append(fold("forgetting", "Forgetting", _forgetting(run, retention)))
    return html.join(*parts, breakdown(run.summary, "run"))


def breakdown(result: Row, name: str) -> Html:
    """`result` is a run's summary, or what `eval` keeps. `name` tells its folds from others."""
    folds = []
    for key, noun in _PARTS.items():
        if len(result.get(key, ())) > 1:
            more = _confusions(result.get("confusions", [])) if key == "classes" else ""
            own = table(noun.capitalize(), result[key])
            folds.append(fold(f"{name}/{key}", f"Result for each {noun}", own, more))
    if passes := {each["metric"]: each for each in result.get("pass_at_k", {}).values()}:
        folds.append(fold(f"{name}/pass", "With several attempts", table("Measure", passes)))
    return html.join(*folds)


def table(title: str, results: dict[str, Comparison]) -> Html:
    def cells(name: str, result: Comparison) -> list[object]:
        before, after, gain, span = verdict.figures(result) if result["n"] else ["unscored"] * 4
        badge = html.badge(gain, _TONES[verdict.direction(result)])
        return [name or "(empty)", result["n"], before, after, badge, span]

    header = [title, "Tasks", "Before", "After", "Gain", "95% interval"]
    return html.table(header, (cells(*each) for each in results.items()))


def _confusions(confusions: list[Row]) -> Html:
    rows = ([x["answer"], x["given"] or "(no label)", x["before"], x["after"]] for x in confusions)
    header = ["The right label", "The model said", "Times before", "Times after"]
    return html.table(header, rows) if confusions else Html()


def _forgetting(run: RunState, retention: Comparison) -> Html:
    lost = []
    with suppress(OSError, ValueError):
        file = RunFolder(run.path).evaluations / f"retention-step-{run.summary['steps']}.json"
        answers = json.loads(file.read_bytes())
        for old, new in zip(answers["before"], answers["after"], strict=True):
            if old["is_right"] and not new["is_right"]:
                lost.append(
                    [old["question"], *(html.shortened(x["reply"], 200) for x in (old, new))]
                )
    header = ["A question that it no longer gets right", "Before", "After"]
    return html.join(
        html.muted("The model is asked some general questions before and after training."),
        table("Questions", {"general knowledge": retention}),
        html.table(header, lost) if lost else "",
    )
