import math
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

from art_unsloth.backends import adapter
from art_unsloth.backends.portable.drawing import draw
from art_unsloth.backends.portable.plain import PlainPolicy
from art_unsloth.backends.portable.tuned import sampler as tuned
from art_unsloth.types import Request, Sampling, Transcript
from tests.plain_grpo import plain_logprobs, random_adapter
from tests.tiny_models import save_tiny_model

PROMPTS = [[5, 6, 7, 8, 9], [5, 6, 7], [200] * 30]
REQUESTS = [Request(PROMPTS[i // 4], 4 + 3 * i, seed=i, episode=i) for i in range(12)]


def assert_follows_the_policy(folder, weights, requests, samples, temperature):
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for request, sample in zip(requests, samples, strict=True):
        transcript = Transcript(request.token_ids)
        transcript.add_sampled(sample)
        wanted = plain_logprobs(stock, weights, 2.0, transcript, temperature)
        assert sample.logprobs == pytest.approx(wanted.tolist(), abs=2e-4)
        assert (len(sample.token_ids) == request.max_tokens) or sample.finish_reason == "stop"


@pytest.mark.parametrize("attention", ["auto", "sdpa"])
@pytest.mark.parametrize("family", ["tiny_qwen", "tiny_llama"])
def test_two_turns_follow_the_adapted_model(portable, family, attention, request, monkeypatch):
    monkeypatch.setattr(tuned, "_TOKENS_PER_PASS", 16)
    folder = request.getfixturevalue(family)
    _, backend = portable(folder, model__attn_implementation=attention)
    assert isinstance(backend.sampler, PlainPolicy) == (attention == "sdpa")
    adapter.assign(backend.model, weights := random_adapter(backend.model, 0))
    with backend.sampler.session():
        first = backend.sampler.sample(REQUESTS, Sampling(0.7))
        going_on = [
            Request([*asked.token_ids, *sample.token_ids, 1, 2], 5, 99, asked.episode)
            for asked, sample in list(zip(REQUESTS, first, strict=True))[::2]
        ]
        second = backend.sampler.sample(going_on, Sampling(0.7))
    assert_follows_the_policy(folder, weights, REQUESTS + going_on, first + second, 0.7)


def test_an_unknown_architecture_takes_the_plain_path(portable, tmp_path):
    folder = save_tiny_model(tmp_path / "model", "qwen2", "qwen3", head_dim=32)
    _, backend = portable(folder)
    adapter.assign(backend.model, weights := random_adapter(backend.model, 0))
    with backend.sampler.session():
        samples = backend.sampler.sample(REQUESTS, Sampling())
    assert_follows_the_policy(folder, weights, REQUESTS, samples, 1.0)


def test_a_sample_does_not_depend_on_its_batch(portable, tiny_qwen):
    sampler = portable(tiny_qwen)[1].sampler
    with sampler.session():
        together = sampler.sample(REQUESTS, Sampling())
    with sampler.session():
        (alone,) = sampler.sample(REQUESTS[5:6], Sampling())
    assert alone.token_ids == together[5].token_ids != together[6].token_ids[: len(alone.token_ids)]


def test_each_prompt_is_read_once_and_finished_rows_are_dropped(portable, tiny_qwen, monkeypatch):
    sampler, computed = portable(tiny_qwen)[1].sampler, []
    forward = sampler._decoder.forward
    monkeypatch.setattr(
        sampler._decoder, "forward", lambda ids, *rest: computed.extend(ids) or forward(ids, *rest)
    )
    with sampler.session():
        samples = sampler.sample(REQUESTS, Sampling())
    assert len(computed) <= sum(map(len, PROMPTS)) + sum(len(s.token_ids) - 1 for s in samples)


@pytest.mark.parametrize(
    ("sampling", "wanted"),
    [
        (Sampling(), [0.1, 0.5, 0.15, 0.25]),
        (Sampling(0.5), [p * p / 0.345 for p in (0.1, 0.5, 0.15, 0.25)]),
        (Sampling(top_p=0.7), [0, 2 / 3, 0, 1 / 3]),
        (Sampling(top_k=3), [0, 0.5 / 0.9, 0.15 / 0.9, 0.25 / 0.9]),
    ],
)
def test_tokens_are_drawn_as_often_as_their_logprobs_say(sampling, wanted):
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(1000, 4)
    tokens, logprobs = draw(logits, sampling, [i / 1000 for i in range(1000)])
    counts = Counter(tokens)
    assert [counts[token] / 1000 for token in range(4)] == pytest.approx(wanted, abs=2e-3)
    assert logprobs == pytest.approx([math.log(wanted[token]) for token in tokens], abs=1e-5)
