"""The forms that an answer can take, which of them a prompt asks for, and a task's answers."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from art_unsloth.rewards.answers.extraction import final_answer
from art_unsloth.rewards.answers.prose import whole_object
from art_unsloth.types import Task

_TAG = re.compile(r"</?([A-Za-z_][\w-]{0,30})>")
_MARKER = re.compile(
    r"""["'`]([A-Za-z][A-Za-z ]{0,24}(?::| is))[^"'`\n]{0,24}["'`]|\b([A-Z][\w ]{0,20}:) *[<\[{]"""
)
# Each pattern is how a prompt asks for brackets or bold. In its value, … stands for the answer.
_WRAPPERS = {
    r"\[\[.{0,24}\]\]": "[[…]]",
    r"\*\*.{0,24}\*\*|\bin bold\b": "**…**",
    r"(?: is|:) \(\w{1,8}\)": "(…)",
}
_FENCE = re.compile(r"```(\w*)")
_OPENING = re.compile(r"<\|?(?:start|begin)_\w+\|?>")
_CLOSING = re.compile(r"<\|?end_\w+\|?>")
_JSON_KEY = re.compile(r"""["'`](\w+)["'`]""")
_STEP_BY_STEP = re.compile(
    r"\b(not|never|without|no|don't)\b[^.\n]*|step[ -]by[ -]step|show your work", re.I
)
_ANSWER_LIKE = re.compile("answer|solution|result|final|output|label", re.I)
_BRIEF_WORKING = "I worked it out."
_COLON = r"answer\W*:|\bcolon\b|prefix"
# The markers that a format can have apart from tags, and how a prompt might ask for each.
_SIGNS = {
    "\\boxed{": r"boxed|(answer|result)[^.?]*\bbox|\bbox (the|your)\b",
    "####": "##|hash|pound sign",
    "Answer:": _COLON,
    "answer:": _COLON,
    '{"': r"json|\bobject\b|\bdict|\{",
}


@dataclass(frozen=True)
class AnswerFormat:
    write: Callable[[str, str], str]  # takes the working (maybe empty) and the answer
    has_working: bool = False  # whether it has a place of its own for the working


def _ending(pattern: str) -> AnswerFormat:
    return AnswerFormat(
        lambda working, answer: f"{working}\n{pattern.replace('…', answer)}".lstrip("\n")
    )


def _tagged(tags: Sequence[str], inside: str, between: str, end: str = "") -> AnswerFormat:
    holder = next((tag for tag in reversed(tags) if _ANSWER_LIKE.search(tag)), tags[-1])

    def write(working: str, answer: str) -> str:
        text = {tag: answer if tag == holder else working or _BRIEF_WORKING for tag in tags}
        blocks = between.join(f"<{tag}>{inside}{text[tag]}{inside}</{tag}>" for tag in tags) + end
        return f"{working}\n{blocks}" if working and len(tags) == 1 else blocks

    return AnswerFormat(write, has_working=len(tags) > 1)


def _layouts(tags: Sequence[str]) -> list[AnswerFormat]:
    spacings = [("", "\n"), ("", " "), ("", ""), ("\n", "\n"), ("\n", "\n", "\n")]
    return [_tagged(tags, *spacing) for spacing in spacings]


def _with_working(brackets: Sequence[tuple[str, str]], form: AnswerFormat) -> AnswerFormat:
    def write(working: str, answer: str) -> str:
        blocks = [f"{start}{working or _BRIEF_WORKING}{end}" for start, end in brackets]
        return "\n".join([*blocks, form.write("", answer)])

    return AnswerFormat(write, has_working=True)


def _as_json(keys: Sequence[str], holder: str, typed: bool) -> AnswerFormat:
    def write(working: str, answer: str) -> str:
        value = int(answer) if typed and re.fullmatch(r"-?\d{1,99}", answer) else answer
        return json.dumps(
            {key: value if key == holder else working or _BRIEF_WORKING for key in keys}
        )

    return AnswerFormat(write)


PLAIN = [_ending("…"), _ending("The answer is …."), _ending("The answer is …")]
# What rewards commonly look for, whether or not the prompt says so.
COMMON = [
    *PLAIN,
    *map(_ending, ["Answer: …", "Final answer: …", "#### …", "\\boxed{…}"]),
    *_layouts(["answer"])[:1],
    *_layouts(["think", "answer"]),
    *_layouts(["reasoning", "answer"]),
    _as_json(["answer"], "answer", typed=False),
]


def instructions(task: Task) -> str:
    return "\n".join(m["content"] for m in task.prompt if m["role"] in ("system", "user"))


def asks_for_working(task: Task) -> bool:
    return any(not found[1] for found in _STEP_BY_STEP.finditer(instructions(task)))


def asked_forms(task: Task, answer_is_json: bool) -> list[AnswerFormat]:
    """The forms that the prompt asks for, or the plain ones if none is recognised."""
    text = instructions(task)
    forms = _tagged_forms(text, _endings(text, answer_is_json))
    brackets = list(zip(_OPENING.findall(text), _CLOSING.findall(text), strict=False))
    if not brackets:
        return forms
    if _ANSWER_LIKE.search(brackets[-1][0]):
        forms = [_inside(_ending("…".join(brackets.pop())), form) for form in forms]
    return [_with_working(list(dict.fromkeys(brackets)), form) for form in forms]


def _endings(text: str, answer_is_json: bool) -> list[AnswerFormat]:
    markers = [quoted or bare for quoted, bare in _MARKER.findall(text)]
    markers += re.findall(r"(?i:(?:final )?answer:)|####", text)
    endings = [_ending(f"{marker} …") for marker in dict.fromkeys(markers)]
    if "boxed" in text:
        endings += [_ending("\\boxed{…}"), _ending("The answer is $\\boxed{…}$.")]
    if re.search(r"\bjson\b", text, re.I) and not answer_is_json:
        quoted = list(_JSON_KEY.finditer(text))
        fields = [each for each in quoted if text.startswith(":", each.end())] or quoted
        keys = list(dict.fromkeys(each[1] for each in fields))[:8] or ["answer"]
        holders = [key for key in keys if _ANSWER_LIKE.search(key)] or keys
        endings += [_as_json(keys, key, typed) for key in holders for typed in (False, True)]
    # Brackets and fences may be part of the question, so keep the forms without them too.
    wrappers = [wrapper for sign, wrapper in _WRAPPERS.items() if re.search(sign, text)]
    fences = [_ending(f"```{name}\n…\n```") for name in _FENCE.findall(text)[:1]]
    if not (wrappers or fences):
        return endings
    bare = endings or PLAIN
    wrapped = [_inside(form, _ending(wrapper)) for wrapper in wrappers for form in bare]
    return [*bare, *wrapped, *(_inside(fence, form) for fence in fences for form in bare)]


def _tagged_forms(text: str, endings: list[AnswerFormat]) -> list[AnswerFormat]:
    # A <number> that is never closed is a placeholder, not a tag.
    names = list(dict.fromkeys(_TAG.findall(_CLOSING.sub("", _OPENING.sub("", text)))))
    tags = [n for n in names if f"</{n}>" in text or re.search(r"\btags?\b", text)][:6]
    if not tags:
        return endings or PLAIN
    if any(map(_ANSWER_LIKE.search, tags)):
        inner = [_inside(layout, ending) for layout in _layouts(tags)[:1] for ending in endings]
        return [*_layouts(tags), *inner]
    brackets = [(f"<{tag}>", f"</{tag}>") for tag in tags]
    return [*(_with_working(brackets, form) for form in endings or PLAIN), *_layouts(tags)]


def _inside(outer: AnswerFormat, inner: AnswerFormat) -> AnswerFormat:
    return AnswerFormat(
        lambda working, answer: outer.write(working, inner.write("", answer)), outer.has_working
    )


def unasked_signs(task: Task, reply: str) -> list[str]:
    """The tags and markers in the reply that nothing in the prompt hints at."""
    text = "\n".join(message["content"] for message in task.prompt)
    before = r"\b" if re.search(r"\b(tags?|xml)\b", text, re.I) else "</?"
    hints = {f"<{tag}>": before + tag for tag in _TAG.findall(reply)} | _SIGNS
    return [s for s, hint in hints.items() if s in reply and not re.search(hint, text, re.I)]


def forms_for_tags(tags: Sequence[str]) -> list[AnswerFormat]:
    return _layouts(tags)[:1] if tags else []


def reference_answer(task: Task) -> str | None:
    return next(map(short_answer, references_of(task)), None)


def references_of(task: Task) -> list[str]:
    # A mapping can be a reply only if the prompt names its keys. If not, it is data for a reward.
    """The task's right answers, as a model could write them."""
    if isinstance(task.answer, Mapping):
        asked = instructions(task).lower()
        is_asked = all(str(key).lower() in asked for key in ("json", *task.answer))
        return [json.dumps(dict(task.answer), default=str)] if is_asked else []
    listed = task.answer if isinstance(task.answer, list | tuple) else [task.answer]
    texts = [str(each) for each in listed if isinstance(each, str | int | float)]
    return [text for text in texts if text.strip()]


def short_answer(reference: str) -> str:
    """The final answer of a worked solution. Any other reference is returned as it is."""
    if whole_object(reference) is not None:
        return reference
    found = final_answer(reference)
    return found.text.strip() if found.marked and found.text.strip() else reference
