import math
import shutil
from collections import Counter
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from art_unsloth.backends import adapter, decoding
from art_unsloth.backends.decoding import PlainPolicy, draw
from art_unsloth.backends.hardware import cpu_has_fast_bfloat16
from art_unsloth.backends.portable import sampler as tuned
from art_unsloth.types import Request, Rollout, Sample, Sampling, Task, Transcript
from tests.plain_grpo import plain_logprobs, random_adapter, take_steps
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
        (Sampling(min_p=0.4), [0, 2 / 3, 0, 1 / 3]),
        (Sampling(top_k=3), [0, 0.5 / 0.9, 0.15 / 0.9, 0.25 / 0.9]),
    ],
)
def test_tokens_are_drawn_as_often_as_their_logprobs_say(sampling, wanted):
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(1000, 4)
    tokens, logprobs = draw(logits, sampling, [i / 1000 for i in range(1000)])
    counts = Counter(tokens)
    assert [counts[token] / 1000 for token in range(4)] == pytest.approx(wanted, abs=2e-3)
    assert logprobs == pytest.approx([math.log(wanted[token]) for token in tokens], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"][: 1 + cpu_has_fast_bfloat16()])
def test_the_sampler_follows_three_tiny_steps(portable, smol, dtype, monkeypatch):
    """Merged into bfloat16 weights, under 1% of such an adapter would be left.

    Only a CPU that is fast in bfloat16 takes that type by itself, and has the product that adds
    the adapter's term before it rounds.
    """
    changes = {
        "lora__r": 16,
        "lora__lora_alpha": 32,
        "grpo__learning_rate": 5e-6,
        "grpo__max_steps": 3,
    }
    config, backend = portable(smol, model__dtype=dtype, **changes)
    # No two share a token at one place, or they would share its rounding too.
    requests = [Request([1000 + i, 2000 + i], 2, seed=i, episode=i) for i in range(128)]
    seen = []

    def noting(logits, *_):
        seen.append(logits.float().log_softmax(-1))
        return [198] * len(logits), [0.0] * len(logits)

    def sampled():
        """Every log-prob of the second token, which is the first to take a decoding step."""
        with backend.sampler.session():
            backend.sampler.sample(requests, Sampling())
        return seen[-1]

    def exact():
        ids = torch.tensor([[*request.token_ids, 198] for request in requests])
        adapter.assign(stock, adapter.snapshot(backend.model))
        return stock(ids, logits_to_keep=1).logits[:, 0].detach().log_softmax(-1)

    monkeypatch.setattr(decoding, "draw", noting)
    base = AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    stock = get_peft_model(base, LoraConfig(**config.lora.model_dump()))
    rollouts = [
        Rollout(
            task=Task("?"), messages=[], opening_length=0, prompt_ids=r.token_ids, advantage=1.0
        )
        for r in requests[:4]
    ]
    for rollout in rollouts:
        rollout.add_sampled(Sample([198, 5000], [0.0, 0.0], "length"))
    got, wanted = -sampled(), -exact()
    take_steps(backend.make_trainer(config), rollouts)
    got, wanted = got + sampled(), wanted + exact()
    # The share of the true change that shows. Rounding is larger, but points elsewhere.
    got, wanted = (x - x.mean(1, keepdim=True) for x in (got, wanted))
    share = float((got * wanted).sum() / wanted.square().sum())
    assert share == pytest.approx(1, abs=0.01 if dtype == "float32" else 0.3)


@pytest.mark.parametrize("family", ["tiny_qwen", "tiny_llama"])
@pytest.mark.parametrize(
    "changes", [{"lora__r": 20, "lora__lora_alpha": 40}, {"lora__target_modules": ["k_proj"]}]
)
@pytest.mark.parametrize(("dtype", "gap"), [("bfloat16", 0.03), ("float32", 1e-4)])
def test_it_follows_the_adapter_with_or_without_the_native_step(
    portable, family, changes, dtype, gap, request
):
    folder = request.getfixturevalue(family)
    _, backend = portable(folder, model__dtype=dtype, **changes)
    has_avx2 = "AVX" in torch.backends.cpu.get_cpu_capability()
    is_suitable = cpu_has_fast_bfloat16() if dtype == "bfloat16" else has_avx2
    assert backend.sampler.decodes_natively == bool(is_suitable and shutil.which("gcc"))
    adapter.assign(backend.model, weights := random_adapter(backend.model, 0))
    requests = [Request(PROMPTS[i // 8], 5 + 4 * i, seed=i, episode=i) for i in range(21)]
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for is_native in {backend.sampler.decodes_natively, False}:
        backend.sampler.decodes_natively = is_native
        with backend.sampler.session():
            first = backend.sampler.sample(requests, Sampling())
            later = [
                replace(r, token_ids=[*r.token_ids, *s.token_ids, 1])
                for r, s in zip(requests, first, strict=True)
            ]
            second = backend.sampler.sample(later[:3], Sampling())
        gaps = []
        for asked, sample in zip(requests + later[:3], first + second, strict=True):
            (transcript := Transcript(asked.token_ids)).add_sampled(sample)
            gaps.append(
                plain_logprobs(stock, weights, 2, transcript) - torch.tensor(sample.logprobs)
            )
        assert torch.cat(gaps).abs().mean() < gap
        assert torch.cat(gaps).abs().max() < gap / 0.12


def test_without_a_compiler_sampling_stays_with_torch(portable, tiny_qwen, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(tuned, "_library", tuned._library.__wrapped__)
    assert not portable(tiny_qwen)[1].sampler.decodes_natively


def test_the_cache_is_kept_between_turns_and_dropped_between_episodes(portable, tiny_qwen):
    sampler, first = portable(tiny_qwen)[1].sampler, Request([5, 6, 7], 4, seed=0, episode=0)
    with sampler.session():
        (sample,) = sampler.sample([first], Sampling())
        tree = sampler._trees[0]
        sampler.sample([replace(first, token_ids=[5, 6, 7, *sample.token_ids, 9])], Sampling())
        assert sampler._trees[0] is tree
        sampler.sample([replace(first, token_ids=[5, 6, 8])], Sampling())
        assert len(sampler._trees[0]) <= 6
