"""An episode that the user's own agent plays, by calling the policy through the gateway."""

import asyncio
import itertools
import json
import math
import re
import threading
import time
from collections import Counter
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from art_unsloth.envs.agents import Agent, Ending
from art_unsloth.envs.tools import faults_in
from art_unsloth.rewards.building import ENV
from art_unsloth.rollout.api.protocol import (
    ApiError,
    ChatRequest,
    Generation,
    Reply,
    Responder,
    Token,
)
from art_unsloth.rollout.batching import Batcher
from art_unsloth.rollout.gateway import MODEL_NAME, NEVER_CALLED, admitting
from art_unsloth.rollout.history import History, Prompt
from art_unsloth.thinking import split_thinking
from art_unsloth.types import (
    Message,
    Request,
    Rollout,
    Sampling,
    StopReason,
    ToolCall,
    ToolError,
    ToolSchema,
    Transcript,
    derive_seed,
)

if TYPE_CHECKING:
    from art_unsloth.rollout.episodes import EpisodeConfig

SPOILT = "the model spoilt the episode before the agent could report a reward"
_GRACE_SECONDS = 3  # for an agent to end by itself, once its calls are refused
_CALLS_APART = 2**20  # a sampler has one cache for each number, which two calls cannot share
# What the agent frameworks raise when the model has not done as it was told.
_MODELS_FAULT = re.compile(
    r"\b(MaxTurnsExceeded|ModelBehaviorError|GraphRecursionError|OutputParserException"
    r"|UnexpectedModelBehavior|UsageLimitExceeded|LengthFinishReasonError|\w+RetriesExceeded)\b"
)


async def play_agent(
    rollout: Rollout, config: "EpisodeConfig", batcher: Batcher, seed: int, index: int
) -> StopReason:
    agent = config.env.agent
    assert agent
    async with config.env.caller.agents_turn():
        episode = _Episode(rollout, agent, config, batcher, derive_seed(seed, index), index)
        with admitting(episode) as access:
            try:
                ending = await agent.run(rollout.task, access, episode.is_over, episode.patience)
            finally:
                episode.close()
    return episode.fill_in(ending)


@dataclass(frozen=True)
class _Call(Generation):
    prompt: Prompt
    stop: tuple[str, ...]


class _Episode(Responder):
    """The gateway's thread calls the methods of a Responder, and the episode's loop the others."""

    def __init__(
        self,
        rollout: Rollout,
        agent: Agent,
        config: "EpisodeConfig",
        batcher: Batcher,
        seed: int,
        index: int,
    ) -> None:
        super().__init__([MODEL_NAME], config.context_length)
        self.chat, self.thinking_budget = config.chat, config.thinking_budget
        self._history = History(config.chat)
        self._rollout, self._agent, self._config, self._batcher = rollout, agent, config, batcher
        self._seed, self._index = seed, index
        self._room = config.max_completion_length + config.spare_tokens  # for all its replies
        self._asked = Counter[int]()  # how often each prompt was
        self._in_flight: set[int] = set()
        self._answered_at = time.monotonic()
        self._limit: tuple[StopReason, str, float] | None = None  # which one, why and when
        self._was_faulty = self._ran_out = False  # the last reply
        self._faults: dict[str, ToolError] = {}  # by the id of the call
        self._lock, self._closed = threading.Lock(), Future[None]()

    def generations(self, request: ChatRequest) -> list[_Call]:
        with self._lock:
            messages = request.conversation(self._agent.system_prompt)
            prompt = self._history.prompt(messages, request.shown_tools)
            ids = prompt.token_ids + (prefill := request.call_opening(self.chat, prompt.token_ids))
            self._require_room(len(ids), request.n)
            length = min(self._longest_reply(request), self.context_length - len(ids))
            # Seeds follow the prompts, as calls that overlap may arrive in any order.
            first = self._asked[digest := derive_seed(ids)]
            self._asked[digest] += request.n
        # vLLM can save time by stopping early, but would also stop inside the thinking.
        stop = () if self.chat.template.thinks else tuple(filter(None, request.stop))
        grammar = request.grammar(self.chat)
        seeds = (derive_seed(self._seed, digest, first + n) for n in range(request.n))
        # The batcher applies the run's own sampling.
        return [
            _Call(ids, prefill, length, True, Sampling(), x, 0, 0, {}, grammar, 0, prompt, stop)
            for x in seeds
        ]

    def _longest_reply(self, request: ChatRequest) -> int:
        env, asked = self._config.env, request.max_completion_tokens or request.max_tokens
        own = env.settings.max_reply_length
        own = own and own + self._config.spare_tokens // env.max_turns
        return min(filter(None, [self._room, asked, own]))

    def _require_room(self, prompt_tokens: int, replies: int) -> None:
        config, reached = self._config, list[tuple[StopReason, str]]()
        if prompt_tokens >= self.context_length:
            cause = (
                f"The agent sent {prompt_tokens} tokens, and the context holds "
                f"{self.context_length}. Raise model.max_seq_length."
            )
            reached.append(("token_limit" if self._asked else "error", cause))
        if self._room <= 0:
            cause = "The agent called again after its replies had used grpo.max_completion_length."
            reached.append(("token_limit", cause))
        if self._asked.total() + replies > config.env.max_turns:
            cause = f"The agent made more than the {config.env.max_turns} calls of env.max_turns."
            reached.append(("turn_limit", cause))
        if reached and not self._limit:
            self._limit = (*reached[0], time.monotonic())
        if self._limit:
            code = "context_length_exceeded" if prompt_tokens >= self.context_length else None
            raise ApiError(self._limit[1], 400, code=code)

    async def generate(self, call: Generation) -> AsyncGenerator[list[Token], None]:
        assert isinstance(call, _Call)
        self._in_flight.add(slot := next(n for n in itertools.count() if n not in self._in_flight))
        so_far = Rollout.of(self._rollout.task, ())  # a teacher reads this in place of the ids
        so_far.messages, so_far.tools = call.prompt.messages, call.prompt.tools
        so_far.completion_ids, number = call.prefill, self._index + slot * _CALLS_APART
        request = Request(
            call.token_ids, call.max_tokens, call.seed, number, so_far, call.grammar, call.stop
        )
        sampling = asyncio.create_task(self._batcher.sample(request))
        try:
            either: list[asyncio.Future[Any]] = [sampling, asyncio.wrap_future(self._closed)]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not sampling.done():
                raise ApiError("The episode is over.", 401, code="invalid_api_key")
        finally:
            sampling.cancel()
            self._answered_at = time.monotonic()
            self._in_flight.remove(slot)
        sample = sampling.result()
        yield [*map(Token, sample.token_ids, sample.logprobs)]

    def record(self, call: Generation, reply: Reply) -> None:
        assert isinstance(call, _Call)
        ids, written = [token.id for token in reply.tokens], Transcript()
        were_free = [not token.is_forced for token in reply.tokens]
        if call.grammar:  # only the reply's start can have been put in
            start = were_free.count(False)
            were_free[start:] = call.grammar.were_free(ids[start:])
        written.add_observed(call.prefill)
        written.completion_ids += ids
        written.loss_mask += map(int, were_free)
        written.logprobs += [
            x.logprob * free for x, free in zip(reply.tokens, were_free, strict=True)
        ]
        message: Message = {"role": "assistant", "content": reply.thinking + reply.content}
        if reply.calls:
            message["tool_calls"] = [each.as_dict() for each in reply.calls]
        schemas = {tool["function"]["name"]: tool for tool in call.prompt.tools}
        faults = {x.id: fault for x in reply.calls if (fault := _fault_of(x, schemas))}
        is_cut = reply.finish_reason == "length"
        with self._lock:
            if self._closed.done():
                return
            rollout = self._rollout
            if not self._history.messages:
                rollout.opening_length = len(call.prompt.messages)
            self._history.add(call.prompt, written, message, reply.is_whole)
            self._room -= len(ids)
            self._faults |= faults
            rollout.tools += [tool for tool in call.prompt.tools if tool not in rollout.tools]
            rollout.is_constrained |= bool(call.grammar)
            rollout.has_cut_reply |= is_cut
            lacks_call = reply.has_broken_call or (call.prefill and not reply.calls)
            self._was_faulty = bool(is_cut or faults or lacks_call)
            self._ran_out = is_cut and self._room <= 0
            if is_cut and self._room > 0 and len(call.token_ids) + len(ids) >= self.context_length:
                cause = "A reply ran into the end of the context. Raise model.max_seq_length."
                self._limit = self._limit or ("token_limit", cause, time.monotonic())

    def patience(self) -> float:
        """The seconds that the agent has left for its next call. Waiting for a reply is free."""
        idle = 0 if self._in_flight else time.monotonic() - self._answered_at
        return self._agent.timeout - idle

    def is_over(self) -> bool:
        return bool(self._limit and time.monotonic() - self._limit[2] > _GRACE_SECONDS)

    def close(self) -> None:
        with self._lock:
            self._closed.set_result(None)

    def fill_in(self, ending: Ending) -> StopReason:
        rollout, history = self._rollout, self._history
        if history.messages:
            first, *rollout.later_segments = history.transcripts
            vars(rollout).update(vars(first))
            rollout.messages, rollout.breaks = history.messages, history.breaks
        for message in rollout.messages:
            if fault := self._faults.get(message.get("tool_call_id", "")):
                message["error"] = fault
        if ending.printed and _has_written(rollout, ending.printed):  # the agent only passed it on
            cause = "the agent's last line, which reports a reward, was written by the model."
            ending, self._was_faulty = Ending(failure=cause), True
        said = (rollout.text, split_thinking(rollout.text)[1])
        if ending.text is not None and ending.text.strip() not in map(str.strip, said):
            rollout.messages.append({"role": "assistant", "content": ending.text, "weight": 0})
        rollout.env_return = math.nan if ending.reward is None else float(ending.reward)
        if reason := getattr(ending.reward, "reason", ""):
            rollout.reasons[ENV] = reason

        stop_reason: StopReason = "token_limit" if self._ran_out else "done"
        if self._limit:
            stop_reason, rollout.failure, _ = self._limit
        elif ending.failure or not history.messages:
            rollout.failure = f"On the task {rollout.task.label}, {ending.failure or NEVER_CALLED}"
            # An episode that the model has spoilt is scored, so that it learns not to.
            is_models = self._was_faulty or _MODELS_FAULT.search(ending.failure or "")
            stop_reason = stop_reason if history.messages and is_models else "error"
        if stop_reason == "error":
            rollout.error = rollout.failure
        return stop_reason


def _fault_of(call: ToolCall, schemas: dict[str, ToolSchema]) -> ToolError | None:
    if call.name not in schemas:
        return "unknown"
    # A function that is called with the arguments raises on one that the model has made up.
    parameters = schemas[call.name]["function"].get("parameters") or {}
    strict = {"function": {"parameters": {"additionalProperties": False, **parameters}}}
    return "arguments" if faults_in(call.arguments, strict) else None


def _has_written(rollout: Rollout, line: str) -> bool:
    texts = [message["content"] for message in rollout.completion if message["role"] == "assistant"]
    texts += [json.dumps(call.arguments) for call in rollout.tool_calls]
    bare_line, *bare_texts = (re.sub(r"\\[nrt]|[\s\\]", "", each) for each in (line, *texts))
    return any(bare_line in text for text in bare_texts)  # also inside a JSON string


def score_spoilt_episodes(group: list[Rollout]) -> None:
    """Their agent never got to report its reward. Left unscored, they would beat a wrong answer."""
    lowest = min([0.0, *(each.env_return for each in group if not math.isnan(each.env_return))])
    for rollout in group:
        if rollout.failure and math.isnan(rollout.env_return):
            rollout.env_return, rollout.reasons[ENV] = lowest, SPOILT
