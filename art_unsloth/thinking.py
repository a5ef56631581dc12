"""How models mark the thinking that comes before an answer.

Each family has its own marks. In a message they all become <think> and </think>, so a reward reads
every model's thinking in the same way.
"""

import re
from dataclasses import dataclass

from art_unsloth.types import Message

OPEN, CLOSE = "<think>", "</think>"
_CLOSING = re.compile(rf"(?<![ `'\"]){CLOSE}|{CLOSE}\n")  # and not a mention of it in a sentence
_ANY_TAG = re.compile(r"<(/?)(?:think|thinking|reasoning)>", re.I)
_FIELDS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True)
class ThinkingFormat:
    opening: str
    closing: str
    answer: str = ""  # it stands before any answer that is not a tool call
    sign: str = ""  # what every revision of its template holds, if that is not the opening

    @property
    def marks(self) -> dict[str, str]:
        """Each with what it becomes in a message."""
        marks = {self.opening.strip(): OPEN, self.closing.strip(): CLOSE}
        return marks | ({self.answer: ""} if self.answer else {})

    def translated(self, text: str) -> str:
        for mark, ours in self.marks.items():
            text = text.replace(mark, ours)
        return text


TAGS = ThinkingFormat(f"{OPEN}\n", f"\n{CLOSE}\n\n")
THINKING_FORMATS = (
    ThinkingFormat("<|channel>thought\n", "\n<channel|>", sign="<channel|>"),  # Gemma 4
    ThinkingFormat(  # gpt-oss
        "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
    ),
    TAGS,
)


def split_thinking(text: str) -> tuple[str, str]:
    """The <think> block that opens a reply, with its tags, and then the rest."""
    if not text.lstrip().startswith(OPEN):
        return "", text
    rest = text.partition(CLOSE)[2].lstrip("\n")
    return text[: len(text) - len(rest)], rest


def after_thinking(text: str) -> str:
    """Where to look for an answer: after all thinking, in any tags that a prompt may ask for.

    If the thinking was cut off, that is nothing.
    """
    tags = list(_ANY_TAG.finditer(text))
    if tags and not tags[-1][1] and not text.rstrip().endswith("</answer>"):
        return ""
    return text[max((tag.end() for tag in tags if tag[1]), default=0) :]


def without_tags(thinking: str) -> str:
    return thinking.partition(OPEN)[2].partition(CLOSE)[0].strip("\n")


def is_still_thinking(text: str) -> bool:
    return text.lstrip().startswith(OPEN) and CLOSE not in text


def thought_and_answer(reply: Message) -> tuple[str | None, str]:
    """The thought is None if the reply has none, either in its text or in a field of its own."""
    text = reply["content"]
    # Data that was sampled after an opening tag in the prompt has only the closing one.
    was_opened = OPEN not in text and bool(_CLOSING.search(text))
    thinking, answer = split_thinking(OPEN * was_opened + text)
    if thinking:
        return without_tags(thinking), answer
    return next((reply[key] for key in _FIELDS if isinstance(reply.get(key), str)), None), text
