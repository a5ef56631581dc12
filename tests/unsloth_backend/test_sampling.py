"""What reaches vLLM, what comes back, and the guard that compares it with the trainer."""

import pytest
import torch

from art_unsloth.backends import adapter
from art_unsloth.errors import InputError, RunError
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.types import Request, Sampling, Transcript
from tests.plain_grpo import made_up_rollouts, random_adapter, take_steps
from tests.unsloth_backend.building import load, settings

pytestmark = pytest.mark.slow

PROMPT = [10, 20, 30, 40, 50, 60]


def run_guard(config, fault):
    from art_unsloth.backends.guard import guard_sampler

    backend = load(config)
    engine = backend.model.vllm_engine
    read_adapter = engine.read_adapter

    def half_scaled(request):
        request.config["lora_alpha"] = config.lora.lora_alpha / 2
        return read_adapter(request)

    engine.read_adapter = {"stale": lambda _: {}, "half-scaled": half_scaled}[fault]
    guard_sampler(backend.sampler, backend.make_trainer(config), PROMPT)


@pytest.mark.parametrize("fault", ["stale", "half-scaled"])
def test_the_guard_stops_a_faulty_engine(on_gpu, small_qwen, fault):
    with pytest.raises(RunError, match=r"not using the adapter.*with a test adapter"):
        on_gpu(run_guard, settings(small_qwen), fault)


def sample_around_an_update(config):
    """The gaps to the trainer before and after, on ragged prompts."""
    from art_unsloth.backends.guard import sampler_gap

    backend = load(config)
    trainer = backend.make_trainer(config)
    adapter.assign(backend.model, random_adapter(backend.model, 0))

    def sample():
        requests = [Request(PROMPT[i:], 3 + i, seed=i, episode=i) for i in range(3)]
        transcripts = [Transcript(request.token_ids) for request in requests]
        with backend.sampler.session():
            samples = backend.sampler.sample(requests, Sampling(config.grpo.temperature))
        for transcript, sampled in zip(transcripts, samples, strict=True):
            transcript.add_sampled(sampled)
        return transcripts

    old = sample()
    gaps = {"before": sampler_gap(trainer, old)}
    take_steps(trainer, made_up_rollouts(groups=1, size=2))
    return gaps | {"after": sampler_gap(trainer, sample()), "stale": sampler_gap(trainer, old)}


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("small_llama", {}),
        ("small_qwen", {"lora__lora_dropout": 0.5, "lora__r": 12, "grpo__beta": 0.1}),
        ("small_qwen", {"model__load_in_4bit": False}),
    ],
    ids=["llama", "dropout, rank 12 and a reference", "16-bit"],
)
def test_the_engine_follows_an_update(on_gpu, request, model, changes):
    config = settings(request.getfixturevalue(model), grpo__learning_rate=0.01, **changes)
    gaps = on_gpu(sample_around_an_update, config)
    assert max(gaps["before"], gaps["after"]) < 0.01 < 0.1 < gaps["stale"]


def sample_with_logits(config, favoured, sampling, max_tokens=3):
    """Two turns in one session, from a model that likes each token of `favoured` less."""
    backend = load(config)
    engine = backend.model.vllm_engine
    logits = torch.full([engine.network.config.vocab_size], -100.0)
    for rank, token in enumerate(favoured):
        logits[backend.tokenizer.pad_token_id if token == "pad" else token] = -rank
    engine.network.forward = lambda *_: logits
    request = Request(PROMPT, max_tokens, seed=0, episode=0)
    with backend.sampler.session():
        samples = [backend.sampler.sample([request], sampling)[0] for _ in range(2)]
    return samples[0], engine.events


@pytest.mark.parametrize("sampling", [Sampling(0.0), Sampling(top_p=0.2), Sampling(top_k=1)])
def test_sampling_settings_reach_the_engine(on_gpu, small_qwen, sampling):
    sample, events = on_gpu(sample_with_logits, settings(small_qwen), [7, 8, 9], sampling)
    assert (sample.token_ids, sample.logprobs) == ([7, 7, 7], [0, 0, 0])
    assert sample.finish_reason == "length"
    assert events == ["generate", "sleep"]  # it stays awake between the two turns


def test_a_reply_keeps_its_stop_token(on_gpu, small_qwen):
    stop = ChatFormat.load(str(small_qwen)).end_of_turn
    sample, _ = on_gpu(sample_with_logits, settings(small_qwen), [stop], Sampling())
    assert (sample.token_ids, sample.finish_reason) == ([stop], "stop")


def test_a_drawn_pad_token_ends_the_reply_and_stays_out_of_it(on_gpu, small_qwen):
    sample, _ = on_gpu(sample_with_logits, settings(small_qwen), ["pad"], Sampling())
    assert (sample.token_ids, sample.logprobs, sample.finish_reason) == ([], [], "stop")


def test_an_episode_that_outgrows_the_context_is_not_cut_in_silence(on_gpu, small_qwen):
    with pytest.raises(InputError, match=r"model.max_seq_length: .* 65 tokens.* holds 64"):
        on_gpu(sample_with_logits, settings(small_qwen), [7], Sampling(), max_tokens=59)
