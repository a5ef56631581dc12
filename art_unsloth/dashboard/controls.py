"""Boxes, lists and buttons. Each box is tied to a name in the page's state.

A box shows what the state has under its name, or else the `value` that is given here. `sets` are
further changes that the browser makes to the state when the control is used.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from art_unsloth.dashboard import html
from art_unsloth.dashboard.html import Html, div, tag
from art_unsloth.dashboard.page import Action, Page, action, name_of
from art_unsloth.dashboard.results import Result

Changes = Mapping[str, str | None]

MAX_UPLOAD_BYTES = 2**29


def field(control: Html, label: str, key: str = "", help: object = "", wide: bool = False) -> Html:
    title = div("label", label, tag("code", key) if key else "")
    return div("field wide" if wide else "field", title, control, div("help", help))


def box(
    name: str,
    label: str,
    value: str = "",
    *,
    key: str = "",
    help: object = "",
    lines: int = 1,
    sets: Changes | None = None,
    enter: Action | None = None,
    **attributes: Any,
) -> Html:
    """The Enter key calls `enter`."""
    attributes |= _tied(name, f"{label} {key}", value, sets)
    attributes |= {"data_enter": enter and json.dumps([name_of(enter)]), "spellcheck": "false"}
    shape = {"rows": lines} if lines > 1 else {"autocomplete": "off"}
    control = tag("textarea" if lines > 1 else "input", **shape, **attributes)
    return field(control, label, key, help, wide=lines > 1)


def select(
    name: str,
    label: str,
    choices: Iterable[str] | Mapping[str, str],
    value: str = "",
    *,
    key: str = "",
    help: object = "",
    sets: Changes | None = None,
) -> Html:
    """A mapping has the words to show for each choice. `value` is always listed."""
    words = dict(choices) if isinstance(choices, Mapping) else {each: each for each in choices}
    words.setdefault(value, value)
    options = (tag("option", text, value=each) for each, text in words.items())
    control = tag("select", *options, **_tied(name, f"{label} {key}", value, sets))
    return field(control, label, key, help)


def checkbox(
    name: str, label: str, value: bool = False, *, key: str = "", help: object = ""
) -> Html:
    """Its state is "true" or "false"."""
    control = tag("input", type="checkbox", **_tied(name, f"{label} {key}", json.dumps(value)))
    title = tag("label", control, label, tag("code", key) if key else "", classes="label")
    return div("field tick", title, div("help", help))


def slider(name: str, label: str, value: float, low: float, high: float, step: float) -> Html:
    limits: dict[str, Any] = {"min": low, "max": high, "step": step}
    bar = tag("input", type="range", **limits, **_tied(name, f"{label}, as a slider", f"{value:g}"))
    typed = tag("input", inputmode="decimal", **_tied(name, label, f"{value:g}"))
    return field(div("slider", bar, typed), label)


def _tied(name: str, label: str, value: str, sets: Changes | None = None) -> dict[str, Any]:
    changes = json.dumps(sets) if sets else None
    return {"name": name, "aria_label": label.strip(), "data_value": value, "data_set": changes}


def button(
    label: str,
    calls: Action | None = None,
    *arguments: Any,
    sets: Changes | None = None,
    kind: str = "",
    **attributes: Any,
) -> Html:
    attributes["data_act"] = calls and json.dumps([name_of(calls), *arguments])
    return tag("button", label, classes=kind, data_set=sets and json.dumps(sets), **attributes)


def upload(label: str, calls: Action, accept: Iterable[str]) -> Html:
    """`calls` gets the path of the uploaded file, from the presets folder."""
    options: dict[str, Any] = {"data_upload": name_of(calls), "data_limit": MAX_UPLOAD_BYTES}
    control = tag("input", type="file", accept=",".join(accept), aria_label=label, **options)
    return tag("label", label, control, classes="button upload")


def download(label: str, address: str) -> Html:
    return tag("a", label, href=address, download=True, classes="button")


def row(*content: object) -> Html:
    return div("controls", *content)


def grid(*content: object) -> Html:
    return div("fields", *content)


def fold(name: str, title: str, *content: object, is_open: bool = False) -> Html:
    """It stays as the user last left it. `is_open` opens it whatever they did."""
    summary, body = tag("summary", title), div("stack", *content)
    return tag("details", summary, body, data_fold=f"open/{name}", data_open=is_open)


@action
def stop_job(page: Page, name: str) -> None:
    page.stop(name)


def waiting(result: Result, text: str, stops: str | None = None) -> Html:
    """Stands in for a result that is still being made. `stops` is the name that started it."""
    stop = button("Stop", stop_job, stops, kind="small") if stops else ""
    return div("notice plain waiting", div("", text, html.muted(result.progress)), stop)


def finding(result: Result, again: str, *content: object) -> Html:
    """Shows a result with its warnings. An old one is greyed out, under the advice `again`."""
    warnings = (html.notice(each, "warn") for each in result.warnings)
    old = html.notice(f"This result is old: its inputs have changed. {again}", "warn")
    body = div("stack old" if result.is_old else "stack", *warnings, *content)
    return div("result", old if result.is_old else div(""), body)
