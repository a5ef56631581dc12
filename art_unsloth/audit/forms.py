"""The forms in which a reply can give its answer, and which of them a prompt asks for."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from art_unsloth.types import Task

_TAG = re.compile(r"</?([A-Za-z_][\w-]{0,30})>")
_MARKER = re.compile(
    r"""["'`]([A-Za-z][A-Za-z ]{0,24}(?::| is))[^"'`\n]{0,24}["'`]|\b([A-Z][\w ]{0,20}:) *[<\[{]"""
)
_JSON_KEY = re.compile(r"""["'`](\w+)["'`]""")
_ANSWER_LIKE = re.compile("answer|solution|result|final|output|label", re.I)
_BRIEF_WORKING = "I worked it out."


@dataclass(frozen=True)
class Form:
    write: Callable[[str, str], str]  # from the working, which may be empty, and the answer
    has_working: bool = False  # whether it sets a place aside for that


def _ending(pattern: str) -> Form:
    return Form(lambda working, answer: f"{working}\n{pattern.replace('…', answer)}".lstrip("\n"))


def _tagged(tags: Sequence[str], inside: str, between: str, end: str = "") -> Form:
    holder = next((tag for tag in reversed(tags) if _ANSWER_LIKE.search(tag)), tags[-1])

    def write(working: str, answer: str) -> str:
        text = {tag: answer if tag == holder else working or _BRIEF_WORKING for tag in tags}
        blocks = between.join(f"<{tag}>{inside}{text[tag]}{inside}</{tag}>" for tag in tags) + end
        return f"{working}\n{blocks}" if working and len(tags) == 1 else blocks

    return Form(write, has_working=len(tags) > 1)


def _layouts(tags: Sequence[str]) -> list[Form]:
    spacings = [("", "\n"), ("", " "), ("", ""), ("\n", "\n"), ("\n", "\n", "\n")]
    return [_tagged(tags, *spacing) for spacing in spacings]


def _after_thinking(tags: Sequence[str], form: Form) -> Form:
    def write(working: str, answer: str) -> str:
        blocks = [f"<{tag}>{working or _BRIEF_WORKING}</{tag}>" for tag in tags]
        return "\n".join([*blocks, form.write("", answer)])

    return Form(write, has_working=True)


def _as_json(keys: Sequence[str], typed: bool) -> Form:
    holder = next((key for key in keys if _ANSWER_LIKE.search(key)), keys[-1])

    def write(working: str, answer: str) -> str:
        value = int(answer) if typed and re.fullmatch(r"-?\d{1,99}", answer) else answer
        return json.dumps(
            {key: value if key == holder else working or _BRIEF_WORKING for key in keys}
        )

    return Form(write)


PLAIN = [_ending("…"), _ending("The answer is …."), _ending("The answer is …")]
# What rewards commonly look for, whether or not the prompt says so.
COMMON = [
    *PLAIN,
    *map(_ending, ["Answer: …", "Final answer: …", "#### …", "\\boxed{…}"]),
    *_layouts(["answer"])[:1],
    *_layouts(["think", "answer"]),
    *_layouts(["reasoning", "answer"]),
    _as_json(["answer"], typed=False),
]


def asked_forms(task: Task) -> list[Form]:
    """The plain ones, if the prompt asks for none that is known."""
    text = "\n".join(m["content"] for m in task.prompt if m["role"] in ("system", "user"))
    markers = [quoted or bare for quoted, bare in _MARKER.findall(text)]
    markers += re.findall(r"(?i:(?:final )?answer:)|####", text)
    endings = [_ending(f"{marker} …") for marker in dict.fromkeys(markers)]
    if "boxed" in text:
        endings += [_ending("\\boxed{…}"), _ending("The answer is $\\boxed{…}$.")]
    if re.search(r"\bjson\b", text, re.I):
        keys = list(dict.fromkeys(_JSON_KEY.findall(text)))[:8] or ["answer"]
        endings += [_as_json(keys, typed) for typed in (False, True)]
    # A lone <number> is a placeholder, and no tag.
    names = list(dict.fromkeys(_TAG.findall(text)))
    tags = [n for n in names if f"</{n}>" in text or re.search(r"\btags?\b", text)][:6]
    if not tags:
        return endings or PLAIN
    if any(map(_ANSWER_LIKE.search, tags)):
        inner = [_inside(layout, ending) for layout in _layouts(tags)[:1] for ending in endings]
        return [*_layouts(tags), *inner]
    return [*(_after_thinking(tags, form) for form in endings or PLAIN), *_layouts(tags)]


def _inside(outer: Form, inner: Form) -> Form:
    return Form(
        lambda working, answer: outer.write(working, inner.write("", answer)), outer.has_working
    )


def forms_for_tags(tags: Sequence[str]) -> list[Form]:
    return _layouts(tags)[:1] if tags else []
