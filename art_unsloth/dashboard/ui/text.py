"""HTML for `gr.HTML` from text that a model, a task or a file name supplied.

Such text must not reach gr.Markdown, gr.Chatbot, gr.Info, gr.Error or a widget's `info`, which all
render markup. Everything here escapes its arguments, apart from those of type `Html`.
"""

import html
from collections.abc import Iterable, Sequence
from typing import Literal

from art_unsloth.dashboard.services.redaction import without_keys
from art_unsloth.errors import Problem

Tone = Literal["plain", "good", "warn", "bad"]


class Html(str):
    """Markup that is already safe."""


def escape(value: object) -> Html:
    if isinstance(value, Html):
        return value
    text = without_keys(str(value)).encode(errors="replace").decode()  # lone surrogates break JSON
    # gr.HTML is a template, in which `${...}` and `{{...}}` have a meaning.
    return Html(html.escape(text).translate({ord(sign): f"&#{ord(sign)};" for sign in "${}`\\"}))


def join(*parts: object) -> Html:
    return Html("".join(map(escape, parts)))


def tag(name: str, *content: object, classes: str = "") -> Html:
    opening = f'{name} class="{escape(classes)}"' if classes else name
    return Html(f"<{opening}>{join(*content)}</{name}>")


def block(text: object) -> Html:
    """Fixed-width text with its line breaks."""
    return tag("pre", text, classes="text-block")


def heading(title: str, explanation: str = "") -> Html:
    return tag("div", tag("h2", title), tag("p", explanation), classes="section-heading")


def notice(text: object, tone: Tone = "plain") -> Html:
    return tag("div", text, classes=f"notice {tone}")


def badge(text: object, tone: Tone = "plain") -> Html:
    return tag("span", text, classes=f"badge {tone}")


def tone_of_sign(value: float) -> Tone:
    return "good" if value > 0 else "bad" if value < 0 else "plain"


def empty(text: object) -> Html:
    """Holds the place of something that is yet to come, and says how to get it."""
    return tag("div", text, classes="empty-state")


def problems(found: Iterable[Problem], tone: Tone = "bad") -> Html:
    def one(problem: Problem) -> Html:
        key = tag("b", f"{problem.key}: ") if problem.key else ""
        return notice(join(key, problem.cause, tag("div", problem.fix, classes="fix")), tone)

    return join(*map(one, found))


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Html:
    head = tag("thead", tag("tr", *(tag("th", cell) for cell in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body), classes="text-table")


def shortened(value: object, most: int) -> str:
    """Plain text. Keys go first, as half of one would no longer be recognised."""
    whole = without_keys(str(value))
    return whole if len(whole) <= most else whole[: most - 1] + "…"
