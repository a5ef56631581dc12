"""The episode loop. The ids that were sampled are kept as they are, and never encoded again."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from art_unsloth.envs.live import EnvSpec, LiveEnv, run_steps, run_tools
from art_unsloth.rewards.scoring import score_groups
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.types import (
    Message,
    Request,
    Reward,
    Rollout,
    Sample,
    Sampler,
    Sampling,
    Step,
    StopReason,
    Task,
    ToolCall,
    as_messages,
    derive_seed,
)


@dataclass(frozen=True)
class Rules:
    """How a task becomes a scored rollout: the same for training and evaluation."""

    chat: ChatFormat
    env: EnvSpec
    rewards: Sequence[Reward]
    max_completion_length: int
    context_length: int
    # Evaluation adds these to an episode as far as the context allows, and a share to each reply.
    spare_tokens: int = 0


def play(
    tasks: Sequence[Task],
    group_size: int,
    rules: Rules,
    sampler: Sampler,
    sampling: Sampling,
    seed: int,
    step: int = 0,
    seconds: defaultdict[str, float] | None = None,
    first_index: int = 0,
) -> list[list[Rollout]]:
    """A scored group of rollouts for each task. Call it inside a session of the sampler.

    The time that the rewards take is added to `seconds`. An episode's index seeds its sampling.
    """
    with ExitStack() as cleanup:
        each_task = (task for task in tasks for _ in range(group_size))
        indexed = enumerate(each_task, first_index)
        episodes = [_Episode(index, task, rules, step, cleanup) for index, task in indexed]
        while live := [episode for episode in episodes if not episode.is_over]:
            samples = sampler.sample([episode.request(seed) for episode in live], sampling)
            calls = [e.take_reply(sample) for e, sample in zip(live, samples, strict=True)]
            results = run_tools([(e.env, made) for e, made in zip(live, calls, strict=True)])
            # Tools answer a reply that calls them; the environment answers any other.
            steps = run_steps(
                [
                    (e.env, e.rollout.messages[-1])
                    for e, r in zip(live, results, strict=True)
                    if not r
                ]
            )
            for episode, answers in zip(live, results, strict=True):
                episode.observe(Step(answers) if answers else next(steps))
        rollouts = [episode.rollout for episode in episodes]
        groups = [rollouts[i : i + group_size] for i in range(0, len(rollouts), group_size)]
        began = time.perf_counter()
        score_groups(groups, rules.rewards)
        if seconds is not None:
            seconds["rewards"] += time.perf_counter() - began
    for rollout in rollouts:
        rollout.env = None
    return groups


class _Episode:
    def __init__(self, index: int, task: Task, rules: Rules, step: int, cleanup: ExitStack) -> None:
        self._index, self._rules = index, rules
        self._turns, self._is_out_of_tokens, self.is_over = 0, False, False
        self.env = LiveEnv(rules.env, task)
        cleanup.callback(self.env.close)
        opening = self.env.open()
        tools = self.env.schemas
        self.rollout = Rollout(
            task=task,
            messages=opening,
            opening_length=len(opening),
            tools=tools,
            prompt_ids=rules.chat.prompt_ids(opening, tools),
            step=step,
            env=self.env.instance,
        )
        length = len(self.rollout.prompt_ids)
        wanted = rules.max_completion_length + rules.spare_tokens
        self._most_tokens = min(wanted, rules.context_length - length)
        if length + rules.max_completion_length > rules.context_length:
            cause = f"the opening has {length} tokens, too many for model.max_seq_length"
            self._end("error", cause)

    def request(self, seed: int) -> Request:
        ids = self.rollout.prompt_ids + self.rollout.completion_ids
        env, max_tokens = self._rules.env, self._room
        if limit := env.settings.max_reply_length:
            max_tokens = min(max_tokens, limit + self._rules.spare_tokens // env.max_turns)
        return Request(
            ids, max_tokens, derive_seed(seed, self._index, self._turns + 1), self._index
        )

    def take_reply(self, sample: Sample) -> list[ToolCall]:
        """Returns the calls that the reply makes."""
        rollout, chat = self.rollout, self._rules.chat
        self._turns += 1
        rollout.add_sampled(sample)
        rollout.has_cut_reply |= sample.finish_reason == "length"
        self._is_out_of_tokens = sample.finish_reason == "length" and self._room == 0
        text, calls = chat.reply_text(sample.token_ids), list[ToolCall]()
        if self.env.tools and not self._is_out_of_tokens:
            around, calls = chat.calls.read(text, self.env.tools)
            text = around if calls else text
        calls = [call.numbered(self._turns, i) for i, call in enumerate(calls, 1)]
        reply: Message = {"role": "assistant", "content": text}
        if valid := [call.as_dict() for call in calls if not call.fault]:
            reply["tool_calls"] = valid
        rollout.messages.append(reply)
        return calls

    def observe(self, step: Step) -> None:
        rollout = self.rollout
        observation = as_messages(step.messages)
        rollout.messages += observation
        rollout.env_return += step.reward
        if step.error:
            self._end("error", str(step.error))
        elif self._is_out_of_tokens:
            self._end("token_limit")
        elif step.done or not observation:
            self._end("done")
        elif self._turns == self._rules.env.max_turns:
            self._end("turn_limit")
        else:
            last_id = rollout.completion_ids[-1] if rollout.completion_ids else None
            observed = self._rules.chat.observation_ids(observation, last_id)
            if len(observed) < self._room:
                rollout.add_observed(observed)
            else:
                self._end("token_limit")

    @property
    def _room(self) -> int:
        return self._most_tokens - len(self.rollout.completion_ids)

    def _end(self, reason: StopReason, error: str | None = None) -> None:
        self.is_over, self.rollout.stop_reason, self.rollout.error = True, reason, error
        if not error:
            self.rollout.env_return += self.env.final_reward()
