"""The Rollouts tab: what the model wrote at a step, and how it was scored."""

import json
import time
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

import gradio as gr

from art_unsloth.dashboard import html, tabs
from art_unsloth.dashboard.runs import read_groups, run_names, run_path, step_range
from art_unsloth.dashboard.tabs import PageState, Updates, on
from art_unsloth.errors import InputError
from art_unsloth.rewards.scoring import DEAD_SPREAD
from art_unsloth.runs.files import Row
from art_unsloth.types import Message

Filter = Literal["all", "best", "worst", "dead", "cut off"]

_SEARCH_STEPS = 500  # so that a search with no match ends soon
_NO_ROLLOUTS = "There are no rollouts yet. GRPO writes them from step 1, and `sft` writes none."
_STOPS: dict[str, tuple[str, html.Tone]] = {
    "token_limit": ("cut off: tokens", "warn"),
    "turn_limit": ("cut off: turns", "warn"),
    "error": ("error", "bad"),
}


def build(page: PageState, tab: gr.Tab) -> None:
    with gr.Row(elem_classes="controls"):
        picked = gr.Dropdown([], label="Run to read", allow_custom_value=True, scale=3)
        wanted = gr.Radio(list(get_args(Filter)), value="all", label="Show", scale=4, min_width=480)
        step = gr.Textbox(label="Step", placeholder="newest", max_lines=1, scale=1, min_width=100)
        earlier = gr.Button("Earlier", scale=0, min_width=90)
        later = gr.Button("Later", scale=0, min_width=90)
    position, message = gr.HTML(elem_id="rollout-step"), gr.HTML(elem_classes="message")
    groups = tabs.clickable_html("rollout-groups")

    def view(name: str | None, typed: str | None, show: Filter) -> Updates:
        heading, body = "", html.empty("Pick a run above, or start one in the Runs tab.")
        try:
            if name:
                heading, body = draw_step(run_path(page.runs, name), typed, show)
        except InputError as error:
            body = html.problems(error.problems)
        return {picked: gr.update(choices=run_names(page.runs)), position: heading, groups: body}

    def on_move(direction: int, name: str | None, typed: str | None, show: Filter) -> Any:
        try:
            path = run_path(page.runs, name)
            here = _step(typed, (step_range(path) or (0, 0))[1])
        except InputError:
            return gr.skip()  # the view says what is wrong
        if (found := find_step(path, here + direction, direction, show)) is None:
            side = "after" if direction > 0 else "before"
            return gr.skip(), html.notice(f"No match within {_SEARCH_STEPS} steps {side} {here}.")
        return str(found), ""

    def on_send(event: gr.SelectData) -> tuple[Any, ...]:
        name, at, place = json.loads(event.value)  # the group as drawn, as the run may have gone on
        try:
            group = read_groups(run_path(page.runs, name), at)[place]
        except (InputError, IndexError):
            gone = html.notice("That group is gone: its run was resumed or removed.", "warn")
            return gr.skip(), gr.skip(), gone
        # The lab hears only of a change, and the same group may be sent twice.
        return [{**row, "sent": time.time()} for row in group], gr.Tabs(selected="lab"), ""

    choice = [picked, step, wanted]
    on(earlier.click, partial(on_move, -1), choice, [step, message])
    on(later.click, partial(on_move, 1), choice, [step, message])
    on(groups.select, on_send, None, [page.lab_group, page.tabs, message])
    on(page.run.change, lambda name: name, page.run, picked)
    on(picked.change, lambda: ("", ""), None, [step, message])
    on([wanted.change, step.input], lambda: "", None, message)
    tabs.keep_fresh(page, tab, 2, view, choice, [picked, position, groups])


def matching(group: list[Row], wanted: Filter) -> list[Row]:
    """The group's rollouts that pass the filter, best first. A dead group has no best or worst."""
    ranked = sorted(group, key=_total, reverse=True)
    is_dead = _total(ranked[0]) - _total(ranked[-1]) <= DEAD_SPREAD
    if wanted == "dead":
        return ranked if is_dead else []
    if wanted == "cut off":
        return [row for row in ranked if row.get("stop_reason") in ("token_limit", "turn_limit")]
    if wanted in ("best", "worst"):
        extreme = _total(ranked[0 if wanted == "best" else -1])
        return [] if is_dead else [r for r in ranked if abs(_total(r) - extreme) <= DEAD_SPREAD]
    return ranked


def find_step(path: Path, start: int, direction: int, wanted: Filter) -> int | None:
    """The nearest step with a match, searching from `start` forwards (1) or backwards (-1)."""
    first, last = step_range(path) or (0, -1)
    steps = range(max(start, first), last + 1)
    if direction < 0:
        steps = range(min(start, last), first - 1, -1)
    for step in steps[:_SEARCH_STEPS]:
        if any(matching(group, wanted) for group in read_groups(path, step)):
            return step
    return None


def draw_step(path: Path, typed: str | None, show: Filter) -> tuple[str, html.Html]:
    """Returns a heading, and the groups below it."""
    if not (span := step_range(path)):
        return "", html.empty(_NO_ROLLOUTS)
    step = _step(typed, newest=span[1])
    hint = "Clear Step to follow the newest." if typed else "Following the newest step."
    heading, groups = html.heading(f"Step {step:,} of {span[1]:,}", hint), read_groups(path, step)
    views = [
        _group(group, shown, json.dumps([path.name, step, place]))
        for place, group in enumerate(groups)
        if (shown := matching(group, show))
    ]
    nothing = "Nothing here passes the filter." if groups else "This step has no rollouts."
    onward = f"{nothing} Earlier and Later go to the nearest step with a match."
    return heading, html.join(*views) or html.empty(onward)


def _group(group: list[Row], shown: list[Row], address: str) -> html.Html:
    first, dead = group[0], html.badge("dead: equal totals teach nothing", "warn")
    title = html.div(
        "group-title",
        html.tag("h3", f"Group {first.get('group', 0) + 1}"),
        html.tag("span", f"{len(shown)} of {len(group)} rollouts", classes="muted"),
        dead if matching(group, "dead") else "",
        html.tag("button", "Send to the lab", classes="send", pick=address),
    )
    answer = "" if first.get("answer") is None else _labelled("expected answer", first["answer"])
    task = html.div("group-task", *map(_turn, first.get("prompt", [])), answer)
    cards = html.div("rollout-cards", *map(_rollout, shown))
    return html.tag("section", title, task, cards, classes="rollout-group")


def _rollout(row: Row) -> html.Html:
    stop, reasons = str(row.get("stop_reason")), row.get("reasons") or {}
    head = html.tag(
        "header",
        html.tag("b", f"total {_number(row.get('total'))}"),
        html.advantage_badge(row.get("advantage") or 0, "advantage "),
        html.badge(*_STOPS.get(stop, (stop, "plain"))),
    )
    scores = []
    for name, score in (row.get("scores") or {}).items():
        reason = html.tag("span", f" {reasons.get(name, '')}", classes="muted")
        scores.append(html.div("", f"{name} ", html.tag("b", _number(score)), reason))
    turns = html.div("turns", *map(_turn, row.get("completion", [])))
    error = html.notice(row["error"], "bad") if row.get("error") else ""
    foot = html.tag("footer", *scores, html.div("muted", f"{row.get('tokens')} tokens"))
    return html.tag("article", head, turns, error, foot, classes="rollout")


def _turn(message: Message) -> html.Html:
    role, content = message.get("role"), message.get("content")
    if role == "tool":
        label = f"{'failed' if message.get('error') else 'result'}: {message.get('name', 'tool')}"
        return _labelled(label, content, "tool bad" if message.get("error") else "tool")
    calls = [call.get("function", call) for call in message.get("tool_calls") or []]
    return html.join(
        _labelled(role, content or "(empty)") if content or not calls else "",
        *(_labelled(f"call: {call.get('name')}", call.get("arguments"), "tool") for call in calls),
    )


def _labelled(label: object, content: object, classes: str = "") -> html.Html:
    body = html.div("", html.as_text(content))
    return html.div(f"turn {classes}", html.tag("small", label), body)


def _step(typed: str | None, newest: int) -> int:
    step = tabs.whole_number(typed, "a step", least=0)
    return newest if step is None else step


def _total(row: Row) -> float:
    return row.get("total") or 0.0


def _number(value: float | None) -> str:
    return "unscored" if value is None else f"{value:.3g}"
