"""From a reply's ids, as they come, to its text and calls. Whole replies are read this way too."""

from collections.abc import Sequence
from typing import Literal

from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.types import ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


class _Text:
    """Decodes each id beside those just before it, as a character can be split across tokens."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._before: list[int] = []
        self._pending: list[int] = []

    def add(self, token_id: int) -> str:
        self._pending.append(token_id)
        text = self.rest()
        if not text or text.endswith("\ufffd"):
            return ""
        self._before, self._pending = self._pending, []
        return text

    def rest(self) -> str:
        known = self._chat.reply_text(self._before)
        return self._chat.reply_text(self._before + self._pending)[len(known) :]


class Reply:
    """Text is held back for as long as it may turn out to be a stop string or a call."""

    def __init__(
        self, chat: ChatFormat, max_tokens: int, stops: Sequence[str], tools: Sequence[str]
    ) -> None:
        self.tokens = 0
        self.is_stopped = False
        self._chat, self._max_tokens, self._tools = chat, max_tokens, tools
        self._stops = [stop for stop in stops if stop]
        self._text = _Text(chat)
        self._held = ""
        self._has_shown = False

    def begin_with(self, token_ids: Sequence[int]) -> None:
        """Ids that were put into the model's mouth."""
        self._held += "".join(map(self._text.add, token_ids))

    def add(self, token_ids: Sequence[int]) -> str:
        """Returns the text that is now certain."""
        for token_id in token_ids:
            if self.is_stopped:
                break
            self.tokens += 1
            self.is_stopped = token_id in self._chat.stop_ids
            self._hold(self._text.add(token_id))
        return self._release(self._before_calls(_before_any(self._held, self._stops)))

    def finish(self) -> tuple[str, list[ToolCall], FinishReason]:
        """The remaining text, the calls, and why it ended."""
        self._hold(self._text.rest())
        if not self.is_stopped and self.tokens >= self._max_tokens:
            return self._held, [], "length"  # as in training, a reply that is cut off calls nothing
        prose = self._release(self._before_calls(self._held))
        around, found = self._chat.calls.read(self._held, self._tools) if self._tools else ("", [])
        if not (calls := [call for call in found if not call.fault]):
            return prose + self._held, [], "stop"
        return prose + "\n" * bool(around and self._has_shown) + around, calls, "tool_calls"

    def _hold(self, text: str) -> None:
        self._held += text
        if found := [at for stop in self._stops if (at := self._held.find(stop)) >= 0]:
            self._held, self.is_stopped = self._held[: min(found)], True
            self._text = _Text(self._chat)  # drops half a character after the stop string

    def _before_calls(self, text: str) -> str:
        return _before_any(text, [self._chat.calls.opening]).rstrip() if self._tools else text

    def _release(self, text: str) -> str:
        self._held = self._held[len(text) :]
        self._has_shown |= bool(text)
        return text


def _before_any(text: str, marks: Sequence[str]) -> str:
    """Up to the first mark, or to what may become one."""
    starts = [len(text)]
    for mark in marks:
        at_the_end = range(max(0, len(text) - len(mark)), len(text))
        starts += [at for at in at_the_end if mark.startswith(text[at:])]
        starts += [text.index(mark)] if mark in text else []
    return text[: min(starts)]
