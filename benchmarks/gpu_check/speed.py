"""Tokens a second and peak VRAM of one trainer, on a whole model with random weights.

Such a model hardly ever ends a reply, so every trainer samples the same number of tokens.
"""

import json
import statistics
from unittest import mock

import art_unsloth as au
from art_unsloth.backends.guard import guard_sampler
from art_unsloth.backends.hardware import GIB
from benchmarks import sides
from benchmarks.gpu_check.parts import MODELS
from benchmarks.gpu_check.weights import folder_of

_CUDA_CONTEXT_GIB = 0.5  # which torch does not count, and a shared GPU does not show


def measure(place, model, side, backend, sampler):
    size, tokens, warm_up, timed = (2, 2, 1, 1) if place.is_rehearsal else (8, 64, 2, 2)
    settings = {
        "model.name": str(folder_of(place, model, is_whole=True)),
        "model.backend": backend,
        "model.device": place.device(backend, needs_triton=side == "trl-qlora"),
        "model.sampler": sampler,
        "data.train": place.tasks(),
        "data.system_prompt": ".",
        "grpo.num_generations": size,
        "grpo.per_device_train_batch_size": size,
        "grpo.gradient_accumulation_steps": 1 if place.is_rehearsal else 8,
        "grpo.max_completion_length": tokens,
        "grpo.max_steps": warm_up + timed,
        "grpo.learning_rate": 1e-8,
        "grpo.warmup_steps": 0,
        "health.audit": False,
    }
    config = au.load_config(MODELS[model][0], sides.QUIET | settings)
    reward, scored, guard = sides.reward_of(all_alive=True), [], {}

    def correct(completions, prompts, answer, **_):
        scored.extend(completions)  # TRL scores a step at once, and art-unsloth a group
        if len(scored) == warm_up * config.grpo.rollouts_per_step:
            place.take_the_machine()
        return reward(completions, prompts, answer)

    def noting_the_guard(*arguments):
        result = guard_sampler(*arguments)
        guard.update(guard_gap=result.gap, guard_limit=result.tolerance)
        return result

    folder = place.own_folder / "run"
    with mock.patch("art_unsloth.backends.guard.guard_sampler", noting_the_guard):
        rows, gpu_gib = sides.take_steps(side, config, correct, folder)
    mean = {key: statistics.fmean(row[key] for row in rows[warm_up:]) for key in rows[0]}
    sampled = mean["tokens"] * config.grpo.rollouts_per_step
    figures = {
        "sampled_tokens_a_second": sampled / mean["sampling"],
        "trained_tokens_a_second": sampled / (mean["step"] - mean["sampling"]),
        "step_seconds": mean["step"],
        **_memory(place, gpu_gib if sampler == "vllm" else None),
    }
    plan = json.loads((folder / "run.json").read_text())["memory_plan"] if side == "ours" else None
    figures |= {"planned_gib": plan["peak_gib"], **guard} if plan else {}
    summary = ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
    return {"summary": summary, **figures, "steps": rows, "plan": plan}


def _memory(place, whole_gpu_gib):
    """vLLM maps memory that torch does not count, so it runs alone and the GPU is measured."""
    import torch

    if place.is_rehearsal:
        return {}
    if whole_gpu_gib:
        return {"peak_gib": whole_gpu_gib}
    reserved = torch.cuda.max_memory_reserved() / GIB
    return {
        "allocated_gib": torch.cuda.max_memory_allocated() / GIB,
        "reserved_gib": reserved,
        "peak_gib_with_an_assumed_context": reserved + _CUDA_CONTEXT_GIB,
    }
