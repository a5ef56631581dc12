"""Reads a reply as plain sentences or a JSON object, and spots wording that avoids an answer."""

import json
import re
from typing import Any


class NoAnswerError(Exception):
    """The reply commits to no single answer. The message is the reason for its score."""


HEDGED = "hedges between several answers"
OR = r"\bor\b(?! (?:more|less|fewer|so)\b)"
ALTERNATIVE = re.compile(
    rf"{OR}|\b(?:alternatively|maybe|perhaps|possibly|(?:could|might|may) (?:also )?be)\b", re.I
)
NEGATION = r"(?:\b(?:not|never|cannot|neither|nor|except|anything but)|n't)\b"
SECOND_THOUGHT = re.compile(r"\b(?:actually|really|instead|rather|but|however|answer)\b", re.I)
EXPLANATION = re.compile(
    r",? (?:because|since)\b"
    r"|, (?:as|not(?= [A-Z])|which(?! (?:means|makes|gives|leaves|equals|rounds)))\b"
)

_SIGNS = str.maketrans({"−": "-", "–": "-", "’": "'", "⁄": "/", "`": None})
# Stars are Markdown, unless they multiply: 2*3, 2**3, 2 * 3.
_STARS = re.compile(r"((?<=[\w)}])\*{1,2}(?=[\w(\\{]|-\w)|(?<=\S )\*{1,2}(?= ))|\*+")
_UNDERSCORES = re.compile(r"(?<!\w)_{1,2}([^_\n]{1,80})_{1,2}(?!\w)")
_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm)?|math(?:bf|rm)|mbox) ?\{([^{}]*+)\}")
_DECORATION = re.compile(
    r"\\?\$|(?<!\\)\\[()\[\]!]|\\(?:left|right|displaystyle)(?![a-z])|\\(?=%)|°|\^\{?\\circ\}?"
)
_LATEX_SPACE = re.compile(r"(?<!\\)\\(?:[,;: ]|q?quad)|~")
_SENTENCE_END = re.compile(
    r"\n|(?<=[.!?])(?<!\\!)(?<!\b[A-Z]\.)(?<!\b(?:Mr|Ms|Dr|St|Mt|Jr|Rs|vs)\.)(?<!\bMrs\.) (?![a-z])"
)
BULLET = re.compile(r"^ ?(?:[-*•]|\d{1,2}[.)]) (?=\S)", re.M)


def plain(text: str) -> str:
    """One line, without Markdown, dollar signs or the LaTeX that only decorates."""
    text = _STARS.sub(r"\1", text.translate(_SIGNS))
    text = _UNDERSCORES.sub(r"\1", text)
    text = _TEXT_COMMAND.sub(r" \1", re.sub(r"\{,\}|,\\! ?", ",", text))
    return " ".join(_LATEX_SPACE.sub(" ", _DECORATION.sub("", text)).split())


def sentences(text: str) -> list[str]:
    """The sentences and lines that say something, markup included."""
    return [part.strip() for part in _SENTENCE_END.split(text) if re.search(r"[^\W_]", part)]


def without_explanation(sentence: str) -> str:
    return EXPLANATION.split(sentence, maxsplit=1)[0]


def whole_object(text: str) -> dict[str, Any] | None:
    """The JSON object that makes up all of `text`, with or without a code fence. Else None."""
    text = re.sub(r"\A```(?i:json)?\n(.*)```\Z", r"\1", text.strip(), flags=re.S).strip()
    try:
        return json.loads(text) if text.startswith("{") else None
    except (ValueError, RecursionError):
        return None


def only_object(text: str) -> dict[str, Any] | None:
    """The one JSON object among any other words. Two objects are two guesses, and give None."""
    return whole_object(text[max(0, text.find("{")) : text.rfind("}") + 1])
