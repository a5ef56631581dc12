"""OpenAI's chat request and errors, and how a request becomes token ids."""

import json
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator
from starlette.responses import Response

from art_unsloth.data.layout import with_system_prompt
from art_unsloth.errors import InputError, excerpt
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.grammar import JsonGrammar
from art_unsloth.types import Message, Sampling, ToolCall, ToolSchema, derive_seed

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
_CHOICES = ("none", "auto", "required")
_NOT_SUPPORTED = {
    "functions": "Use tools.",
    "function_call": "Use tool_choice.",
    "audio": "The model writes text only.",
}
_COLDEST = 1e-4  # dividing the logits by a lower temperature can overflow


class ApiError(Exception):
    def __init__(
        self, message: str, status: int = 400, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status)


def json_response(value: Any, status: int = 200) -> Response:
    # Written as ASCII, because a model can put a lone surrogate into a call, and UTF-8 cannot.
    return Response(json.dumps(value), status, media_type="application/json")


@dataclass(frozen=True)
class ModelInfo:
    """What the API has to know about a trained model and its base."""

    chat: ChatFormat
    trained_name: str
    base_name: str
    system_prompt: str | None  # for a request that has no system message
    sampling: Sampling  # for a request that does not set its own
    context_length: int
    vocabulary_size: int | None
    thinking_budget: int | None


@dataclass(frozen=True)
class Generation:
    """One reply for an engine to generate."""

    token_ids: list[int]
    prefill: list[int]  # the end of `token_ids` that already belongs to the reply
    max_tokens: int
    is_trained: bool
    sampling: Sampling
    seed: int
    frequency_penalty: float
    presence_penalty: float
    logit_bias: dict[int, float]
    grammar: JsonGrammar | None  # None for plain text
    alternatives: int | None  # how many likely tokens to list with each; None for no log-probs


class Token(NamedTuple):
    id: int
    logprob: float = 0.0
    alternatives: Sequence[tuple[int, float]] = ()
    is_forced: bool = False


@dataclass(frozen=True)
class Reply:
    thinking: str  # with its tags
    content: str
    calls: list[ToolCall]
    finish_reason: str
    tokens: list[Token]
    is_whole: bool  # the client gets all that the tokens say
    has_broken_call: bool


class Responder(ABC):
    """What answers a client: the model of `serve`, or the policy in one episode of a run."""

    chat: ChatFormat
    thinking_budget: int | None

    def __init__(self, names: Sequence[str], context_length: int) -> None:
        self.names, self.context_length = names, context_length
        self.stored: dict[str, list[Message]] = {}  # conversations, by the id of their response

    def resolve(self, name: str | None) -> str:
        """An agent keeps asking for the model that it was written for, and gets the first."""
        return name if name and name in self.names else self.names[0]

    @abstractmethod
    def generations(self, request: "ChatRequest") -> Sequence[Generation]:
        """One for each of the request's `n` choices."""

    @abstractmethod
    def generate(self, generation: Generation) -> AsyncGenerator[list[Token], None]:
        """Yields tokens as they come, the stop token included. Closing it stops the work."""

    def record(self, generation: Generation, reply: Reply) -> None:  # noqa: B027
        """Is called just before the client gets the end of the reply."""


class Part(BaseModel):
    @classmethod
    def parse(cls, body: bytes | dict[str, Any]) -> Self:
        try:
            return cls.model_validate_json(body) if isinstance(body, bytes) else cls(**body)
        except ValidationError as errors:
            error = errors.errors()[0]
            param = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in error["loc"])[1:81]
            reason = error["msg"].removeprefix("Value error, ")
            raise ApiError(f"{param or 'The body'}: {reason}.", param=param or None) from None

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        """Clients send null to mean the default, also in the replies that they send back."""
        if not isinstance(value, dict):
            raise ValueError("it must be a JSON object")
        return {key: item for key, item in value.items() if item is not None}


class ChatMessage(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | None = None
    reasoning_content: str | None = None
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
            raise ValueError("each call needs a name and a JSON object of arguments") from None

    @model_validator(mode="after")
    def _fits_its_role(self) -> "ChatMessage":
        if self.role != "assistant" and (self.content is None or self.tool_calls):
            raise ValueError(f"a {self.role} message must have content, and no tool_calls")
        return self

    def as_message(self) -> Message:
        """Empty fields are left out, because chat templates test whether a key is present."""
        role = "system" if self.role == "developer" else self.role
        fields = self.model_dump(exclude_defaults=True)
        return fields | {"role": role, "content": self.content or ""}


class StreamOptions(Part):
    include_usage: bool = False


class ChatRequest(Part, extra="allow"):
    """Fields that cannot change the reply, such as `user`, are ignored."""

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
    tools: list[ToolSchema] = []  # kept as sent, as the order of their keys is part of the prompt
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] = {"type": "text"}
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)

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

    @model_validator(mode="after")
    def _can_be_answered(self) -> "ChatRequest":
        for name, fix in _NOT_SUPPORTED.items():
            if getattr(self, name, None):
                message = f"{name} is not supported. {fix}"
                raise ApiError(message, 400, name, "unsupported_parameter")
        names, choice = [*map(_function_name, self.tools)], self.tool_choice
        if choice not in _CHOICES and _function_name(choice) not in names:
            message = f"{excerpt(choice)} is not none, auto, required or one of the tools."
            raise ApiError(f"tool_choice: {message}", param="tool_choice")
        if choice == "required" and not names:
            raise ApiError("tool_choice: required needs tools.", param="tool_choice")
        ids: list[str] = []
        for position, each in enumerate(self.messages):
            ids += [call["id"] for call in each.tool_calls]
            # A result with no id is accepted, because Transformers' conversations have none.
            if each.role == "tool" and each.tool_call_id and each.tool_call_id not in ids:
                param = f"messages[{position}].tool_call_id"
                cause = f"no earlier tool call has the id {excerpt(each.tool_call_id)}"
                raise ApiError(f"{param}: {cause}.", param=param)
        return self

    @property
    def callable_tools(self) -> dict[str, ToolSchema]:
        tools = {} if self.tool_choice == "none" else {_function_name(x): x for x in self.tools}
        name = _function_name(self.tool_choice)
        return {name: tools[name]} if name else tools

    @property
    def shown_tools(self) -> list[ToolSchema]:
        return self.tools if self.callable_tools else []

    def conversation(self, system_prompt: str | None) -> list[Message]:
        return with_system_prompt([each.as_message() for each in self.messages], system_prompt)

    def call_opening(self, chat: ChatFormat, prompt_ids: list[int]) -> list[int]:
        """As much of a required call as is certain, since a small model loses the format."""
        if self.tool_choice in ("none", "auto"):
            return []
        match [tool["function"] for tool in self.callable_tools.values()]:
            case [{"name": name, "parameters": {"required": [str(argument), *_]}}]:
                return chat.call_opening_ids(prompt_ids, name, argument)
            case [{"name": name}]:
                return chat.call_opening_ids(prompt_ids, name, None)
        return chat.call_opening_ids(prompt_ids, None, None)

    def grammar(self, chat: ChatFormat) -> JsonGrammar | None:
        try:
            match self.response_format:
                case {"type": "text"}:
                    return None
                case {"type": "json_object"}:
                    return JsonGrammar(chat, {"type": "object"})
                case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
                    return JsonGrammar(chat, schema)
            raise ValueError("it must be text, json_object, or json_schema with a schema")
        except ValueError as error:
            raise ApiError(f"response_format: {error}.", param="response_format") from None


def _function_name(tool: Any) -> str:
    """Returns an empty string for anything that is not a function."""
    match tool:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    return ""


def generations_for(request: ChatRequest, model: ModelInfo) -> list[Generation]:
    """One for each of the `n` choices. The prompt has the ids that training would have made."""
    ids = model.chat.prompt_ids(request.conversation(model.system_prompt), request.shown_tools)
    prefill = request.call_opening(model.chat, ids)
    if (size := model.vocabulary_size) and max(request.logit_bias, default=0) >= size:
        raise ApiError(f"logit_bias: token ids end at {size - 1}.", param="logit_bias")
    shared = Generation(
        ids + prefill,
        prefill,
        _max_tokens(request, len(ids + prefill), model.context_length),
        request.model != model.base_name,
        _sampling(request, model.sampling),
        secrets.randbits(63) if request.seed is None else request.seed,
        request.frequency_penalty,
        request.presence_penalty,
        request.logit_bias,
        request.grammar(model.chat),
        request.top_logprobs if request.logprobs else None,
    )
    return [replace(shared, seed=derive_seed(shared.seed, n)) for n in range(request.n)]


def _max_tokens(request: ChatRequest, prompt: int, context: int) -> int:
    asked = request.max_completion_tokens or request.max_tokens
    if prompt >= context:
        message = (
            f"This model's maximum context length is {context} tokens, but the messages have "
            f"{prompt}. Shorten them, or start the server with a larger --context-length."
        )
        raise ApiError(message, 400, "messages", "context_length_exceeded")
    return min(asked or context, context - prompt)  # an agent may be written for a larger model


def _sampling(request: ChatRequest, default: Sampling) -> Sampling:
    temperature = default.temperature if request.temperature is None else request.temperature
    top_p = default.top_p if request.top_p is None else request.top_p
    top_k = default.top_k if request.top_k is None else max(request.top_k, 0)
    is_greedy = min(temperature, top_p) < _COLDEST
    return Sampling(0) if is_greedy else Sampling(temperature, top_p, top_k, default.min_p)
