"""The gradient of Unsloth's own kernels and loss, in float16, against the hand-derived one."""

import pytest
import torch

from art_unsloth.backends import adapter
from tests.plain_grpo import (
    OFF_POLICY,
    made_up_rollouts,
    plain_gradient,
    plain_logprobs,
    plain_sft_gradient,
    random_adapter,
    relative_error,
    second_gradient,
    take_steps,
    with_a_samplers_logprobs,
)
from tests.scripted import played_episodes
from tests.tiny_models import save_tiny_model
from tests.unsloth_backend.building import load, settings
from tests.unsloth_backend.conftest import SMALL

pytestmark = pytest.mark.slow

TOLERANCE = 0.005  # float16 rounding gives about 0.002


def take_step(config, rollouts, context_length=32, loss_scale=None, supervised=False):
    """From one random adapter, with another as the run's start.

    As in a real run, the context holds a rollout but not a packed pass of several.
    """
    from transformers import TrainerCallback

    backend = load(config, context_length)
    rollouts = rollouts or played_episodes(config.model.name, backend.sampler, size=2)
    model, gradient = backend.model, {}
    start, current = random_adapter(model, 1), random_adapter(model, 2)
    adapter.assign(model, start)
    trainer = (
        backend.make_supervised_trainer(config, rollouts, steps=1)
        if supervised
        else backend.make_trainer(config)
    )
    adapter.assign(model, current)
    if loss_scale:  # as on a GPU without bfloat16; Accelerate leaves it out on a CPU
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=loss_scale)
        trainer.accelerator.native_amp = True

    class Witness(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            gradient.update({n: w.grad.clone() for n, w in adapter.parameters(model).items()})

    trainer.add_callback(Witness())
    if supervised:
        logprob = trainer.mean_logprob(rollouts[1])
        take_steps(trainer)
    else:
        take_steps(trainer, rollouts)
    layer = model.model.model.layers[0]
    return {
        "gradient": gradient,
        "rollouts": rollouts,
        "logprob": supervised and logprob,
        "events": model.vllm_engine.events,
        "adapters": (current, start),
        "frozen": model.vllm_engine.network.weights,
        "kernels": {layer.mlp.forward.__name__, layer.self_attn.apply_qkv.__name__},
        "checkpointing": model.model.model.gradient_checkpointing,
    }


def stock_twin(step, config):
    from transformers import AutoModelForCausalLM

    twin = AutoModelForCausalLM.from_pretrained(config.model.name, dtype=torch.float32)
    twin.load_state_dict(step["frozen"], strict=False)  # a tied head is not among them
    return twin.requires_grad_(False)


def gradient_error(step, config, rollouts):
    wanted = plain_gradient(stock_twin(step, config), *step["adapters"], config, rollouts)
    error = relative_error(step["gradient"], wanted)
    print(f"relative error {error:.5f}")
    return error


@pytest.mark.parametrize(
    ("loss_type", "beta"), [("dapo", 0), ("dapo", 0.3), ("grpo", 0.3), ("dr_grpo", 0.3)]
)
def test_every_loss_in_4_bits(on_gpu, small_qwen, loss_type, beta):
    config = settings(small_qwen, grpo__loss_type=loss_type, grpo__beta=beta)
    rollouts = made_up_rollouts()
    assert gradient_error(on_gpu(take_step, config, rollouts), config, rollouts) < TOLERANCE


def test_llama_with_every_fused_kernel_and_offloaded_checkpoints(on_gpu, small_llama):
    config, rollouts = settings(small_llama), made_up_rollouts(size=2, seed=1)
    step = on_gpu(take_step, config, rollouts, context_length=512)
    assert step["kernels"] == {"apply_lora_mlp_swiglu", "apply_lora_qkv"}
    assert step["checkpointing"] == "unsloth"
    assert gradient_error(step, config, rollouts) < TOLERANCE

    rollouts[1].loss_mask = [1] * len(rollouts[1].loss_mask)
    assert gradient_error(step, config, rollouts) > 10 * TOLERANCE, "the comparison cannot fail"


def test_qwen3(on_gpu, tmp_path):
    config, rollouts = settings(save_tiny_model(tmp_path, "qwen3", **SMALL)), made_up_rollouts(1)
    config.grpo.gradient_accumulation_steps, config.grpo.per_device_train_batch_size = 1, 4
    assert gradient_error(on_gpu(take_step, config, rollouts), config, rollouts) < TOLERANCE


def test_16_bit_weights_with_a_scaled_loss_and_no_checkpoints(on_gpu, small_qwen):
    config = settings(
        small_qwen,
        model__load_in_4bit=False,
        model__gradient_checkpointing=False,
        lora__target_modules=["k_proj", "up_proj"],
        grpo__loss_type="grpo",
        grpo__num_iterations=2,
        grpo__save_steps=2,
    )
    rollouts = made_up_rollouts(seed=2)
    step = on_gpu(take_step, config, rollouts, loss_scale=256)
    assert not step["checkpointing"]
    assert gradient_error(step, config, rollouts) < TOLERANCE


def test_dropout_acts_and_is_the_same_when_a_layer_is_recomputed(on_gpu, small_qwen):
    rollouts = made_up_rollouts(groups=1, size=2)
    configs = [
        settings(small_qwen, lora__lora_dropout=0.3, model__gradient_checkpointing=recompute)
        for recompute in (False, True)
    ]
    kept, recomputed = (on_gpu(take_step, c, rollouts, context_length=512) for c in configs)
    assert relative_error(recomputed["gradient"], kept["gradient"]) < TOLERANCE
    assert 10 * TOLERANCE < gradient_error(kept, configs[0], rollouts) < 1


def test_episodes_played_over_several_turns_without_sleeping_between(on_gpu, small_qwen):
    config = settings(small_qwen)
    step = on_gpu(take_step, config, None, context_length=256)
    assert gradient_error(step, config, step["rollouts"]) < TOLERANCE
    assert step["events"] == ["generate", "sleep"]
    assert max(len(rollout.messages) for rollout in step["rollouts"]) >= 6


def test_supervised(on_gpu, small_qwen):
    config, transcripts = settings(small_qwen), made_up_rollouts(groups=2)
    step = on_gpu(take_step, config, transcripts, supervised=True)
    assert step["events"] == ["sleep"]
    twin, (weights, _) = stock_twin(step, config), step["adapters"]
    wanted = plain_sft_gradient(twin, weights, config, transcripts)
    assert relative_error(step["gradient"], wanted) < TOLERANCE
    logprob = plain_logprobs(twin, weights, 2, transcripts[1]).mean().item()
    assert step["logprob"] == pytest.approx(logprob, abs=0.02)


def take_two_steps(config, rollouts):
    backend = load(config, 32)
    *found, _ = second_gradient(backend, config, rollouts)
    return found, {"frozen": backend.model.vllm_engine.network.weights}


@pytest.mark.parametrize("changes", OFF_POLICY[:3])
def test_ratios_with_the_correction_for_vllm(on_gpu, small_qwen, changes):
    twice = {"grpo__num_iterations": 2, "grpo__max_steps": 2, "grpo__save_steps": 2}
    config = settings(
        small_qwen, grpo__vllm_importance_sampling_correction=True, **twice, **changes
    )
    rollouts = with_a_samplers_logprobs(made_up_rollouts(groups=1))
    config.grpo.gradient_accumulation_steps, config.grpo.per_device_train_batch_size = 1, 4
    (got, current, old), step = on_gpu(take_two_steps, config, rollouts)
    arguments = stock_twin(step, config), current, None, config, rollouts, old
    assert relative_error(got, plain_gradient(*arguments, corrects=True)) < 2 * TOLERANCE
    assert relative_error(got, plain_gradient(*arguments)) > 10 * TOLERANCE
