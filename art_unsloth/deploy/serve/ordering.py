"""From a chat request to what the engine is asked, by the ids that training would have made."""

import secrets
from dataclasses import dataclass

from art_unsloth.data.layout import with_system_prompt
from art_unsloth.deploy.serve.engine import Order
from art_unsloth.deploy.serve.schema import ChatRequest
from art_unsloth.deploy.serve.served import Served
from art_unsloth.deploy.serve.wire import ApiError
from art_unsloth.errors import InputError, excerpt
from art_unsloth.types import Sampling, derive_seed

_COLDEST = 1e-4  # dividing logits by less can overflow


@dataclass(frozen=True)
class Plan:
    model: str
    orders: list[Order]  # one for each choice
    opening_ids: list[int]  # of a call that the reply must make; they end each order's prompt


def model_named(name: str | None, served: Served) -> str:
    names = (served.trained_name, served.base_name)
    if name and name not in names:
        message = f"There is no model {excerpt(name)}. Ask for {' or '.join(map(repr, names))}."
        raise ApiError(message, 404, "model", "model_not_found")
    return name or served.trained_name


def plan(request: ChatRequest, served: Served) -> Plan:
    model = model_named(request.model, served)
    opening = _call_opening_ids(request, served) if request.must_call else []
    ids = _prompt_ids(request, served) + opening
    max_tokens = _max_tokens(request, len(ids), served.context_length)
    if (size := served.vocabulary_size) and max(request.logit_bias, default=0) >= size:
        raise ApiError(f"logit_bias: token ids end at {size - 1}.", param="logit_bias")
    seed = secrets.randbits(63) if request.seed is None else request.seed
    is_text = request.response_format.get("type") == "text"
    orders = [
        Order(
            ids,
            max_tokens,
            model == served.trained_name,
            _sampling(request, served),
            derive_seed(seed, choice),
            request.frequency_penalty,
            request.presence_penalty,
            request.logit_bias,
            None if is_text else request.response_format,
        )
        for choice in range(request.n)
    ]
    return Plan(model, orders, opening)


def _call_opening_ids(request: ChatRequest, served: Served) -> list[int]:
    """As much of the call as is certain, since a small model soon loses the format."""
    name = request.callable_tools[0] if len(request.callable_tools) == 1 else None
    match next((t["function"] for t in request.tools if t["function"]["name"] == name), None):
        case {"parameters": {"required": [str(argument), *_]}}:
            return served.chat.call_opening_ids(name, argument)
    return served.chat.call_opening_ids(name, None)


def _prompt_ids(request: ChatRequest, served: Served) -> list[int]:
    messages = [message.as_message() for message in request.messages]
    messages = with_system_prompt(messages, served.config.data.system_prompt)
    try:
        return served.chat.prompt_ids(messages, request.tools if request.callable_tools else ())
    except InputError as error:
        problem = error.problems[0]
        raise ApiError(f"{problem.cause} {problem.fix}", param="messages") from error


def _max_tokens(request: ChatRequest, prompt: int, context: int) -> int:
    asked = request.max_completion_tokens or request.max_tokens
    if prompt + (asked or 1) > context:
        reply = f" and the reply may have {asked}" if asked else ""
        raise ApiError(
            f"This model's maximum context length is {context} tokens, but the messages have "
            f"{prompt}{reply}. Ask for less, or start the server with a larger --context-length.",
            param="messages",
            code="context_length_exceeded",
        )
    return asked or context - prompt


def _sampling(request: ChatRequest, served: Served) -> Sampling:
    """What the request leaves open is as the run was evaluated."""
    own = served.sampling
    temperature = own.temperature if request.temperature is None else request.temperature
    top_p = own.top_p if request.top_p is None else request.top_p
    top_k = own.top_k if request.top_k is None else max(request.top_k, 0)
    return (
        Sampling(0) if min(temperature, top_p) < _COLDEST else Sampling(temperature, top_p, top_k)
    )
