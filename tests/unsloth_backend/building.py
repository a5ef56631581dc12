"""Settings and a backend for the functions that run on the pretend GPU."""

import tempfile
from pathlib import Path

import art_unsloth as au
from art_unsloth.backends.choice import choose_backend, load_backend
from art_unsloth.rollout.chat import ChatFormat


def settings(model, **changes):
    """qwen-test with one step of 12 rollouts. `lora__r` stands for `lora.r`."""
    values = {
        "model.name": str(model),
        "grpo.num_generations": 4,
        "grpo.per_device_train_batch_size": 3,
        "grpo.gradient_accumulation_steps": 4,
        "grpo.max_completion_length": 16,
        "grpo.max_steps": 1,
        "grpo.warmup_steps": 0,
        "grpo.max_grad_norm": 0,
        "grpo.temperature": 0.8,
        "grpo.vllm_importance_sampling_correction": False,  # it takes one more forward pass
        "eval.max_completion_length": 16,
        "eval.retention": False,
        "wandb.mode": "disabled",
    }
    values |= {key.replace("__", "."): value for key, value in changes.items()}
    return au.load_config("qwen-test", values)


def load(config, context_length=64, budget=None):
    chat, scratch = ChatFormat.load(config.model.source), Path(tempfile.mkdtemp())
    return load_backend(choose_backend(config), config, chat, context_length, scratch, None, budget)
