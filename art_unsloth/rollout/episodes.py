"""Playing episodes. The ids that were sampled are kept as they are, and never encoded again."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from art_unsloth.envs.live import EnvSpec, LiveEnv
from art_unsloth.rewards.scoring import score_group
from art_unsloth.rollout.agent_episodes import play_agent, score_spoilt_episodes
from art_unsloth.rollout.batching import Batcher
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.history import REWRITTEN
from art_unsloth.rollout.thinking_budget import sample_reply
from art_unsloth.thinking import split_thinking, without_tags
from art_unsloth.threads import together
from art_unsloth.types import (
    Message,
    Request,
    Reward,
    Rollout,
    Sampler,
    Sampling,
    Step,
    StopReason,
    Task,
    ToolCall,
    ToolSchema,
    Transcript,
    as_messages,
    derive_seed,
)
from art_unsloth.user_code.calling import CallError
from art_unsloth.user_code.hazards import seeded


@dataclass(frozen=True)
class EpisodeConfig:
    """How a task becomes a scored rollout: the same for training and evaluation."""

    chat: ChatFormat
    env: EnvSpec
    rewards: Sequence[Reward]
    max_completion_length: int
    context_length: int
    # Evaluation adds these to an episode as far as the context allows, and a share to each reply.
    spare_tokens: int = 0
    thinking_budget: int | None = None


def play(
    tasks: Sequence[Task],
    group_size: int,
    config: EpisodeConfig,
    sampler: Sampler,
    sampling: Sampling,
    seed: int,
    step: int = 0,
    seconds: defaultdict[str, float] | None = None,
    first_index: int = 0,
) -> list[list[Rollout]]:
    """A scored group of rollouts for each task. Call it inside a session of the sampler.

    An episode's random numbers depend only on `seed` and on its index. The time for which only
    rewards were still running is added to `seconds`.
    """
    caller, played = config.env.caller, [time.perf_counter()]
    batcher = Batcher(sampler, sampling, caller.wake)

    async def play_group(number: int, task: Task) -> list[Rollout]:
        indexes = [first_index + number * group_size + place for place in range(group_size)]
        envs = [LiveEnv(config.env, task, derive_seed(seed, index)) for index in indexes]
        group = [Rollout.of(task, (), step) for _ in envs]
        try:
            await together(
                play_episode(rollout, env, config, batcher, seed, index)
                for rollout, env, index in zip(group, envs, indexes, strict=True)
            )
            if config.env.agent:
                score_spoilt_episodes(group)
            played.append(time.perf_counter())
            threads = [env.thread for env in envs]
            await score_group(group, config.rewards, caller, threads, derive_seed(seed, indexes))
        finally:
            await caller.outlasting_restart(together(map(_close, group, envs)))
        return group

    async def play_groups() -> list[list[Rollout]]:
        batcher.begin(len(tasks) * group_size)
        return await together(play_group(number, task) for number, task in enumerate(tasks))

    with seeded(seed):
        groups = caller.run(play_groups, batcher.work)
    caller.raise_if_steady()
    if seconds is not None:
        seconds["rewards"] += time.perf_counter() - played[-1]
    return groups


async def play_episode(
    rollout: Rollout, env: LiveEnv, config: EpisodeConfig, batcher: Batcher, seed: int, index: int
) -> None:
    """Fill in the rollout. If the user's code fails, the episode ends and goes unscored."""
    try:
        try:
            if config.env.agent:
                rollout.stop_reason = await play_agent(rollout, config, batcher, seed, index)
                return
            rollout.stop_reason = await _take_turns(rollout, env, config, batcher, seed, index)
        finally:
            batcher.end_episode()
        if not rollout.error:
            rollout.env_return += await env.final_reward()
    except CallError as error:
        rollout.fail(error.problems[0].cause)


async def _take_turns(
    rollout: Rollout, env: LiveEnv, config: EpisodeConfig, batcher: Batcher, seed: int, index: int
) -> StopReason:
    chat, max_turns = config.chat, config.env.max_turns
    rollout.messages = await env.reset()
    rollout.opening_length = len(rollout.messages)
    rollout.tools, rollout.env = env.schemas, env.instance
    rollout.scratch = env.mcp.scratch if env.mcp else None
    rollout.prompt_ids = chat.prompt_ids(rollout.messages, rollout.tools)
    if (room := config.context_length - len(rollout.prompt_ids)) < config.max_completion_length:
        length = len(rollout.prompt_ids)
        rollout.error = f"the opening has {length} tokens, too many for model.max_seq_length"
        return "error"
    room = longest_reply = min(room, config.max_completion_length + config.spare_tokens)
    if limit := config.env.settings.max_reply_length:
        longest_reply = limit + config.spare_tokens // max_turns

    segment: Transcript = rollout
    for turn in range(1, max_turns + 1):
        ids, turn_seed = segment.prompt_ids + segment.completion_ids, derive_seed(seed, index, turn)
        request = Request(ids, min(room, longest_reply), turn_seed, index, rollout)
        sample = await sample_reply(batcher.sample, request, chat, config.thinking_budget)
        segment.add_sampled(sample)
        room -= len(sample.token_ids)
        rollout.has_cut_reply |= sample.finish_reason == "length"
        is_out_of_tokens = sample.finish_reason == "length" and room == 0
        text = chat.content(ids, sample.token_ids)
        reply, calls = _read_reply(text, chat, [] if is_out_of_tokens else env.schemas, turn)
        rollout.messages.append(reply)

        # Tools answer a reply that calls them, in order. The environment answers any other.
        results = [await env.call_tool(call) for call in calls]
        step = Step(results) if calls else await env.step(_as_shown(reply, chat))
        rollout.messages += (observation := as_messages(step.messages))
        rollout.env_return += step.reward
        if step.error:
            rollout.error = str(step.error)
            return "error"
        if is_out_of_tokens:
            return "token_limit"
        if step.done or not observation:
            return "done"
        if turn < max_turns:
            last_id, messages = (ids + sample.token_ids)[-1], rollout.messages
            known = len(messages) - len(observation)
            if (observed := chat.continuation_ids(messages, known, rollout.tools, last_id)) is None:
                anew = chat.prompt_ids(messages, rollout.tools)
                grown = max(0, len(anew) - len(ids) - len(sample.token_ids))
                if (room := room - grown) <= 0:
                    return "token_limit"
                rollout.later_segments.append(segment := Transcript(anew))
                rollout.breaks.append(REWRITTEN)
            elif (room := room - len(observed)) <= 0:
                return "token_limit"
            segment.add_observed(observed or [])
    return "turn_limit"


def _as_shown(reply: Message, chat: ChatFormat) -> Message:
    """An environment gets a thinking model's answer apart, as a client of `serve` does."""
    thinking, answer = split_thinking(reply["content"])
    if not (thinking and chat.template.can_think):
        return reply
    return reply | {"content": answer, "reasoning_content": without_tags(thinking)}


def _read_reply(
    text: str, chat: ChatFormat, schemas: list[ToolSchema], turn: int
) -> tuple[Message, list[ToolCall]]:
    tools = {schema["function"]["name"]: schema for schema in schemas}
    around, found = chat.calls.read(text, tools) if tools else (text, [])
    calls = [call.numbered(turn, place) for place, call in enumerate(found, 1)]
    reply: Message = {"role": "assistant", "content": around if calls else text}
    if valid := [call.as_dict() for call in calls if not call.fault]:
        reply["tool_calls"] = valid
    return reply, calls


async def _close(rollout: Rollout, env: LiveEnv) -> None:
    rollout.env = rollout.scratch = None
    try:
        await env.close()
    except CallError as error:  # its scores were given before, and still hold
        rollout.failure = rollout.failure or error.problems[0].cause
