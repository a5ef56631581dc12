"""What reaches the server, and what comes back."""

import signal
import threading
import time
from contextlib import ExitStack

import psutil
import pytest
import torch

from art_unsloth.backends import adapter
from art_unsloth.backends.choice import choose_backend, load_backend
from art_unsloth.backends.guard import sample_for_check, sampler_gap
from art_unsloth.errors import InputError, OverflowedError, RunError
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.types import Request, Sampling
from tests.plain_grpo import random_adapter
from tests.runs_on_disk import short_run
from tests.vllm_server.servers import USUAL_OPTIONS, StandIn

pytestmark = pytest.mark.slow

PROMPT = [10, 20, 30, 40]
REQUESTS = [Request(PROMPT, 8, seed=n, episode=n) for n in range(6)]


@pytest.fixture
def connect(tiny_qwen, tmp_path):
    with ExitStack() as cleanup:

        def load(server, **changes):
            config = short_run(tiny_qwen, **server.settings, **changes)
            chat, choice = ChatFormat.load(config.model.name), choose_backend(config)
            return config, load_backend(choice, config, chat, 64, tmp_path, cleanup)

        yield load


def sampled(backend, sampling=None):
    with backend.sampler.session():
        return backend.sampler.sample(REQUESTS, sampling or Sampling())


def test_the_servers_generation_config_changes_nothing(connect, server, tiny_qwen):
    samples = sampled(connect(server)[1])
    with StandIn(tiny_qwen, [*USUAL_OPTIONS, "--generation-config", "vllm"]) as plain:
        assert sampled(connect(plain)[1]) == samples
    assert len({tuple(sample.token_ids) for sample in samples}) == len(samples)


@pytest.mark.parametrize("sampling", [Sampling(0), Sampling(top_k=1), Sampling(top_p=1e-6)])
def test_our_own_sampling_reaches_it(connect, server, sampling):
    backend = connect(server)[1]
    likeliest = backend.model(torch.tensor([PROMPT])).logits[0, -1].argmax().item()
    assert {sample.token_ids[0] for sample in sampled(backend, sampling)} == {likeliest}


def test_a_cap_on_new_tokens_is_not_taken_for_our_own(connect, tiny_qwen):
    options = [*USUAL_OPTIONS, "--override-generation-config", '{"max_new_tokens": 3}']
    with StandIn(tiny_qwen, options) as capped, pytest.raises(InputError, match="3 tokens of 8"):
        sampled(connect(capped)[1])


def test_two_runs_share_a_server_and_a_folder_that_it_sees_elsewhere(connect, server, tmp_path):
    (tmp_path / "mounted").symlink_to(tmp_path / "shared")
    folders = {
        "grpo__vllm_adapter_dir": tmp_path / "shared",
        "grpo__vllm_server_adapter_dir": tmp_path / "mounted",
    }
    runs = [connect(server, **folders) for _ in range(2)]
    with ExitStack() as sessions:
        for seed, (_, backend) in enumerate(runs):
            adapter.assign(backend.model, random_adapter(backend.model, seed))
            sessions.enter_context(backend.sampler.session())
        probes = [sample_for_check(backend.sampler, PROMPT, 1.0) for _, backend in runs * 2][2:]
        assert len(server.adapters()) == 2
        assert len({file.stat().st_mode for file in tmp_path.glob("shared/*/*")}) == 1
    trainer = runs[0][1].make_trainer(runs[0][0])
    assert sampler_gap(trainer, probes[0]) < 1e-3 < 0.1 < sampler_gap(trainer, probes[1])
    assert server.adapters() == [] and list((tmp_path / "shared").iterdir()) == []


def test_a_server_that_restarts_between_two_turns_gets_the_adapter_again(connect, tiny_qwen):
    with StandIn(tiny_qwen) as server:
        backend = connect(server)[1]
        adapter.assign(backend.model, random_adapter(backend.model, 0))
        with backend.sampler.session():
            before = backend.sampler.sample(REQUESTS, Sampling())
            server.kill()
            server.start()
            server.wait()
            assert backend.sampler.sample(REQUESTS, Sampling()) == before


def test_a_frozen_server_is_an_outage_and_ctrl_c_does_not_wait_for_it(connect, tiny_qwen):
    with StandIn(tiny_qwen) as server:
        hasty, patient = (connect(server, grpo__vllm_server_timeout=s)[1] for s in (0.5, 600))
        with patient.sampler.session():
            psutil.Process(server.process.pid).suspend()
            with pytest.raises(RunError, match=r"has failed for 0\.5 s"):
                sampled(hasty)
            main, began = threading.main_thread().ident, time.monotonic()
            threading.Timer(0.5, signal.pthread_kill, (main, signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                patient.sampler.sample(REQUESTS, Sampling())
            assert time.monotonic() - began < 5
            psutil.Process(server.process.pid).resume()


def test_log_probs_that_the_server_cannot_send_are_named_as_an_overflow(connect, server):
    backend = connect(server)[1]
    weights = adapter.snapshot(backend.model)
    adapter.assign(backend.model, {name: weight * torch.nan for name, weight in weights.items()})
    with pytest.raises(OverflowedError):
        sampled(backend, Sampling(0))
