"""A stronger model plays the run's own episodes, and those that score well become transcripts."""

import asyncio
import hashlib
import json
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from art_unsloth.config.training_schema import TeacherSettings
from art_unsloth.errors import InputError, RunError
from art_unsloth.rewards.judge import Endpoint, NoReplyError
from art_unsloth.rollout.episodes import play
from art_unsloth.runs import files
from art_unsloth.thinking import after_thinking
from art_unsloth.threads import event_loop
from art_unsloth.training.job import Job
from art_unsloth.training.rescue.plan import success_scores
from art_unsloth.types import (
    Message,
    Request,
    Rollout,
    Sample,
    Sampling,
    StreamingSampler,
    Task,
    ToolCall,
)

logger = logging.getLogger(__name__)

_TASKS_AT_ONCE = 64
_FIRST_FAILURES, _MOST_FAILURES = 3, 10  # in a row


def teacher_episodes(
    job: Job, tasks: Sequence[Task], pass_rate: float, deadline: float
) -> tuple[list[Rollout], dict[str, Any]]:
    """The accepted ones, and what they cost. They have to beat the model's own `pass_rate`."""
    settings = job.config.sft.teacher
    assert settings
    teacher, played = _Teacher(job, settings), list[Rollout]()
    rewards = [reward for reward in job.rewards if not reward.relative]  # each plays alone
    episode = replace(job.episode, rewards=rewards, thinking_budget=None)
    for start in range(0, len(tasks), _TASKS_AT_ONCE):
        some = tasks[start : start + _TASKS_AT_ONCE]
        played += [x for (x,) in play(some, 1, episode, teacher, Sampling(), 0, first_index=start)]
        logger.info("The teacher has played %d of %d tasks.", len(played), len(tasks))
        if time.monotonic() > deadline:
            break
    finished = [x for x in played if x.stop_reason == "done" and x.sampled_tokens and not x.failure]
    scored = [(each, x) for each in finished for x in success_scores([each], job.metric)]
    best = max((score for _, score in scored), default=pass_rate)
    accepted = [each for each, score in scored if score > (pass_rate + best) / 2]
    usage: dict[str, Any] = {"episodes": len(played), "accepted": len(accepted), **teacher.usage}
    if settings.input_price or settings.output_price:
        read, written = usage["prompt_tokens"], usage["completion_tokens"]
        usage["cost"] = (read * settings.input_price + written * settings.output_price) / 1e6
    return accepted, usage


def describe_usage(usage: dict[str, Any]) -> str:
    cost = f", and cost {usage['cost']:.4f}" if "cost" in usage else ""
    return (
        f"The rewards accepted {usage['accepted']} of the teacher's {usage['episodes']} episodes. "
        f"Its {usage['calls']} calls read {usage['prompt_tokens']:,} tokens and wrote "
        f"{usage['completion_tokens']:,}{cost}. {usage['cached']} more replies came from the cache."
    )


class _Teacher(StreamingSampler):
    """Writes each of the teacher's replies in the tokens and the call format of the student."""

    def __init__(self, job: Job, settings: TeacherSettings) -> None:
        self._chat, self._settings, self._endpoint = job.chat, settings, Endpoint(settings)
        self._slots, self._failures = asyncio.Semaphore(settings.concurrency), 0
        self._is_agent = bool(job.env.agent)
        self._cache = Path(settings.cache).expanduser()
        self.usage = Counter(calls=0, cached=0, prompt_tokens=0, completion_tokens=0)

    def session(self) -> AbstractContextManager[None]:
        return nullcontext()

    def stream(
        self,
        take: Callable[[], Sequence[Request]],
        sampling: Sampling,
        answer: Callable[[Request, Sample], None],
    ) -> None:
        asked: dict[Future[Sample], Request] = {}
        try:
            while (new := take()) or asked:
                for each in new:
                    reply = asyncio.run_coroutine_threadsafe(self._sample(each), event_loop()[0])
                    asked[reply] = each
                for done in wait(asked, timeout=0.01, return_when=FIRST_COMPLETED).done:
                    answer(asked.pop(done), done.result())
        finally:
            for left in asked:
                left.cancel()

    async def _sample(self, request: Request) -> Sample:
        assert request.rollout
        try:
            reply = await self._reply(request.rollout, request.grammar and request.grammar.schema)
            reply["content"] = after_thinking(reply["content"]).strip()
            begun, prompt = request.rollout.completion_ids * self._is_agent, request.token_ids
            ids = self._chat.reply_ids(reply, prompt[: len(prompt) - len(begun)])
            if ids[: len(begun)] != begun:
                raise NoReplyError("it is not the call that the agent demands")
            ids = ids[len(begun) :]
        except (NoReplyError, InputError):  # as a reply that never ends, it is not accepted
            return Sample([0] * request.max_tokens, [0.0] * request.max_tokens, "length")
        kept = ids[: request.max_tokens]
        return Sample(kept, [0.0] * len(kept), "stop" if kept == ids else "length")

    async def _reply(self, rollout: Rollout, schema: dict[str, Any] | None) -> Message:
        settings, messages = self._settings, [_for_openai(each) for each in rollout.messages]
        asked: list[Any] = [settings.base_url, settings.model, settings.temperature, messages]
        asked += [rollout.tools, schema] if schema else [rollout.tools]
        file = self._cache / f"{hashlib.sha256(json.dumps(asked).encode()).hexdigest()}.json"
        if file.exists():
            self.usage["cached"] += 1
            return json.loads(file.read_bytes())
        async with self._slots:
            try:
                reply = await self._endpoint.complete(messages, schema, rollout.tools)
            except NoReplyError as error:
                self._failures += 1
                has_answered = self.usage["calls"] or self.usage["cached"]
                if self._failures >= (_MOST_FAILURES if has_answered else _FIRST_FAILURES):
                    fix = "Check its base_url, model and key, and resume. Its replies are kept."
                    cause = f"The teacher does not answer: {error}"
                    raise RunError(cause, fix, "sft.teacher") from None
                raise
        self._failures = 0
        self.usage.update(calls=1, prompt_tokens=reply.prompt_tokens)
        self.usage.update(completion_tokens=reply.completion_tokens)
        if reply.is_cut_off:
            raise NoReplyError("it was cut off by max_tokens")
        message = {"role": "assistant", "content": reply.text, "tool_calls": reply.tool_calls}
        self._cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        files.write_json(file, message)
        return message


def _for_openai(message: Message) -> Message:
    """Endpoints refuse unknown keys, and want a call's arguments as JSON text."""
    if message["role"] == "tool" and message.get("error") == "malformed":  # it answers no call
        return {"role": "user", "content": message["content"]}
    known = ("role", "content", "tool_call_id")
    plain: Message = {key: message[key] for key in known if key in message}
    if calls := ToolCall.all_in(message):
        plain["tool_calls"] = [call.as_sent() for call in calls]
    return plain
