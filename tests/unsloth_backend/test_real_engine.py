"""What the stand-in cannot show: Unsloth starting vLLM's own engine, and the run sampling it."""

import itertools
import os
from shutil import which
from unittest import mock

import pytest
import torch

from art_unsloth.backends.hardware import nvidia_gpus
from art_unsloth.backends.vllm_server.server_process import SAMPLER_VARIABLE, engine_options
from art_unsloth.errors import InputError
from tests.unsloth_backend import real_engine
from tests.unsloth_backend.building import load, settings
from tests.unsloth_backend.test_sampling import PROMPT, sample_around_an_update

pytestmark = pytest.mark.slow


def sample_on_a_t4_with_a_toolkit(config):
    """As on Colab. Also gives the types that the engine's 4-bit layers multiplied in."""
    import bitsandbytes

    real_engine.install()
    with (
        mock.patch("shutil.which", lambda name, **_: which(name) or name),  # nvcc and ninja
        mock.patch("unsloth_zoo.vllm_utils._can_link_libcuda", return_value=True),
        mock.patch("bitsandbytes.matmul_4bit", wraps=bitsandbytes.matmul_4bit) as multiply,
    ):
        gaps = sample_around_an_update(config)
    return gaps, {call.args[0].dtype for call in multiply.call_args_list}


@pytest.fixture(scope="module")
def on_a_t4(on_gpu, small_qwen):
    return on_gpu(sample_on_a_t4_with_a_toolkit, settings(small_qwen, grpo__learning_rate=0.01))


def test_the_engine_starts_sleeps_wakes_and_follows_an_update(on_a_t4):
    gaps, _ = on_a_t4
    assert max(gaps["before"], gaps["after"]) < 0.01 < 0.1 < gaps["stale"]


def test_a_gpu_without_bfloat16_does_not_multiply_in_it(on_a_t4):
    _, dtypes = on_a_t4
    assert dtypes == {torch.float16}


def serve_4_bits(config):
    """Stock vLLM, with the options that `serve` and server mode give it on this GPU."""
    import bitsandbytes
    import vllm

    real_engine.install()
    os.environ[SAMPLER_VARIABLE] = "0"
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that its products can be watched
    (gpu,) = nvidia_gpus()
    options = dict(itertools.pairwise(engine_options(config, 32, gpu)))
    engine = vllm.LLM(
        model=config.model.name,
        quantization=options["--quantization"],
        worker_extension_cls=options["--worker-extension-cls"],
        dtype=options["--dtype"],
        max_model_len=32,
    )
    greedy = vllm.SamplingParams(max_tokens=1, temperature=0, logprobs=0)
    with mock.patch("bitsandbytes.matmul_4bit", wraps=bitsandbytes.matmul_4bit) as multiply:
        (reply,) = engine.generate([{"prompt_token_ids": PROMPT}], greedy)[0].outputs
    dtypes = {call.args[0].dtype for call in multiply.call_args_list}
    return dtypes, reply.token_ids[0], reply.cumulative_logprob


def test_a_server_on_such_a_gpu_multiplies_in_float16_too(on_gpu, small_qwen):
    dtypes, token, logprob = on_gpu(serve_4_bits, settings(small_qwen))
    assert dtypes == {torch.float16}
    backend = load(settings(small_qwen, model__device="cpu", model__dtype="float32"))
    logits = backend.model(torch.tensor([PROMPT])).logits[0, -1].detach()
    assert logprob == pytest.approx(float(logits.log_softmax(-1)[token]), abs=0.01)


def flashinfer_as_vllm_first_sees_it():
    from vllm.utils.flashinfer import has_flashinfer

    with mock.patch("shutil.which", return_value="nvcc"):
        return has_flashinfer.__wrapped__()


def test_vllm_never_counts_on_the_flashinfer_that_unsloth_will_hide(on_gpu):
    assert not on_gpu(flashinfer_as_vllm_first_sees_it)


def load_after_an_import_of_the_users(config):
    real_engine.install()
    os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"  # as that import leaves it
    load(config)


def test_importing_unsloth_before_the_run_is_named_as_the_cause(on_gpu, small_qwen):
    with pytest.raises(InputError, match="imported before the run"):
        on_gpu(load_after_an_import_of_the_users, settings(small_qwen))
