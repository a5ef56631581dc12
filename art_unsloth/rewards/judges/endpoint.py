"""Any OpenAI-compatible endpoint. The official client retries, and honours Retry-After."""

import asyncio
import json
import os
import re
from typing import Any
from urllib.parse import urlsplit

from art_unsloth.config.schema import JudgeSettings
from art_unsloth.errors import InputError, describe
from art_unsloth.rewards.judges.replies import BusyError, NoReplyError, Reply
from art_unsloth.types import Message

_LONGEST_RETRY_WAIT = 120.0  # the client gives up on a longer Retry-After


class Endpoint:
    def __init__(self, settings: JudgeSettings, top_p: float | None = None, key: str = "") -> None:
        _require_no_secret(settings)
        self._settings, self._top_p = settings, top_p
        variable = settings.api_key_env or ("OPENAI_API_KEY" if _is_openai(settings) else "")
        self._key = key or os.environ.get(variable, "").strip()
        self._client: Any = None
        self._has_answered = False
        # Servers differ in what they take. What one refuses is left out from then on.
        self._refused: set[str] = set()

    async def complete(self, messages: list[Message], schema: dict[str, Any]) -> Reply:
        import openai

        while True:
            optional = self._optional_fields(schema)
            try:
                return await self._request(messages, optional)
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                named = {field for field in optional if _names(error, field)}
                if not named:
                    raise NoReplyError(self._said(error)) from None
                self._refused |= named
            except (openai.RateLimitError, openai.InternalServerError) as error:
                raise BusyError(self._said(error)) from None
            except (openai.OpenAIError, TimeoutError, UnicodeError, ValueError) as error:
                # An address that has never answered is more likely wrong than restarting.
                is_away = type(error) is openai.APIConnectionError and self._has_answered
                raise (BusyError if is_away else NoReplyError)(self._said(error)) from None

    def close(self) -> None:
        """Idle connections time out by themselves."""

    def _optional_fields(self, schema: dict[str, Any]) -> dict[str, Any]:
        settings = self._settings
        shape = {"name": "verdict", "strict": True, "schema": schema}
        limit = "max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"
        fields = {
            limit: settings.max_tokens,
            "temperature": settings.temperature,
            "top_p": self._top_p,
            "response_format": {"type": "json_schema", "json_schema": shape},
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

    async def _request(self, messages: list[Message], optional: dict[str, Any]) -> Reply:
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
            text = self._redacted((choice["message"]["content"] or "").strip())
            return Reply(text, read, written, choice.get("finish_reason") == "length")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise NoReplyError("the endpoint's answer is not a chat completion") from None

    def _said(self, error: BaseException) -> str:
        is_keyless = not self._key and getattr(error, "status_code", None) in (401, 403)
        hint = " No key was sent. Export it, and name its variable in api_key_env." * is_keyless
        return self._redacted(_with_body(error))[:300] + hint

    def _redacted(self, text: str) -> str:
        """Servers echo a wrong key, and reasons are written into the run folder."""
        return text.replace(self._key, "[key]") if len(self._key) > 5 else text


def _is_openai(settings: JudgeSettings) -> bool:
    """With its regional hosts, such as eu.api.openai.com."""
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


def _require_no_secret(settings: JudgeSettings) -> None:
    """Settings are stored and logged, so neither message repeats the value."""
    fix = "Export the key, and put only the variable's name in api_key_env."
    if settings.api_key_env and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", settings.api_key_env):
        raise InputError("This is not the name of a variable.", fix, "judge.api_key_env")
    try:
        url = urlsplit(settings.base_url or "")
        is_address = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_address = False
    if not is_address:
        fix = "Write it as http://localhost:11434/v1."
        raise InputError("This is not an http or https address.", fix, "judge.base_url")
    if "@" in url.netloc or url.query:
        raise InputError("It holds a login or a query, which may be a key.", fix, "judge.base_url")
