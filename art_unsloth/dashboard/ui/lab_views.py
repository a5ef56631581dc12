"""The reward lab's results, as HTML."""

from typing import Any

from art_unsloth.dashboard.services.lab import Lab
from art_unsloth.dashboard.ui import text
from art_unsloth.errors import Problem
from art_unsloth.types import Rollout

_REPLY_CHARACTERS = 300


def ranking(lab: Lab) -> text.Html:
    if not lab.scored:
        return text.empty(
            "Type a good and a bad completion and press Score, to see which one wins."
        )
    ranked = lab.ranking()
    names = list(ranked.places[0][1].scores)
    header = ["#", "Completion", *(f"{n} × {lab.weights.get(n, 1):g}" for n in names)]
    rows = [
        [
            number,
            text.shortened(rollout.text, _REPLY_CHARACTERS),
            *(_score(rollout, name) for name in names),
            text.tag("b", f"{rollout.total:.2f}"),
            _advantage(rollout.advantage),
        ]
        for number, rollout in ranked.places
    ]
    notes = []
    if len(rows) == 1:
        notes.append(text.notice("GRPO learns by comparing, so add a second completion."))
    elif ranked.is_dead:
        dead = "This group is dead: every total is the same, so GRPO would learn nothing from it."
        notes.append(text.notice(dead, "warn"))
    if missing := [name for name in lab.weights if name not in names]:
        cause = f"{', '.join(missing)} cannot score this task, which lacks the columns for it."
        notes.append(text.notice(f"{cause} Start from one of the preset's tasks.", "warn"))
    return text.join(*notes, text.table([*header, "Total", "Advantage"], rows))


def _score(rollout: Rollout, name: str) -> text.Html:
    score = rollout.scores[name]
    reason = text.shortened(rollout.reasons.get(name, ""), _REPLY_CHARACTERS)
    shown = text.badge("unscored") if score is None else f"{score:.2f}"
    return text.join(shown, text.tag("div", reason, classes="muted"))


def _advantage(value: float) -> text.Html:
    return text.badge(f"{value:+.2f}", text.tone_of_sign(value))


def audit(report: dict[str, Any]) -> text.Html:
    findings = [
        Problem(
            f"{each['cause']}\nTask: {each['task']}\nReply: {text.shortened(each['reply'], 200)}",
            each["fix"],
            ", ".join(each["rewards"]),
        )
        for each in report["findings"]
    ]
    verdict = text.problems(findings) or text.notice("No findings: no junk reply paid off.", "good")
    untested = [text.notice(f"Not tested: {note}") for note in report["untested"]]
    names = list(next(iter(report["scores"].values()), ()))
    rows = [
        [probe, *("–" if scores[name] is None else f"{scores[name]:.2f}" for name in names)]
        for probe, scores in report["scores"].items()
    ]
    table = text.table([f"Mean over {report['tasks']} tasks", *names], rows) if rows else ""
    return text.join(verdict, *untested, table)
