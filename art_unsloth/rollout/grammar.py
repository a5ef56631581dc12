"""Keeping a reply to a JSON schema, and telling afterwards which of its tokens were forced."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from art_unsloth.rollout.chat import ChatFormat

# Given the choice, a small model can write white space until its tokens run out.
_ONE_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class JsonGrammar:
    def __init__(self, chat: ChatFormat, schema: dict[str, Any]) -> None:
        """Raises ValueError for a schema that cannot be enforced."""
        self.schema, self._chat = schema, chat
        self._strict, self._any_layout = (
            LLMatcher(
                _vocabulary(chat),
                LLMatcher.grammar_from_json_schema(schema, {"coerce_one_of": True}, layout),
                log_level=0,
            )
            for layout in (_ONE_LAYOUT, None)
        )
        if self._strict.is_error():
            raise ValueError(self._strict.get_error().splitlines()[0])

    def follower(self) -> "Follower":
        return Follower(self._strict.deep_copy())

    def accepts(self, token_ids: list[int]) -> bool:
        matcher = self._any_layout.deep_copy()
        return matcher.consume_tokens(token_ids) and matcher.is_accepting()

    def were_free(self, token_ids: Sequence[int]) -> list[bool]:
        """For each token, whether the model had a choice of anything but its spelling.

        vLLM follows a grammar of its own, so any layout is read here.
        """
        matcher, texts, free = self._any_layout.deep_copy(), _without_spaces(self._chat), []
        for token_id in token_ids:
            was_free = not matcher.is_error() and _is_choice(matcher, texts[token_id], texts)
            free.append(matcher.consume_token(token_id) and was_free)
        return free


def _is_choice(matcher: LLMatcher, text: bytes, texts: list[bytes]) -> bool:
    """A rival that only begins the text may still lead elsewhere, as "no" does beside "none"."""
    rivals = _allowed(matcher).nonzero()[0]
    if any(not (text.startswith(texts[x]) or texts[x].startswith(text)) for x in rivals):
        return True
    if not (shorter := [x for x in rivals if 0 < len(texts[x]) < len(text)]):
        return False
    (after := matcher.deep_copy()).consume_token(first := min(shorter, key=lambda x: len(texts[x])))
    return _is_choice(after, text[len(texts[first]) :], texts)


class Follower:
    """Follows one reply as it is drawn."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher, self._read = matcher, 0

    def banned(self, drawn: list[int], size: int) -> np.ndarray:
        """A mask of the tokens that may not come next. A model may have more than its tokenizer."""
        self._matcher.consume_tokens(drawn[self._read :])
        self._read, allowed = len(drawn), _allowed(self._matcher)[:size]
        return ~np.pad(allowed, (0, size - len(allowed)))


def bytes_of(token_id: int, chat: ChatFormat) -> bytes:
    """Decoding it alone would lose a part of a character."""
    vocabulary = _vocabulary(chat)
    return vocabulary.decode_bytes([token_id]) if token_id < vocabulary.vocab_size else b""


def _allowed(matcher: LLMatcher) -> np.ndarray:
    return np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0


@functools.lru_cache(maxsize=4)
def _vocabulary(chat: ChatFormat) -> LLTokenizer:
    others = sorted(chat.stop_ids - {chat.end_of_turn})
    return LLTokenizer(chat.tokenizer.to_str(), eos_token=[chat.end_of_turn, *others])


@functools.lru_cache(maxsize=4)
def _without_spaces(chat: ChatFormat) -> list[bytes]:
    """Each token's text. The tokens that end a reply all say the same."""
    size = _vocabulary(chat).vocab_size
    return [
        b"\0" if token in chat.stop_ids else b"".join(bytes_of(token, chat).split())
        for token in range(size)
    ]
