"""A memory plan that is quick enough for every keystroke: no network, and no user's code."""

import functools

from art_unsloth.api import kind_of
from art_unsloth.backends.choice import Choice
from art_unsloth.backends.hardware import nvidia_gpus
from art_unsloth.config import Config
from art_unsloth.envs.tasks import BUILT_IN_TASKS
from art_unsloth.errors import InputError
from art_unsloth.model_files import is_at_hand, read_model_json
from art_unsloth.preflight.memory.estimates import plan_memory
from art_unsloth.preflight.memory.fit import plan_target
from art_unsloth.preflight.memory.plan import KNOWN_SHAPES, Load, Plan, Shape
from art_unsloth.testtime.run import as_training
from art_unsloth.testtime.run import prompt_room
from art_unsloth.training.job.context import estimated_prompt_tokens, evaluation_length


def quick_plan(config: Config, vram: float | None) -> Plan | None:
    """None if the model's config has not been downloaded, or cannot be planned."""
    if _gpu_gib() and config.model.device in ("auto", "cuda"):
        vram = vram or _gpu_gib()  # asking nvidia-smi on each edit would be slow
    shape, target = _shape(config.model.name), plan_target(config, Choice("torch", ""), vram)
    if not (shape and target):
        return None
    if kind_of(config) == "adapt":
        prompt = estimated_prompt_tokens([], None) + prompt_room(config)
        return plan_memory(as_training(config), Load(shape, target, prompt))
    built_in = None if config.data.database else BUILT_IN_TASKS.get(config.data.train_name)
    tasks = built_in.generate(3, config.data, held_out=False) if built_in else []
    prompt = estimated_prompt_tokens(tasks, None) + len(config.data.system_prompt or "") // 3
    transcript = prompt + config.grpo.max_completion_length if config.sft.data else 0
    size, longest = config.eval.size, prompt + evaluation_length(config)
    longest = min(longest, config.model.max_seq_length or longest) if size else 0
    load = Load(shape, target, prompt, transcript, evaluated=size, evaluation_tokens=longest)
    return plan_memory(config, load)


@functools.cache
def _gpu_gib() -> float:
    return next((gpu.memory_gib for gpu in nvidia_gpus()), 0.0)


def _shape(model: str) -> Shape | None:
    try:
        if model not in KNOWN_SHAPES and is_at_hand(model):
            return Shape.of(read_model_json(model, "config.json"))
    except (InputError, ValueError, OSError):  # a name that is still being typed
        return None
    return KNOWN_SHAPES.get(model)
