"""`model.sampler: torch`: Unsloth sampling from its own model."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from art_unsloth.backends import adapter
from art_unsloth.backends.memory import Budget
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.types import Request, Sampling
from tests.conftest import ROOT
from tests.hub_server import stand_in_hub
from tests.plain_grpo import random_adapter
from tests.runs_on_disk import read_json
from tests.unsloth_backend.building import load, settings
from tests.unsloth_backend.test_sampling import PROMPT, sample_around_an_update

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("small_llama", {"model__gradient_checkpointing": True}),
        ("small_qwen", {"model__load_in_4bit": False, "lora__lora_dropout": 0.5}),
    ],
    ids=["llama", "16-bit qwen with dropout"],
)
def test_it_follows_an_update_whatever_the_models_own_defaults(
    on_gpu, request, tmp_path, model, changes
):
    folder = shutil.copytree(request.getfixturevalue(model), tmp_path / "model")
    defaults = {"do_sample": True, "top_k": 1, "repetition_penalty": 3.0, "max_new_tokens": 1}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    config = settings(folder, model__sampler="torch", grpo__learning_rate=0.01, **changes)
    gaps = on_gpu(sample_around_an_update, config)
    assert max(gaps["before"], gaps["after"]) < 0.01 < 0.1 < gaps["stale"]


def sample_in_batches(config, sequences):
    from vllm import LLM

    backend = load(config, budget=Budget(64, False, sequences))
    adapter.assign(backend.model, random_adapter(backend.model, 0))
    requests = [Request(PROMPT[i % 3 :], 6 - i, seed=i, episode=i) for i in range(5)]
    with backend.sampler.session():
        samples = backend.sampler.sample(requests, Sampling(0.8))
    assert not LLM.started
    assert not any(hasattr(module, "paged_attention") for module in backend.model.modules())
    return [sample.token_ids for sample in samples]


def test_a_reply_depends_on_its_seed_and_not_on_its_batch(on_gpu, small_qwen):
    config = settings(small_qwen, model__sampler="torch")
    together, in_pairs = (on_gpu(sample_in_batches, config, n) for n in (8, 2))
    assert together == in_pairs
    assert [len(tokens) for tokens in together] == [6, 5, 4, 3, 2]


def end_on(config, token):
    backend = load(config)
    model = backend.model.get_base_model()
    token = backend.tokenizer.pad_token_id if token == "pad" else token

    def favour(_module, _inputs, output):
        output.logits[:] = -100 * (torch.arange(output.logits.shape[-1]) != token)

    model.register_forward_hook(favour)
    with backend.sampler.session():
        (sample,) = backend.sampler.sample([Request(PROMPT, 3, seed=0, episode=0)], Sampling())
    return sample.token_ids, sample.logprobs, sample.finish_reason


def test_a_reply_keeps_its_stop_token_and_drops_a_pad_token(on_gpu, small_qwen):
    config, stop = settings(small_qwen, model__sampler="torch"), ChatFormat.load(str(small_qwen))
    assert on_gpu(end_on, config, stop.end_of_turn) == ([stop.end_of_turn], [0], "stop")
    assert on_gpu(end_on, config, "pad") == ([], [], "stop")


def test_a_run_starts_cleanly_and_trains_beside_a_broken_vllm(small_qwen, tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "__init__.py").write_text("raise SystemExit('vLLM was imported')")
    (tmp_path / "tasks.csv").write_text("prompt,answer\na,1\n")
    changes = ["model.sampler=torch", "eval.size=0", "eval.retention=false", "data.system_prompt=."]
    changes += ["grpo.num_generations=2", "grpo.per_device_train_batch_size=1"]
    command = [sys.executable, "-m", "benchmarks.pretend_gpu", "--preset", "qwen-test"]
    command += ["--model", small_qwen, "--train-file", tmp_path / "tasks.csv", "--max-steps=1"]
    command += [
        "--no-wandb",
        "--output-dir",
        tmp_path / "run",
        "--set=grpo.max_completion_length=2",
    ]
    variables = {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run(
        [*command, *(f"--set={change}" for change in changes)],
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert "Checked that the sampler uses" in done.stderr
    assert read_json(tmp_path / "run" / "run.json")["backend"] == "unsloth"
    assert "xformers is" not in (done.stdout + done.stderr).lower()


def embedding_at_the_first_commit(model, other, cache):
    with pytest.MonkeyPatch.context() as patch, stand_in_hub(patch, cache) as hub:
        first, _ = hub.upload(model), hub.upload(other)
        config = settings("me/model", model__sampler="torch", model__revision=first)
        return load(config).model.get_input_embeddings().weight.detach().float()


def test_an_older_commit_is_loaded_after_a_new_upload(on_gpu, small_qwen, small_llama, tmp_path):
    loaded = on_gpu(embedding_at_the_first_commit, small_qwen, small_llama, tmp_path)
    stored = load_file(small_qwen / "model.safetensors")["model.embed_tokens.weight"]
    torch.testing.assert_close(loaded, stored.float(), atol=1e-3, rtol=1e-3)
