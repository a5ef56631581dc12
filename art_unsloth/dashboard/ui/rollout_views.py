"""A step's groups as HTML: the task on top, and its rollouts side by side."""

import json
from typing import Any

from art_unsloth.dashboard.services.rollouts import is_dead
from art_unsloth.dashboard.ui import text
from art_unsloth.dashboard.ui.live import pickable
from art_unsloth.dashboard.ui.text import Html, Tone, join, tag
from art_unsloth.runs.step_log import Row
from art_unsloth.types import Message

_STOPS: dict[str, tuple[str, Tone]] = {
    "done": ("done", "plain"),
    "token_limit": ("cut off: tokens", "warn"),
    "turn_limit": ("cut off: turns", "warn"),
    "error": ("error", "bad"),
}


def group_view(group: list[Row], shown: list[Row], address: str) -> Html:
    """`address` comes back with a click on its button."""
    first = group[0]
    title = tag(
        "div",
        tag("h3", f"Group {first.get('group', 0) + 1}"),
        tag("span", f"{len(shown)} of {len(group)} rollouts", classes="muted"),
        text.badge("dead: equal totals teach nothing", "warn") if is_dead(group) else "",
        pickable("button", address, "Send to the lab", classes="send"),
        classes="group-title",
    )
    answer = first.get("answer")
    task = tag(
        "div",
        *map(_turn, first.get("prompt", [])),
        "" if answer is None else _labelled("expected answer", _plain(answer)),
        classes="group-task",
    )
    cards = tag("div", *map(_card, shown), classes="rollout-cards")
    return tag("section", title, task, cards, classes="rollout-group")


def _card(row: Row) -> Html:
    advantage = row.get("advantage") or 0
    reason = str(row.get("stop_reason"))
    head = tag(
        "header",
        tag("b", f"total {_number(row.get('total'))}"),
        text.badge(f"advantage {advantage:+.2f}", text.tone_of_sign(advantage)),
        text.badge(*_STOPS.get(reason, (reason, "plain"))),
    )
    reasons = row.get("reasons") or {}
    scores = (
        tag(
            "div",
            f"{name} ",
            tag("b", _number(score)),
            tag("span", f" {reasons.get(name, '')}", classes="muted"),
        )
        for name, score in (row.get("scores") or {}).items()
    )
    return tag(
        "article",
        head,
        tag("div", *map(_turn, row.get("completion", [])), classes="turns"),
        text.notice(row["error"], "bad") if row.get("error") else "",
        tag("footer", *scores, tag("div", f"{row.get('tokens')} tokens", classes="muted")),
        classes="rollout",
    )


def _turn(message: Message) -> Html:
    role, content = message.get("role"), message.get("content")
    calls = [call.get("function", call) for call in message.get("tool_calls") or []]
    if role == "tool":
        label = f"{'failed' if message.get('error') else 'result'}: {message.get('name', 'tool')}"
        return _labelled(label, _plain(content), "tool bad" if message.get("error") else "tool")
    return join(
        _labelled(role, _plain(content or "(empty)")) if content or not calls else "",
        *(_labelled(f"call: {c.get('name')}", _plain(c.get("arguments")), "tool") for c in calls),
    )


def _labelled(label: object, content: str, classes: str = "") -> Html:
    return tag("div", tag("small", label), tag("div", content), classes=f"turn {classes}")


def _plain(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _number(value: float | None) -> str:
    return "unscored" if value is None else f"{value:.3g}"
