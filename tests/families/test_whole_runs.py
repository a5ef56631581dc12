"""Each family trains on episodes with tools, resumes, exports and serves."""

from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import art_unsloth as au
from art_unsloth.backends.decoding import StepwiseSampler
from art_unsloth.deploy.serve.portable_engine import PortableEngine
from art_unsloth.preflight.memory.plan import Shape
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.types import Sample
from tests.deploy.export_runs import gap, load
from tests.deploy.serving import front, served_from
from tests.families.replies import REPLIES, lookup, sampled, thinking_of
from tests.runs_on_disk import letters, short_run, step_rows


@pytest.mark.parametrize("family", REPLIES)
def test_a_family_trains_resumes_exports_and_serves(tiny, family, tmp_path, monkeypatch):
    chat = ChatFormat.load(str(model := tiny(family)), thinking_of(family))

    def sample(sampler, requests, sampling, real=StepwiseSampler.sample):
        """A random model never calls a tool, so its first reply is written for it."""
        if requests[0].rollout and not requests[0].rollout.completion:
            ids = sampled(chat, REPLIES[family][0])
            return [Sample(ids, [0.0] * len(ids), "stop") for _ in requests]
        for request in requests:
            object.__setattr__(request, "max_tokens", min(8, request.max_tokens))
        return real(sampler, requests, sampling)

    def train(steps, **where):
        config = short_run(
            model,
            model__thinking=thinking_of(family),
            grpo__num_generations=2,
            grpo__per_device_train_batch_size=2,
            grpo__max_completion_length=400,
            grpo__max_steps=steps,
            health__audit=False,
            eval__size=0,
        )
        rewards = [letters, au.group_reward(lambda _: [0, 1], name="place")]
        return au.train(config, tasks=["Go."], tools=[lookup], rewards=rewards, **where)

    monkeypatch.setattr(StepwiseSampler, "sample", sample)
    first = load_file(train(1, output_dir=tmp_path / "run").adapter / "adapter_model.safetensors")
    run = train(2, resume=tmp_path / "run")
    assert all(row["tools/calls"] == 1 and row["grad_norm"] for row in step_rows(run.folder))
    last = load_file(run.adapter / "adapter_model.safetensors")
    assert not any(first[name].equal(last[name]) for name in last if "up_proj.lora_B" in name)
    assert not any("tower" in name for name in last)

    au.export(run.folder, "merged", tmp_path / "merged", dtype="float32")
    merged = load(tmp_path / "merged")
    assert gap(merged, load(model, run.adapter)) < 1e-3 < gap(merged, load(model))
    question = [{"role": "user", "content": "Hi."}]
    prompt = chat.prompt_ids(question)
    assert ChatFormat.load(str(tmp_path / "merged")).prompt_ids(question) == prompt

    served = served_from(run.folder, 2000)
    with closing(PortableEngine(served)) as engine, front(served, engine) as client:
        reply = client.chat.completions.create(
            model="", messages=question, max_tokens=1, temperature=0, logprobs=True, top_logprobs=1
        )
    wanted = merged(torch.tensor([prompt])).logits[0, -1].log_softmax(-1).max().item()
    assert reply.choices[0].logprobs.content[0].logprob == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("family", ["qwen3", "smollm3", "qwen3_5", "gemma3", "gemma4"])
def test_the_plan_counts_a_familys_parameters(family):
    """At the full sizes that Transformers has as its defaults."""
    config = AutoConfig.for_model(family)
    with torch.device("meta"):
        counted = AutoModelForCausalLM.from_config(config).num_parameters()
    shape = Shape.of(config.to_dict())
    assert shape.linear_parameters + shape.embedding_parameters == pytest.approx(counted, rel=0.03)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gemma4"])
def test_a_family_that_also_sees_is_kept_from_unsloth(tiny, family):
    config = short_run(tiny(family), model__device="auto", model__dtype="auto")
    assert (
        au.check(config, tasks=["Go."], rewards=[letters], vram=8).facts["memory"]["backend"]
        == "torch"
    )
    config.model.backend = "unsloth"
    [problem] = au.check(config, tasks=["Go."], rewards=[letters], vram=8).problems
    assert problem.key == "model.backend" and family in problem.cause
