"""The client that asks a judge or a teacher for JSON, at an endpoint or on this machine."""

import asyncio
import functools
import hashlib
import json
import logging
import os
import re
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar
from urllib.parse import urlsplit

from art_unsloth.children import ChildError
from art_unsloth.config.training_schema import EndpointSettings, JudgeSettings
from art_unsloth.errors import InputError, describe, excerpt
from art_unsloth.rewards.local_model import LocalModel
from art_unsloth.thinking import after_thinking
from art_unsloth.types import Message

logger = logging.getLogger(__name__)

T = TypeVar("T")

COUNTS = ("calls", "cached", "failures", "prompt_tokens", "completion_tokens")
_CACHE_SIZE = 10_000
_LONGEST_RETRY_WAIT = 120.0  # seconds; OpenAI's client gives up on a longer Retry-After
_LONGEST_PAUSE = 30  # seconds between two pings of a busy endpoint
_TRIES_AFTER_WAITING = 3
_FENCED = re.compile(r"```(?:json)?\n(.*?)```", re.S | re.I)
# How special tokens start. A server would not read those as text.
_TOKEN_LIKE = re.compile(r"<(?=[^\s=\d])|\[(?=/?[A-Z_]{3,}\])")


class NoReplyError(Exception):
    """The model could not be asked, or its reply cannot be used."""


class BusyError(NoReplyError):
    """The endpoint is overloaded or out of reach, and may recover."""


@dataclass(frozen=True)
class ModelReply:
    text: str
    prompt_tokens: int = 0
    completion_tokens: int = 0
    is_cut_off: bool = False
    tool_calls: Sequence[dict[str, Any]] = ()


class ChatModel(Protocol):
    async def complete(self, messages: list[Message], schema: dict[str, Any]) -> ModelReply: ...

    def close(self) -> None: ...


def object_schema(**properties: Any) -> dict[str, Any]:
    """The JSON Schema of an object that has exactly these fields."""
    required = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **required}


def json_object(text: str) -> dict[str, Any]:
    """Read the whole reply, or its one fenced block. JSON inside prose may be a quoted cheat."""
    if text.lstrip().startswith("<"):
        # The JSON may quote thinking tags, so cut at the first tag that ends the thinking.
        ends = (tag.end() for tag in re.finditer(r"</\w+>", text))
        text = text[next((end for end in ends if after_thinking(text[:end] + "{") == "{"), 0) :]
    blocks = [] if text.lstrip().startswith("{") else _FENCED.findall(text)
    with suppress(ValueError, RecursionError):
        value = json.loads(blocks[0] if len(blocks) == 1 else text.strip(), strict=False)
        if isinstance(value, dict):
            return value
    raise NoReplyError("its reply is not a JSON object")


def number_between(value: Any, low: float, high: float) -> float:
    """A score is never clamped: 85 on a scale of 0 to 1 shows that the judge misunderstood."""
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and low <= float(value) <= high:
            return float(value)
    raise NoReplyError(f"its score is not a number from {low:g} to {high:g}")


class LocalChat:
    """A chat model that runs on this machine."""

    def __init__(self, settings: JudgeSettings, kind: str = "chat", **sampling: float) -> None:
        model = LocalModel(kind, settings.model or "", settings.device)
        self._request = functools.partial(model.request, max_tokens=settings.max_tokens, **sampling)
        self.close = model.close

    async def complete(self, messages: list[Message], schema: dict[str, Any]) -> ModelReply:
        try:
            return ModelReply(*await self._request(messages=messages, schema=schema))
        except ChildError as error:
            raise NoReplyError(str(error)) from None


class Endpoint:
    """Any OpenAI-compatible endpoint. The official client retries, and obeys Retry-After."""

    def __init__(
        self, settings: EndpointSettings, top_p: float | None = None, key: str = ""
    ) -> None:
        _require_no_secret(settings)
        self._settings, self._top_p = settings, top_p
        variable = settings.api_key_env or ("OPENAI_API_KEY" if _is_openai(settings) else "")
        self._key = key or os.environ.get(variable, "").strip()
        self._client: Any = None
        self._has_answered = False
        # Servers accept different fields. A field that is refused once is not sent again.
        self._refused: set[str] = set()

    async def complete(
        self, messages: list[Message], schema: dict[str, Any] | None, tools: Sequence[Any] = ()
    ) -> ModelReply:
        """Without a schema, the reply is free text or calls of the tools."""
        import openai

        while True:
            optional = self._optional_fields(schema)
            try:
                return await self._request(messages, optional | ({"tools": tools} if tools else {}))
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                named = {field for field in optional if _names(error, field)}
                if not named:
                    raise NoReplyError(self._explain(error)) from None
                self._refused |= named
            except (openai.RateLimitError, openai.InternalServerError) as error:
                raise BusyError(self._explain(error)) from None
            except (openai.OpenAIError, TimeoutError, UnicodeError, ValueError) as error:
                # An address that has never answered is more likely wrong than restarting.
                is_away = type(error) is openai.APIConnectionError and self._has_answered
                raise (BusyError if is_away else NoReplyError)(self._explain(error)) from None

    def close(self) -> None:
        """There is nothing to close, as idle connections time out by themselves."""

    def _optional_fields(self, schema: dict[str, Any] | None) -> dict[str, Any]:
        settings = self._settings
        shape = {"name": "verdict", "strict": True, "schema": schema}
        limit = "max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"
        fields = {
            limit: settings.max_tokens,
            "temperature": settings.temperature,
            "top_p": self._top_p,
            "response_format": schema and {"type": "json_schema", "json_schema": shape},
        }
        return {k: v for k, v in fields.items() if v is not None and k not in self._refused}

    def _connect(self) -> Any:
        import openai

        settings = self._settings
        client = openai.AsyncOpenAI(
            base_url=settings.base_url,
            api_key=self._key or "none",
            timeout=settings.timeout,
            max_retries=settings.max_retries,
        )
        if _is_openai(settings):
            return client
        # The client has filled these in from the OPENAI_* variables, which are meant for OpenAI.
        client.organization = client.project = client.admin_api_key = None
        client._custom_headers = {}
        return client

    async def _request(self, messages: list[Message], optional: dict[str, Any]) -> ModelReply:
        settings = self._settings
        self._client = self._client or self._connect()
        create = self._client.chat.completions.with_raw_response.create
        # The client's own timeout starts again with every byte that a server trickles.
        patience = settings.timeout + settings.max_retries * (
            settings.timeout + _LONGEST_RETRY_WAIT
        )
        async with asyncio.timeout(patience + 1):
            response = await create(model=settings.model, messages=messages, **optional)
        self._has_answered = True
        try:
            body = json.loads(response.text)
            usage = body.get("usage") or {}
            read, written = (int(usage.get(f"{k}_tokens") or 0) for k in ("prompt", "completion"))
            choice = body["choices"][0]
            text = self._redacted((choice["message"].get("content") or "").strip())
            calls = choice["message"].get("tool_calls") or ()
            return ModelReply(text, read, written, choice.get("finish_reason") == "length", calls)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise NoReplyError("the endpoint's answer is not a chat completion") from None

    def _explain(self, error: BaseException) -> str:
        is_keyless = not self._key and getattr(error, "status_code", None) in (401, 403)
        hint = " No key was sent. Export it, and name its variable in api_key_env." * is_keyless
        return self._redacted(_with_body(error))[:300] + hint

    def _redacted(self, text: str) -> str:
        """Servers echo a wrong key, and their messages are written into the run folder."""
        return text.replace(self._key, "[key]") if len(self._key) > 5 else text


def _is_openai(settings: EndpointSettings) -> bool:
    """Whether the endpoint is OpenAI's own. Regional hosts such as eu.api.openai.com count."""
    url = urlsplit(settings.base_url or "")
    return url.scheme == "https" and f".{url.hostname}".endswith(".api.openai.com")


def _with_body(error: BaseException) -> str:
    body, text = getattr(error, "body", None), describe(error)
    return f"{text} - {body}" if body and str(body) not in text else text


def _names(error: Exception, field: str) -> bool:
    text = _with_body(error).lower()
    if field == "response_format":
        return any(word in text for word in (field, "schema", "grammar"))
    return field in text and any(word in text for word in ("support", "unknown", "unrecognized"))


def _require_no_secret(settings: EndpointSettings) -> None:
    """Settings are stored and logged, so refuse a key in them, and do not repeat it."""
    fix = "Export the key, and put only the variable's name in api_key_env."
    if settings.api_key_env and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", settings.api_key_env):
        raise InputError("This is not an environment variable's name.", fix, "judge.api_key_env")
    try:
        url = urlsplit(settings.base_url or "")
        is_address = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_address = False
    if not is_address:
        fix = "Write it as http://localhost:11434/v1."
        raise InputError("This is not an http or https address.", fix, "judge.base_url")
    if "@" in url.netloc or url.query:
        cause = "The address contains a login or a query, which may be a secret key."
        raise InputError(cause, fix, "judge.base_url")


class Judge:
    """Asks a model for JSON, caches its answers and counts its failures.

    A busy model gets `max_wait` seconds to recover. After `max_failures` unanswered calls in a row
    it is not asked again.
    """

    def __init__(
        self, model: ChatModel, concurrency: int = 8, max_wait: float = 0, max_failures: int = 0
    ) -> None:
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
                "Set judge.model. It runs on this machine, unless judge.base_url names an "
                "OpenAI-compatible endpoint, such as vLLM, llama.cpp, Ollama or a hosted one.",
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
        """Returns what `read` makes of the reply. It raises NoReplyError for an unusable one."""
        key = hashlib.sha256(json.dumps([messages, schema]).encode()).digest()
        if key in self._cache:  # it is answered, or is being answered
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
                await self._ping()
                return
            except NoReplyError as error:
                self.failures_in_a_row += 1
                self.last_failure = str(error)

    def close(self) -> None:
        self._model.close()

    async def _ping(self) -> None:
        question = {"role": "user", "content": 'Answer with JSON only: {"ok": true}'}
        await self._model.complete([question], object_schema(ok={"type": "boolean"}))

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
                if reply and reply.is_cut_off:  # a thinking model may never reach its verdict
                    self.last_failure += " (cut off by max_tokens)"
                raise NoReplyError(self.last_failure) from None
        self.failures_in_a_row, self._has_waited_in_vain = 0, False
        return verdict

    async def _complete(self, messages: list[Message], schema: dict[str, Any]) -> ModelReply:
        for _ in range(_TRIES_AFTER_WAITING):
            try:
                return await self._model.complete(messages, schema)
            except BusyError:
                if not (self._max_wait and await self._wait_for_recovery()):
                    raise
        return await self._model.complete(messages, schema)

    async def _wait_for_recovery(self) -> bool:
        """Ping until it answers. The real request is not used, as it may be the cause."""
        async with self._waiting:
            deadline, pause = time.monotonic() + self._max_wait, 1
            while not self._has_waited_in_vain:
                try:
                    await self._ping()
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
    """Write JSON in which no text can close a tag or pass for a special token."""
    text = json.dumps(value, ensure_ascii=False, indent=1, default=str)
    escaped = _TOKEN_LIKE.sub(lambda found: f"\\u{ord(found.group()):04x}", text)
    return escaped.encode(errors="replace").decode()
