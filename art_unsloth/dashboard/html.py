"""Putting text from a model, a task or a log on the page: it is escaped, and its keys are hidden.

The functions here escape every argument that is not of the type `Html`.
"""

import html
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any, Literal

from art_unsloth.errors import Problem

Tone = Literal["plain", "good", "warn", "bad"]

_SECRET_NAME = re.compile(r"(^|_)(API)?(KEY|TOKEN|SECRET|PASSWORD)($|_)", re.IGNORECASE)
_KEY_SHAPES = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|sk-[\w-]{20,}|wandb_v1_\w{20,})"
    r"|(?<=://)[^\s/:@]{1,200}:[^\s/@]{1,200}(?=@)"  # a password in a URL
)
_SHORTEST_KEY = 8  # placeholders such as "none" and "EMPTY" are ordinary words too
# gr.HTML is a template, in which `${...}` and `{{...}}` have a meaning.
_TEMPLATE_SIGNS = {ord(sign): f"&#{ord(sign)};" for sign in "${}`\\"}

# The environment variables whose values are hidden. A preset's judge.api_key_env is added.
secret_variables = {name for name in os.environ if _SECRET_NAME.search(name)}


def without_keys(text: str, stand_in: Callable[[str], str] = lambda _: "[hidden]") -> str:
    for name in secret_variables.copy():  # another thread may be adding one
        if len(key := os.environ.get(name, "").strip()) >= _SHORTEST_KEY and key in text:
            text = text.replace(key, stand_in(key))
    return _KEY_SHAPES.sub(lambda match: stand_in(match[0]), text)


class KeyMask:
    """Replaces the keys of `original` with placeholders in text that the user edits, and back."""

    def __init__(self, original: str) -> None:
        known = self._stand_ins = dict[str, str]()
        without_keys(original, lambda key: known.setdefault(key, f"<hidden key {len(known) + 1}>"))

    def hide(self, text: str) -> str:
        for key, stand_in in self._stand_ins.items():
            text = text.replace(key, stand_in)
        return text

    def reveal(self, text: str) -> str:
        for key, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, key)
        return text


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def shortened(value: object, most: int) -> str:
    """Plain text. Keys are hidden before the cut, as half of one would not be recognised."""
    whole = without_keys(str(value))
    return whole if len(whole) <= most else whole[: most - 1] + "…"


class Html(str):
    """Markup that is already safe."""


def escape(value: object) -> Html:
    if isinstance(value, Html):
        return value
    text = without_keys(str(value)).encode(errors="replace").decode()  # lone surrogates break JSON
    return Html(html.escape(text).translate(_TEMPLATE_SIGNS))


def join(*parts: object) -> Html:
    return Html("".join(map(escape, parts)))


def tag(name: str, /, *content: object, classes: str = "", **attributes: object) -> Html:
    """`data_set` is written as data-set. An attribute that is None or False is left out."""
    written = "".join(
        f' {key.replace("_", "-")}="{escape("" if value is True else value)}"'
        for key, value in {"class": classes or None, **attributes}.items()
        if value is not None and value is not False
    )
    return Html(f"<{name}{written}>" + ("" if name == "input" else f"{join(*content)}</{name}>"))


def div(classes: str, *content: object) -> Html:
    return tag("div", *content, classes=classes)


def muted(*content: object) -> Html:
    return div("muted", *content)


def block(*content: object) -> Html:
    return tag("pre", *content, classes="text-block")


def log_tail(text: str) -> Html:
    return div("log-tail", tag("pre", text)) if text else Html()


def heading(title: str, explanation: str) -> Html:
    return div("section-heading", tag("h2", title), tag("p", explanation))


def card(title: str, explanation: str, *content: object, id: str | None = None) -> Html:
    return tag("section", heading(title, explanation), *content, classes="card", id=id)


def notice(text: object, tone: Tone = "plain") -> Html:
    return div(f"notice {tone}", text)


def badge(text: object, tone: Tone = "plain") -> Html:
    return tag("span", text, classes=f"badge {tone}")


def advantage_badge(value: float, label: str = "") -> Html:
    return badge(f"{label}{value:+.2f}", "good" if value > 0 else "bad" if value < 0 else "plain")


def empty(text: str) -> Html:
    """Holds the place of something that is not there yet, and says how to get it."""
    return div("empty-state", text)


def problem(found: Problem, tone: Tone = "bad", *buttons: Html) -> Html:
    key = tag("b", f"{found.key}: ") if found.key else ""
    return notice(join(key, found.cause, div("fix", found.fix), *buttons), tone)


def problems(found: Iterable[Problem], tone: Tone = "bad") -> Html:
    return join(*(problem(each, tone) for each in found))


def table(
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    attributes: Sequence[Mapping[str, Any]] = (),
) -> Html:
    """`attributes` are those of each row. On a narrow screen, every cell shows its own heading."""
    body = []
    for cells, own in zip(rows, chain(attributes, repeat({})), strict=False):
        pairs = zip(header, cells, strict=True)
        body.append(tag("tr", *(tag("td", div("", x), data_label=h) for h, x in pairs), **own))
    head = tag("thead", tag("tr", *(tag("th", cell) for cell in header)))
    return div("text-table", tag("table", head, tag("tbody", *body)))


def duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{seconds:.0f} s" if seconds < 90 else f"{hours} h " * bool(hours) + f"{minutes} min"
