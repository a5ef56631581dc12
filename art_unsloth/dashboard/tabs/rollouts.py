"""The Rollouts tab: what the model wrote at a step, and how it was scored."""

from pathlib import Path
from typing import Literal, get_args

from art_unsloth.dashboard import controls, html, lab
from art_unsloth.dashboard.controls import box, button, select
from art_unsloth.dashboard.page import Page, action
from art_unsloth.dashboard.runs import read_groups, run_name, run_names, run_path, step_range
from art_unsloth.dashboard.tabs import picked_run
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


def view(page: Page) -> html.Html:
    name, heading = page.get("read") or picked_run(page), html.Html()
    body = html.empty("There are no runs yet. Start one in the Start tab.")
    try:
        if name:
            heading, body = draw_step(run_path(page.runs, name), _step(page), _filter(page))
    except InputError as error:
        body = html.problems(error.problems)
    page.refresh_in(2)
    return html.div(
        "stack",
        controls.row(
            select("read", "Run to read", run_names(page.runs), name, sets={"step": None}),
            select("show", "Show", get_args(Filter), "all"),
            box("step", "Step", placeholder="newest"),
            button("Earlier", move, -1),
            button("Later", move, 1),
        ),
        html.tag("div", heading, id="rollout-step"),
        page.message(move),
        html.tag("div", body, id="rollout-groups"),
    )


@action
def move(page: Page, direction: int) -> None:
    path, typed = run_path(page.runs, page.get("read") or picked_run(page)), _step(page)
    here = (step_range(path) or (0, 0))[1] if typed is None else typed
    if (found := find_step(path, here + direction, direction, _filter(page))) is None:
        side = "after" if direction > 0 else "before"
        cause = f"There is no match within {_SEARCH_STEPS} steps {side} {here}."
        raise InputError(cause, "Type another step, or show all.")
    page.set("step", str(found))


def _step(page: Page) -> int | None:
    return page.number("step", "a step", least=0)


def _filter(page: Page) -> Filter:
    return next((each for each in get_args(Filter) if each == page.get("show")), "all")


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


def draw_step(path: Path, typed: int | None, show: Filter) -> tuple[html.Html, html.Html]:
    """Returns a heading, and the groups below it."""
    if not (span := step_range(path)):
        return html.Html(), html.empty(_NO_ROLLOUTS)
    step = span[1] if typed is None else typed
    hint = "Following the newest step." if typed is None else "Clear Step to follow the newest."
    heading, groups = html.heading(f"Step {step:,} of {span[1]:,}", hint), read_groups(path, step)
    views = [
        _group(group, shown, lab.loading(run_name(path), step, place))
        for place, group in enumerate(groups)
        if (shown := matching(group, show))
    ]
    nothing = "Nothing here passes the filter." if groups else "This step has no rollouts."
    onward = f"{nothing} Earlier and Later go to the nearest step with a match."
    return heading, html.join(*views) or html.empty(onward)


def _group(group: list[Row], shown: list[Row], to_lab: dict[str, str | None]) -> html.Html:
    first, dead = group[0], html.badge("dead: equal totals teach nothing", "warn")
    title = html.div(
        "group-title",
        html.tag("h3", f"Group {first.get('group', 0) + 1}"),
        html.tag("span", f"{len(shown)} of {len(group)} rollouts", classes="muted"),
        dead if matching(group, "dead") else "",
        button("Send to the lab", sets=to_lab, kind="small"),
    )
    answer = "" if first.get("answer") is None else _labelled("expected answer", first["answer"])
    task = html.div("group-task", *map(_turn, first.get("prompt", [])), answer)
    cards = html.div("rollout-cards", *map(rollout_card, shown))
    return html.tag("section", title, task, cards, classes="rollout-group")


def rollout_card(row: Row) -> html.Html:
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
    fault = row.get("error") or row.get("failure")
    error = html.join(html.notice(fault, "bad") if fault else "", _segments(row.get("breaks", [])))
    foot = html.tag("footer", *scores, html.div("muted", f"{row.get('tokens')} tokens"))
    return html.tag("article", head, turns, error, foot, classes="rollout")


def _segments(breaks: list[str]) -> html.Html:
    """A segment is a stretch of the episode that is trained as one sequence."""
    if not breaks:
        return html.Html()
    causes = (html.tag("li", f"Segment {n} began here: {why}") for n, why in enumerate(breaks, 2))
    title = html.badge(f"{len(breaks) + 1} segments", "warn")
    return html.div("segments", title, html.tag("ul", *causes))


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


def _total(row: Row) -> float:
    return row.get("total") or 0.0


def _number(value: float | None) -> str:
    return "unscored" if value is None else f"{value:.3g}"
