"""The portable backend's gradient against the hand-derived one."""

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit
from transformers import AutoModelForCausalLM

from art_unsloth.backends import adapter
from art_unsloth.backends.portable import tree
from tests.agents.playing import play_agent, say
from tests.plain_grpo import (
    OFF_POLICY,
    made_up_rollouts,
    plain_gradient,
    plain_sft_gradient,
    random_adapter,
    relative_error,
    second_gradient,
    take_steps,
    with_a_samplers_logprobs,
)
from tests.scripted import played_episodes
from tests.tiny_models import save_tiny_model

PATHS = {"tuned": "auto", "plain": "sdpa"}


def stock_twin(config, backend):
    """A stock float32 model with the backend's own frozen weights, dequantised if need be."""
    model = AutoModelForCausalLM.from_pretrained(config.model.name, dtype=torch.float32)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            weight = backend.model.base_model.model.get_submodule(name).weight
            if state := getattr(weight, "quant_state", None):
                module.weight.data = dequantize_4bit(weight.data, state).float()
    return model.requires_grad_(False)


def gradient_error(config, backend, rollouts, trained=None, corrects=False):
    model, got = backend.model, {}
    start, current = random_adapter(model, 1), random_adapter(model, 2)
    adapter.assign(model, start)
    trainer = backend.make_trainer(config)
    adapter.assign(model, current)
    for name, weight in adapter.parameters(model).items():
        weight.register_post_accumulate_grad_hook(lambda w, n=name: got.update({n: w.grad.clone()}))
    twin = stock_twin(config, backend)
    take_steps(trainer, rollouts)
    return relative_error(
        got, plain_gradient(twin, current, start, config, trained or rollouts, corrects=corrects)
    )


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("in_4bit", [False, True])
@pytest.mark.parametrize("beta", [0, 0.3])
@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo"])
def test_every_loss(portable, tiny_qwen, loss_type, beta, in_4bit, path):
    config, backend = portable(
        tiny_qwen,
        grpo__loss_type=loss_type,
        grpo__beta=beta,
        grpo__temperature=0.8,
        model__load_in_4bit=in_4bit,
        model__attn_implementation=PATHS[path],
    )
    assert gradient_error(config, backend, made_up_rollouts()) < 1e-4


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"model__gradient_checkpointing": True},
        {"lora__target_modules": ["k_proj", "up_proj"]},
        {"grpo__num_iterations": 2, "grpo__save_steps": 2},
    ],
)
def test_llama_with_other_settings(portable, tiny_llama, path, changes):
    config, backend = portable(tiny_llama, model__attn_implementation=PATHS[path], **changes)
    assert gradient_error(config, backend, made_up_rollouts(seed=1)) < 1e-4


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("in_4bit", [False, True])
def test_bfloat16_after_an_eval_mode_pass(portable, tiny_qwen, path, in_4bit):
    """Such a pass makes bitsandbytes repack its weights, unless it is told not to."""
    config, backend = portable(
        tiny_qwen,
        model__dtype="bfloat16",
        model__load_in_4bit=in_4bit,
        model__attn_implementation=PATHS[path],
    )
    with torch.no_grad():
        backend.model.eval()(torch.tensor([[1, 2, 3]]))
    assert gradient_error(config, backend, made_up_rollouts()) < 0.06
    assert {w.dtype for w in adapter.parameters(backend.model).values()} == {torch.float32}


def test_logits_in_chunks(portable, tiny_qwen, monkeypatch):
    monkeypatch.setattr(tree, "LOGITS_PER_CHUNK", 1000)
    assert gradient_error(*portable(tiny_qwen), made_up_rollouts()) < 1e-4


def test_truncated_rollouts_are_left_out_when_asked(portable, tiny_qwen):
    rollouts = made_up_rollouts()
    rollouts[0].stop_reason = "token_limit"
    built = portable(tiny_qwen, grpo__mask_truncated_completions=True)
    assert gradient_error(*built, rollouts, trained=rollouts[1:]) < 1e-4


def test_the_comparison_can_fail(portable, tiny_qwen):
    unmasked = made_up_rollouts()
    unmasked[1].loss_mask = [1] * len(unmasked[1].loss_mask)
    assert gradient_error(*portable(tiny_qwen), made_up_rollouts(), trained=unmasked) > 0.05


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo"])
@pytest.mark.parametrize("family", ["tiny_qwen", "tiny_llama"])
def test_episodes_played_over_several_turns(portable, family, loss_type, path, request):
    folder = request.getfixturevalue(family)
    config, backend = portable(
        folder,
        model__attn_implementation=PATHS[path],
        grpo__loss_type=loss_type,
        grpo__gradient_accumulation_steps=2,
        grpo__per_device_train_batch_size=2,
    )
    assert gradient_error(config, backend, played_episodes(folder, backend.sampler)) < 1e-4


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("in_4bit", [False, True])
def test_supervised(portable, tiny_qwen, path, in_4bit):
    config, backend = portable(
        tiny_qwen, model__attn_implementation=PATHS[path], model__load_in_4bit=in_4bit
    )
    transcripts, got = made_up_rollouts(groups=2), {}
    adapter.assign(backend.model, weights := random_adapter(backend.model, 2))
    trainer = backend.make_supervised_trainer(config, transcripts, steps=1)
    for name, weight in adapter.parameters(backend.model).items():
        weight.register_post_accumulate_grad_hook(lambda w, n=name: got.update({n: w.grad.clone()}))
    take_steps(trainer)
    wanted = plain_sft_gradient(stock_twin(config, backend), weights, config, transcripts)
    assert relative_error(got, wanted) < 1e-4


def test_spelled_out_attention(portable, tiny_llama):
    config, backend = portable(
        tiny_llama, grpo__per_device_train_batch_size=12, grpo__gradient_accumulation_steps=1
    )
    backend.sampler._decoder.spells_out_attention = True
    rollouts = made_up_rollouts()
    rollouts[3] = rollouts[2]  # a transcript with no node of its own
    assert gradient_error(config, backend, rollouts) < 1e-4


@pytest.mark.parametrize(("changes", "passes"), [({}, 2), ({"grpo__beta": 0.1}, 6)])
def test_no_pass_is_taken_that_cannot_teach(portable, tiny_qwen, changes, passes, monkeypatch):
    """Of three groups one is dead. A KL term needs it too, and a reference pass for each."""
    sizes = {"grpo__per_device_train_batch_size": 12, "grpo__gradient_accumulation_steps": 1}
    config, backend = portable(tiny_qwen, **sizes, **changes)
    decoder, seen = backend.sampler._decoder, []
    forward = decoder.forward
    monkeypatch.setattr(decoder, "forward", lambda *a, **k: seen.append(a) or forward(*a, **k))
    take_steps(backend.make_trainer(config), made_up_rollouts())
    assert len(seen) == passes


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo"])
def test_an_agent_that_summarises_weighs_no_more_for_its_segments(portable, tiny_qwen, loss_type):
    def summarising(task, client):
        notes = task.question
        for _ in range(3):
            notes = say(client, notes, max_tokens=2 + len(notes) % 4)
            if len(notes.encode()) % 3 == 0:
                break

    sizes = {"grpo__gradient_accumulation_steps": 2, "grpo__per_device_train_batch_size": 2}
    config, backend = portable(tiny_qwen, grpo__loss_type=loss_type, grpo__beta=0.3, **sizes)
    with backend.sampler.session():
        group = play_agent(tiny_qwen, summarising, backend.sampler, size=4)
    assert len({len(rollout.segments) for rollout in group}) > 1
    for index, rollout in enumerate(group):
        rollout.advantage = index - 0.7
    assert gradient_error(config, backend, group) < 1e-4


@pytest.mark.parametrize("changes", OFF_POLICY)
def test_ratios_and_their_clipping(portable, tiny_qwen, changes):
    twice = {"grpo__num_iterations": 2, "grpo__max_steps": 2, "grpo__save_steps": 2}
    (config, backend), rollouts = portable(tiny_qwen, **twice, **changes), made_up_rollouts()
    got, current, old, _ = second_gradient(backend, config, rollouts)
    arguments = stock_twin(config, backend), current, None, config, rollouts
    assert relative_error(got, plain_gradient(*arguments, old)) < 1e-4
    assert relative_error(got, plain_gradient(*arguments)) > 0.05


@pytest.mark.parametrize(("temperature", "corrects"), [(1, True), (0.8, False)])
def test_a_servers_logprobs_are_corrected_for(portable, tiny_qwen, temperature, corrects):
    config, backend = portable(tiny_qwen, grpo__vllm_mode="server", grpo__temperature=temperature)
    rollouts = with_a_samplers_logprobs(made_up_rollouts())
    assert gradient_error(config, backend, rollouts, corrects=corrects) < 1e-4
    with (trainer := backend.make_trainer(config)).running():
        assert (
            0 < trainer.update([rollouts]).get("importance_sampling/clipped", 0) < 1
        ) == corrects


def test_qwen3_shares_its_prompts(portable, tmp_path):
    config, backend = portable(model := save_tiny_model(tmp_path / "model", "qwen3"))
    assert backend.shares_prompts
    assert gradient_error(config, backend, played_episodes(model, backend.sampler)) < 1e-4
