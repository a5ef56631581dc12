"""Episodes played by a script in place of a model."""

from contextlib import nullcontext

import art_unsloth as au
from art_unsloth.envs.building import build_env
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.episodes import EpisodeConfig, play
from art_unsloth.types import Sample, Sampling


class ScriptedSampler:
    """Every episode gives the replies in turn: text, or token ids as they are."""

    def __init__(self, chat, replies):
        self.chat, self.replies = chat, list(replies)
        self.batches, self.drawn, self._turns = [], [], {}

    def session(self):
        return nullcontext()

    def sample(self, requests, _sampling):
        turn = self._turns[requests[0].seed] = self._turns.get(requests[0].seed, len(self._turns))
        reply = self.replies[turn]  # by its seed, as a batch may be played again
        self.batches.append(requests)
        ids = self.chat._encode(reply) if isinstance(reply, str) else reply
        has_ending = isinstance(reply, str) and ids and ids[-1] in self.chat.stop_ids
        ids = ids if has_ending else [*ids, self.chat.end_of_turn]
        limit = requests[0].max_tokens
        self.drawn.append(ids[:limit])
        ending = "stop" if len(ids) <= limit else "length"
        return [Sample(ids[:limit], [-1.0] * len(ids[:limit]), ending) for _ in requests]


def play_script(model, replies, *, env="single_turn", tools=(), task=None, size=1, **more):
    """Returns the group and the sampler. `env__max_turns` stands for `env.max_turns`."""
    chat = model if isinstance(model, ChatFormat) else ChatFormat.load(str(model))
    rewards, context = more.pop("rewards", []), more.pop("context", 10**6)
    changes = {key.replace("__", "."): value for key, value in more.items()}
    config = au.load_config({}, {"grpo.max_completion_length": 4000, **changes})
    spec = build_env(config, env, tools)
    cap, budget = config.grpo.max_completion_length, config.model.thinking_budget
    rules = EpisodeConfig(chat, spec, rewards, cap, context, thinking_budget=budget)
    sampler = ScriptedSampler(chat, replies)
    (group,) = play([task or au.Task("Go.")], size, rules, sampler, Sampling(), seed=0)
    return group, sampler


def call(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


class Chatty(au.Env):
    def step(self, reply):
        return au.Step("?", done=len(reply["content"].encode()) % 3 == 0)


def played_episodes(model, sampler, size=4):
    """A real sampler's episodes of up to three turns, some of which end on an observation."""
    config = au.load_config({}, {"env.max_reply_length": 2, "env.max_turns": 3})
    rules = EpisodeConfig(ChatFormat.load(str(model)), build_env(config, Chatty, []), [], 128, 256)
    task = au.Task([{"role": "system", "content": "."}, {"role": "user", "content": "."}])
    with sampler.session():
        (group,) = play([task], size, rules, sampler, Sampling(), seed=0)
    assert any(0 in rollout.loss_mask for rollout in group)
    for index, rollout in enumerate(group):
        rollout.advantage = index - 0.7
    return group
