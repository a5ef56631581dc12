"""The gateway: the policy as an OpenAI-compatible API on loopback, with a key for each episode."""

import asyncio
import functools
import secrets
import threading
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager

import uvicorn

from art_unsloth.envs.agents import Access, Agent
from art_unsloth.errors import InputError
from art_unsloth.rollout.api import listen, url_of
from art_unsloth.rollout.api.app import build_app
from art_unsloth.rollout.api.protocol import ApiError, ChatRequest, Generation, Responder, Token
from art_unsloth.threads import settle
from art_unsloth.types import Message, Task, ToolSchema

MODEL_NAME = "policy"
NEVER_CALLED = "the agent ended without calling the model."
_HOST = "127.0.0.1"
_KEEP_ALIVE_SECONDS = 86400  # or a call may meet a connection just as the server closes it

_responders: dict[str, Responder] = {}


@contextmanager
def admitting(responder: Responder) -> Iterator[Access]:
    """The key works until the block ends."""
    key = f"episode-{secrets.token_hex(16)}"
    _responders[key] = responder
    try:
        yield Access(_base_url(), key)
    finally:
        del _responders[key]


def _responder_for(key: str) -> Responder:
    if responder := _responders.get(key):
        return responder
    message = "This is not the key of an episode that is being played. Use OPENAI_API_KEY."
    raise ApiError(message, 401, code="invalid_api_key")


@functools.cache
def _base_url() -> str:
    """The server has its own thread, so that an agent that blocks its loop is still answered."""
    config = uvicorn.Config(build_app(_responder_for), log_config=None, ws="none", lifespan="off")
    config.access_log, config.timeout_keep_alive = False, _KEEP_ALIVE_SECONDS
    serving = uvicorn.Server(config).serve([listener := listen(_HOST, 0)])
    threading.Thread(target=asyncio.run, args=[serving], name="gateway", daemon=True).start()
    return f"{url_of(_HOST, listener)}/v1"


def first_request(agent: Agent, task: Task) -> tuple[list[Message], list[ToolSchema]]:
    """The messages and the tools that the agent opens with. It is ended as soon as it has asked."""
    if (key := repr((task.prompt, task.seed))) not in agent.openings:
        deadline = time.monotonic() + agent.timeout

        def patience() -> float:
            return deadline - time.monotonic()

        with admitting(listener := _Listener()) as access:
            ending = settle(agent.run(task, access, listener.has_asked, patience))
        if not (request := listener.request):
            cause = f"On the task {task.label}, {ending.failure or NEVER_CALLED}"
            raise InputError(cause, agent.how_to_call, agent.setting)
        agent.openings[key] = request.conversation(agent.system_prompt), request.shown_tools
    return agent.openings[key]


class _Listener(Responder):
    def __init__(self) -> None:
        super().__init__([MODEL_NAME], 2**20)
        self.request: ChatRequest | None = None

    def has_asked(self) -> bool:
        return self.request is not None

    def generations(self, request: ChatRequest) -> list[Generation]:
        self.request = self.request or request
        raise ApiError("This episode only showed how the agent opens, and is now over.")

    def generate(self, generation: Generation) -> AsyncGenerator[list[Token], None]:
        raise NotImplementedError
