"""The episode loop. The ids that were sampled are kept as they are, and never encoded again."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from art_unsloth.errors import ExplainedError, InputError
from art_unsloth.rewards.scoring import score_groups
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.types import (
    Env,
    Request,
    Reward,
    Rollout,
    Sample,
    Sampler,
    Sampling,
    Step,
    Task,
    as_messages,
    derive_seed,
)
from art_unsloth.user_code import describe_failure, settle


@dataclass(frozen=True)
class Rules:
    """How a task becomes a scored rollout: the same for training and evaluation."""

    chat: ChatFormat
    make_env: Callable[[], Env]
    rewards: Sequence[Reward]
    max_turns: int
    max_completion_length: int


def play(
    tasks: Sequence[Task],
    group_size: int,
    rules: Rules,
    sampler: Sampler,
    sampling: Sampling,
    seed: int,
    step: int = 0,
) -> list[list[Rollout]]:
    """A scored group of rollouts for each task. Call it inside a session of the sampler."""
    with ExitStack() as open_envs:
        rollouts = [
            open_envs.enter_context(_episode(task, rules, step))
            for task in tasks
            for _ in range(group_size)
        ]
        live = list(enumerate(rollouts))
        for turn in range(1, rules.max_turns + 1):
            requests = [
                Request(
                    rollout.prompt_ids + rollout.completion_ids,
                    max_tokens=rules.max_completion_length - len(rollout.completion_ids),
                    seed=derive_seed(seed, index, turn),
                    episode=index,
                )
                for index, rollout in live
            ]
            samples = sampler.sample(requests, sampling)
            live = [
                (index, rollout)
                for (index, rollout), sample in zip(live, samples, strict=True)
                if _take_turn(rollout, sample, rules, is_last=turn == rules.max_turns)
            ]
            if not live:
                break
        groups = [rollouts[i : i + group_size] for i in range(0, len(rollouts), group_size)]
        score_groups(groups, rules.rewards)
    return groups


@contextmanager
def _episode(task: Task, rules: Rules, step: int) -> Iterator[Rollout]:
    with _blaming(rules, task):
        env = rules.make_env()
    try:
        with _blaming(rules, task):
            opening = as_messages(settle(env.reset(task)))
        rollout = Rollout(
            task=task,
            messages=opening,
            opening_length=len(opening),
            prompt_ids=rules.chat.prompt_ids(opening),
            step=step,
            env=env,
        )
        yield rollout
        rollout.env = None
    finally:
        with _blaming(rules, task):
            settle(env.close())


def _take_turn(rollout: Rollout, sample: Sample, rules: Rules, is_last: bool) -> bool:
    """Add a reply and what the environment says to it. Returns whether the episode goes on."""
    rollout.add_sampled(sample)
    reply = {"role": "assistant", "content": rules.chat.reply_text(sample.token_ids)}
    rollout.messages.append(reply)
    with _blaming(rules, rollout.task):
        step = settle(rollout.env.step(copy.deepcopy(reply)))
        if not isinstance(step, Step):
            raise TypeError(f"step() returned {type(step).__name__}, not an au.Step")
        observation = as_messages(step.messages)
        rollout.env_return += float(step.reward or 0)
    rollout.messages += observation
    if sample.finish_reason == "length":
        rollout.stop_reason = "token_limit"
        return False
    if step.done or not observation:
        return False
    if is_last:
        rollout.stop_reason = "turn_limit"
        return False
    last_id = sample.token_ids[-1] if sample.token_ids else None
    observed = rules.chat.observation_ids(observation, last_id)
    if len(rollout.completion_ids) + len(observed) >= rules.max_completion_length:
        rollout.stop_reason = "token_limit"
        return False
    rollout.add_observed(observed)
    return True


@contextmanager
def _blaming(rules: Rules, task: Task) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        name = getattr(rules.make_env, "__name__", "env")
        what = error.problems[0].cause if isinstance(error, ExplainedError) else None
        raise InputError(
            f"The environment {name!r} failed on the task {task.label}: "
            f"{what or describe_failure(error)}",
            "Mend the environment.",
        ) from error
