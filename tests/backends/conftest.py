import pytest

import art_unsloth as au
from art_unsloth.backends.memory import Budget
from art_unsloth.backends.portable.backend import PortableBackend
from art_unsloth.rollout.chat import ChatFormat


@pytest.fixture
def portable(tmp_path):
    """Builds a model's settings and backend: float32, with 12 rollouts a step."""

    def build(model, **changes):
        settings = {
            "model.name": str(model),
            "model.device": "cpu",
            "model.dtype": "float32",
            "model.load_in_4bit": False,
            "lora.r": 4,
            "lora.lora_alpha": 8,
            "grpo.num_generations": 4,
            "grpo.per_device_train_batch_size": 3,
            "grpo.gradient_accumulation_steps": 4,
            "grpo.max_completion_length": 16,
            "grpo.max_steps": 1,
            "grpo.max_grad_norm": 0,
        }
        settings |= {key.replace("__", "."): value for key, value in changes.items()}
        config = au.load_config({}, settings)
        chat, budget = ChatFormat.load(str(model)), Budget.unplanned(config, 64)
        return config, PortableBackend(config, chat, tmp_path, budget)

    return build
