"""The one client for judges and teachers. It caches, counts, and fails with NoReplyError."""

import asyncio
import hashlib
import json
import logging
import re
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

from art_unsloth.config.schema import JudgeSettings
from art_unsloth.errors import InputError, excerpt
from art_unsloth.rewards.judges.endpoint import Endpoint
from art_unsloth.rewards.judges.local import LocalChat
from art_unsloth.rewards.judges.replies import BusyError, Chat, NoReplyError, Reply, json_object
from art_unsloth.types import Message

logger = logging.getLogger(__name__)

T = TypeVar("T")

COUNTS = ("calls", "cached", "failures", "prompt_tokens", "completion_tokens")
_CACHE_SIZE = 10_000
_LONGEST_PAUSE = 30  # seconds
_TRIES_AFTER_WAITING = 3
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
    def __init__(
        self, model: Chat, concurrency: int = 8, max_wait: float = 0, max_failures: int = 0
    ) -> None:
        """A busy model gets `max_wait` seconds to recover. One that has left `max_failures` calls
        in a row unanswered is asked no more."""
        self._model, self._max_wait, self._max_failures = model, max_wait, max_failures
        self._slots, self._waiting = asyncio.Semaphore(concurrency), asyncio.Lock()
        self._is_silent = self._has_waited_in_vain = False
        self._cache: OrderedDict[bytes, asyncio.Task[Any]] = OrderedDict()
        self.counts: Counter[str] = Counter()
        self.failures_in_a_row = 0
        self.last_failure = ""

    @classmethod
    def of(cls, settings: JudgeSettings, max_failures: int = 0) -> "Judge":
        if not settings.model:
            raise InputError(
                "This reward needs a model to ask.",
                "Set judge.model, with judge.base_url for an OpenAI-compatible endpoint (vLLM, "
                "llama.cpp, Ollama or hosted), or without it to run that model here.",
                "judge.model",
            )
        model = Endpoint(settings) if settings.base_url else LocalChat(settings)
        max_wait = settings.max_wait if settings.max_retries else 0
        return cls(model, settings.concurrency, max_wait, max_failures)

    @property
    def is_down(self) -> bool:
        return 0 < self._max_failures <= self.failures_in_a_row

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

    async def call_until_heard(self) -> None:
        """After a failure, find out whether the judge is down. Any reply shows that it is not."""
        while 0 < self.failures_in_a_row < self._max_failures:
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
        async with self._slots:
            if self.is_down and self._is_silent:
                raise NoReplyError(self.last_failure)
            self.counts["calls"] += 1
            reply = None
            try:
                reply = await self._complete(messages, schema)
                self.counts["prompt_tokens"] += reply.prompt_tokens
                self.counts["completion_tokens"] += reply.completion_tokens
                verdict = read(json_object(reply.text))
            except NoReplyError as error:
                self.counts["failures"] += 1
                self.failures_in_a_row += 1
                self._is_silent = reply is None
                self.last_failure = f"{error}: {excerpt(reply.text)}" if reply else str(error)
                if reply and reply.is_cut_off:  # a model that thinks may never reach its verdict
                    self.last_failure += " (cut off by max_tokens)"
                raise NoReplyError(self.last_failure) from None
        self.failures_in_a_row, self._has_waited_in_vain = 0, False
        return verdict

    async def _complete(self, messages: list[Message], schema: dict[str, Any]) -> Reply:
        for _ in range(_TRIES_AFTER_WAITING):
            try:
                return await self._model.complete(messages, schema)
            except BusyError:
                if not (self._max_wait and await self._wait_for_recovery()):
                    raise
        return await self._model.complete(messages, schema)

    async def _wait_for_recovery(self) -> bool:
        """One caller at a time tries it, with a greeting, as the fault may lie in the request."""
        async with self._waiting:
            deadline, pause = time.monotonic() + self._max_wait, 1
            while not self._has_waited_in_vain:
                try:
                    await self._model.complete(_GREETING, _GREETING_SCHEMA)
                    return True
                except BusyError as error:
                    if pause == 1:
                        logger.warning(
                            "Waiting up to %g s for the judge: %s", self._max_wait, error
                        )
                except NoReplyError:
                    return False
                left = deadline - time.monotonic()
                self._has_waited_in_vain = left <= 0
                await asyncio.sleep(min(pause, left))
                pause = min(2 * pause, _LONGEST_PAUSE)
            return False


def as_data(value: object) -> str:
    """JSON, in whose strings no text can close a frame or pass for a special token."""
    text = json.dumps(value, ensure_ascii=False, indent=1, default=str)
    escaped = _TOKEN_LIKE.sub(lambda found: f"\\u{ord(found.group()):04x}", text)
    return escaped.encode(errors="replace").decode()
