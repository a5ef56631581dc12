"""The one client for judges and teachers. It caches, counts, and fails with NoReplyError."""

import asyncio
import hashlib
import json
import re
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

from art_unsloth.config.schema import JudgeSettings
from art_unsloth.errors import InputError, excerpt
from art_unsloth.llm.endpoint import Endpoint
from art_unsloth.llm.local import LocalChat
from art_unsloth.llm.replies import Chat, NoReplyError, json_object
from art_unsloth.types import Message

T = TypeVar("T")

COUNTS = ("calls", "cached", "failures", "prompt_tokens", "completion_tokens")
_CACHE_SIZE = 10_000
_GREETING: list[Message] = [{"role": "user", "content": 'Answer with JSON only: {"ok": true}'}]
_GREETING_SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
# The starts of special tokens, which a server would not read as text.
_TOKEN_LIKE = re.compile(r"<(?=[^\s=\d])|\[(?=/?[A-Z_]{3,}\])")


class Judge:
    def __init__(self, model: Chat) -> None:
        self._model = model
        self._cache: OrderedDict[bytes, asyncio.Task[Any]] = OrderedDict()
        self.counts: Counter[str] = Counter()
        self.failures_in_a_row = 0
        self.last_failure = ""

    @classmethod
    def of(cls, settings: JudgeSettings) -> "Judge":
        if not settings.model:
            raise InputError(
                "This reward needs a model to ask.",
                "Set judge.model, with judge.base_url for an OpenAI-compatible endpoint (vLLM, "
                "llama.cpp, Ollama or hosted), or without it to run that model here.",
                "judge.model",
            )
        return cls(Endpoint(settings) if settings.base_url else LocalChat(settings))

    async def ask(
        self, messages: list[Message], schema: dict[str, Any], read: Callable[[dict[str, Any]], T]
    ) -> T:
        """`read` raises NoReplyError for an object that it cannot use."""
        key = hashlib.sha256(json.dumps([messages, schema]).encode()).digest()
        if key in self._cache:  # answered, or still on its way
            self.counts["cached"] += 1
            self._cache.move_to_end(key)
        else:
            self._cache[key] = asyncio.create_task(self._call(messages, schema, read))
            if len(self._cache) > _CACHE_SIZE:
                self._cache.popitem(last=False)
        try:
            return await self._cache[key]
        except BaseException:
            self._cache.pop(key, None)
            raise

    async def call_until_heard(self, most_failures: int) -> None:
        """After a failure, find out whether the judge is down. Any reply shows that it is not."""
        while 0 < self.failures_in_a_row < most_failures:
            try:
                await self._model.complete(_GREETING, _GREETING_SCHEMA)
                return
            except NoReplyError as error:
                self.failures_in_a_row += 1
                self.last_failure = str(error)

    def close(self) -> None:
        self._model.close()

    async def _call(
        self, messages: list[Message], schema: dict[str, Any], read: Callable[[dict[str, Any]], T]
    ) -> T:
        self.counts["calls"] += 1
        reply = None
        try:
            reply = await self._model.complete(messages, schema)
            self.counts["prompt_tokens"] += reply.prompt_tokens
            self.counts["completion_tokens"] += reply.completion_tokens
            verdict = read(json_object(reply.text))
        except NoReplyError as error:
            self.counts["failures"] += 1
            self.failures_in_a_row += 1
            self.last_failure = f"{error}: {excerpt(reply.text)}" if reply else str(error)
            if reply and reply.is_cut_off:  # a model that thinks first may never reach its verdict
                self.last_failure += " (cut off by max_tokens)"
            raise NoReplyError(self.last_failure) from None
        self.failures_in_a_row = 0
        return verdict


def as_data(value: object) -> str:
    """JSON, in whose strings no text can close a frame or pass for a special token."""
    text = json.dumps(value, ensure_ascii=False, indent=1, default=str)
    escaped = _TOKEN_LIKE.sub(lambda found: f"\\u{ord(found.group()):04x}", text)
    return escaped.encode(errors="replace").decode()
