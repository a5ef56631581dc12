"""The body of a chat request. Fields that cannot change the reply, such as `user`, are ignored."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from art_unsloth.deploy.serve.wire import ApiError
from art_unsloth.errors import InputError, excerpt
from art_unsloth.types import Message, ToolCall, ToolSchema

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
_CHOICES = ("none", "auto", "required")
_NOT_SUPPORTED = {
    "logprobs": "Leave it out.",
    "top_logprobs": "Leave it out.",
    "functions": "Use tools.",
    "function_call": "Use tool_choice.",
    "audio": "The model writes text only.",
}


class _Part(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        """Clients send null for a default, and send replies back with all their empty fields."""
        if not isinstance(value, dict):
            raise ValueError("it must be a JSON object")
        return {key: item for key, item in value.items() if item is not None}


class ChatMessage(_Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    name: str | None = None
    tool_calls: list[dict[str, Any]] = []
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        texts = [part.get("text") if isinstance(part, dict) else None for part in content]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError('the model reads only parts like {"type": "text", "text": "..."}')
        return "".join(map(str, texts))

    @field_validator("tool_calls")
    @classmethod
    def _read(cls, calls: list[dict[str, Any]]) -> list[dict[str, Any]]:
        try:
            return [call.as_dict() for call in ToolCall.all_in({"tool_calls": calls})]
        except InputError:
            raise ValueError(
                "each needs a function's name, and a JSON object of arguments"
            ) from None

    @model_validator(mode="after")
    def _fits_its_role(self) -> "ChatMessage":
        if self.role != "assistant" and (self.content is None or self.tool_calls):
            raise ValueError(f"a {self.role} message must have content, and no tool_calls")
        return self

    def as_message(self) -> Message:
        """Templates test for a key's presence, so empty ones are left out."""
        role = "system" if self.role == "developer" else self.role
        return {
            **self.model_dump(exclude_defaults=True),
            "role": role,
            "content": self.content or "",
        }


class StreamOptions(_Part):
    include_usage: bool = False


class ChatRequest(_Part):
    messages: list[ChatMessage] = Field(min_length=1)
    model: str | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    n: int = Field(default=1, ge=1, le=128)
    seed: int | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: list[Annotated[str, Field(max_length=256)]] = Field(default=[], max_length=16)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    tools: list[ToolSchema] = []  # as they came: the order of their keys is part of the prompt
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] = {"type": "text"}

    @classmethod
    def parse(cls, body: bytes) -> "ChatRequest":
        try:
            request = cls.model_validate_json(body)
        except ValidationError as errors:
            error = errors.errors()[0]
            param = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in error["loc"])[1:81]
            reason = error["msg"].removeprefix("Value error, ")
            raise ApiError(f"{param or 'The body'}: {reason}.", param=param or None) from None
        given = json.loads(body)
        for name, fix in _NOT_SUPPORTED.items():
            if given.get(name):
                raise ApiError(
                    f"{name} is not supported. {fix}", 400, name, "unsupported_parameter"
                )
        request._check_tool_choice()
        request._check_tool_results()
        return request

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("tools")
    @classmethod
    def _are_functions(cls, tools: list[ToolSchema]) -> list[ToolSchema]:
        if not all(_TOOL_NAME.fullmatch(_function_name(tool)) for tool in tools):
            raise ValueError(
                'each must be {"type": "function", "function": {"name": ...}}, with a name of '
                "letters, digits, _ and -"
            )
        return tools

    def _check_tool_choice(self) -> None:
        names, choice = [*map(_function_name, self.tools)], self.tool_choice
        if choice not in _CHOICES and _function_name(choice) not in names:
            message = f"{excerpt(choice)} is not none, auto, required or one of the tools."
            raise ApiError(f"tool_choice: {message}", param="tool_choice")
        if choice == "required" and not names:
            raise ApiError("tool_choice: required needs tools.", param="tool_choice")

    def _check_tool_results(self) -> None:
        """A result with no id passes, as Transformers' conversations have none."""
        ids: list[str] = []
        for position, message in enumerate(self.messages):
            ids += [call["id"] for call in message.tool_calls]
            if message.role == "tool" and message.tool_call_id and message.tool_call_id not in ids:
                param = f"messages[{position}].tool_call_id"
                cause = f"no earlier tool call has the id {excerpt(message.tool_call_id)}"
                raise ApiError(f"{param}: {cause}.", param=param)

    @property
    def callable_tools(self) -> list[str]:
        if self.tool_choice not in _CHOICES:
            return [_function_name(self.tool_choice)]
        return [] if self.tool_choice == "none" else [*map(_function_name, self.tools)]

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")


def _function_name(tool: Any) -> str:
    """Empty for anything but a function."""
    match tool:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    return ""
