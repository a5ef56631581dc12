"""Unsloth's trainer with a dedicated server for its sampler."""

import pytest

from art_unsloth.rollout.chat import ChatFormat
from tests.plain_grpo import take_steps
from tests.unsloth_backend.building import load, settings
from tests.vllm_server.servers import USUAL_OPTIONS, StandIn

pytestmark = pytest.mark.slow

PROMPT = [10, 20, 30, 40, 50, 60]


def guard_and_update(config):
    from vllm import LLM

    from art_unsloth.backends import adapter
    from art_unsloth.backends.guard import guard_sampler
    from art_unsloth.types import Request, Rollout, Sampling, Task

    backend = load(config)
    trainer, pad = backend.make_trainer(config), backend.tokenizer.pad_token_id
    guard_sampler(backend.sampler, trainer, PROMPT)

    # So hot that any token comes up, the pad token too.
    requests = [Request(PROMPT, 50, seed=n, episode=n) for n in range(40)]
    with backend.sampler.session():
        samples = backend.sampler.sample(requests, Sampling(2.0))
    stops = ChatFormat.load(config.model.name).stop_ids
    ended = [s for s in samples if s.finish_reason == "stop" and not stops & set(s.token_ids)]
    assert ended and all(pad not in sample.token_ids for sample in samples)

    opening = {"task": Task("?"), "messages": [], "opening_length": 0, "prompt_ids": PROMPT}
    rollouts = [Rollout(**opening, advantage=advantage) for advantage in (1.0, -1.0)]
    for rollout, sample in zip(rollouts, samples, strict=False):
        rollout.add_sampled(sample)
    before = adapter.snapshot(backend.model)
    take_steps(trainer, rollouts)
    assert any(not before[name].equal(w) for name, w in adapter.parameters(backend.model).items())
    return len(LLM.started)


def test_it_trains_on_the_servers_samples_and_starts_no_engine(on_gpu, small_qwen):
    changes = {
        "grpo__num_generations": 2,
        "grpo__per_device_train_batch_size": 2,
        "grpo__gradient_accumulation_steps": 1,
    }
    with StandIn(small_qwen, [*USUAL_OPTIONS, "--quantization", "bitsandbytes"]) as server:
        config = settings(small_qwen, **server.settings, **changes)
        assert on_gpu(guard_and_update, config) == 0
