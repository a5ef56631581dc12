"""Agents that play through the real gateway, against a script or a real sampler."""

from contextlib import nullcontext

import art_unsloth as au
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.episodes import EpisodeConfig, play
from art_unsloth.training.job.workload import PythonObjects, choose_env
from art_unsloth.types import Sample, Sampling


class Script:
    """Its reply depends on how many replies the request's conversation already has."""

    def __init__(self, chat, *replies):
        self.chat, self.replies, self.batches, self.drawn = chat, replies, [], []

    def session(self):
        return nullcontext()

    def sample(self, requests, _sampling):
        self.batches.append(requests)
        return [*map(self._sample, requests)]

    def _sample(self, request):
        turn = sum(message["role"] == "assistant" for message in request.rollout.messages)
        reply = self.replies[min(turn, len(self.replies) - 1)]
        # One character at a time, which is not how a real tokenizer would encode it again.
        whole = [*(i for char in reply for i in self.chat._encode(char)), self.chat.end_of_turn]
        self.drawn.append(ids := whole[: request.max_tokens])
        return Sample(ids, [-1.0] * len(ids), "stop" if ids == whole else "length")


def play_agent(model, agent, sampler=("Hello.",), size=1, task=None, context=4000, **changes):
    """`agent` is a function or a command, and `sampler` may be a script's replies."""
    chat = model if isinstance(model, ChatFormat) else ChatFormat.load(str(model))
    settings = {key.replace("__", "."): value for key, value in changes.items()}
    settings |= {} if callable(agent) else {"env.command": agent}
    config = au.load_config({}, {"grpo.max_completion_length": 1000, **settings})
    env = choose_env(config, PythonObjects(agent=agent if callable(agent) else None))
    cap, budget = config.grpo.max_completion_length, config.model.thinking_budget
    episode = EpisodeConfig(chat, env, [], cap, context, thinking_budget=budget)
    sampler = Script(chat, *sampler) if isinstance(sampler, list | tuple) else sampler
    return play([task or au.Task("Hi.")], size, episode, sampler, Sampling(), 0)[0]


def say(client, messages, **options):
    messages = [user(messages)] if isinstance(messages, str) else messages
    reply = client.chat.completions.create(model="any", messages=messages, **options)
    return reply.choices[0].message.content


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def trained_ids(rollout):
    pairs = (zip(x.completion_ids, x.loss_mask, strict=True) for x in rollout.segments)
    return [token for each in pairs for token, is_trained in each if is_trained]
