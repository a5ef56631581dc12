"""What the memory plan needs to know about a job, and what it adds to the check."""

from dataclasses import replace
from typing import Any

from art_unsloth.backends.choice import Choice
from art_unsloth.backends.hardware import nvidia_gpus, ram_gib, runs_on_cpu
from art_unsloth.config import Config
from art_unsloth.errors import Problem
from art_unsloth.model_files import is_at_hand
from art_unsloth.preflight.memory.estimates import plan_memory, plan_server
from art_unsloth.preflight.memory.fitting import propose
from art_unsloth.preflight.memory.plan import Load, Plan, Target
from art_unsloth.preflight.memory.shapes import KNOWN_SHAPES, Shape
from art_unsloth.training.job.inputs import Inputs


def plan_target(config: Config, choice: Choice | None, vram: float | None) -> Target | None:
    """None for an accelerator whose memory is not known."""
    if vram:
        return Target("torch" if config.model.backend == "torch" else "unsloth", "VRAM", vram)
    if choice is None or config.model.device in ("mps", "xpu"):
        return None
    gpus = nvidia_gpus() if config.model.device != "cpu" else []
    if gpus:
        return Target(choice.backend, "VRAM", gpus[0].memory_gib or ram_gib())
    return Target("torch", "RAM", ram_gib()) if runs_on_cpu(config.model.device) else None


def is_planned_unseen(inputs: Inputs, vram: float | None, force: bool) -> bool:
    """A known model is not fetched for another machine, nor if it could never fit this one."""
    config = inputs.config
    if not (shape := KNOWN_SHAPES.get(config.model.name)) or is_at_hand(config.model.name):
        return False
    if vram or force:
        return bool(vram)
    target = plan_target(config, inputs.choice, None)
    load = target and Load(shape, target, prompt_tokens=1, has_grpo=False)
    return bool(load and plan_memory(config, load).verdict == "does not fit")


def plan_run(
    inputs: Inputs, facts: dict[str, Any], vram: float | None, fit: bool, force: bool
) -> Plan | None:
    """Adds the plan to `facts`, and a note or a problem to `inputs` if memory is short."""
    if inputs.invalid & {"model", "model.name"}:  # the default that stands in is not the user's
        return None
    config, architecture = inputs.config, inputs.architecture
    shape = (architecture and Shape.of(architecture.config)) or KNOWN_SHAPES.get(config.model.name)
    if not (shape and (target := plan_target(config, inputs.choice, vram))):
        if architecture and (inputs.choice or vram):
            inputs.notes.append("There is no memory plan for this kind of model or device.")
        return None
    load = Load(
        shape,
        target,
        inputs.prompt_tokens,
        inputs.transcript_tokens,
        inputs.kind != "sft",
        max([len(inputs.eval_tasks), *(len(each.tasks) for each in inputs.also)]),
        min(inputs.mean_prompt_tokens, inputs.prompt_tokens),
        inputs.evaluation_tokens,
    )
    _report_plan(plan := plan_memory(config, load), load, inputs, facts, fit, force)
    if config.grpo.uses_server and not (config.grpo.vllm_server_base_url or vram):
        _report_server_plan(load, inputs, facts, force)
    return plan


def _report_plan(
    plan: Plan, load: Load, inputs: Inputs, facts: dict[str, Any], fit: bool, force: bool
) -> None:
    config = inputs.config
    facts["memory"] = plan.as_dict()
    if plan.verdict == "fits":
        return
    proposal = propose(config, load) if fit or plan.verdict != "tight" else None
    if proposal and proposal.changes:
        facts["fit"] = {
            "changes": proposal.changes,
            "changes_learning": proposal.changes_learning,
            "advice": str(proposal),
        }
    if plan.verdict == "tight":
        note = "Memory is tight."
        if not fit:
            note += " `check --fit` looks for room."
        elif "fit" not in facts:
            note += " No change that keeps the learning makes more room."
        inputs.notes.append(note)
    elif force:
        inputs.notes.append(f"The run is forced, although {plan.headline}.")
    else:
        advice = str(proposal) if proposal else "No model that is known would fit."
        key = (
            next(iter([*proposal.changes_learning, *proposal.changes]))
            if proposal
            else "model.name"
        )
        fix = f"{advice} `train --force` tries it as it is."
        inputs.problems.append(Problem(f"The run does not fit: {plan.headline}.", fix, key))


def _report_server_plan(load: Load, inputs: Inputs, facts: dict[str, Any], force: bool) -> None:
    """For the GPU on which the run starts its own server."""
    config = inputs.config
    gpus, index = nvidia_gpus(), config.grpo.vllm_server_gpu
    if index >= len(gpus) or not gpus[index].memory_gib:
        return
    gpu = Target(load.target.backend, "VRAM", gpus[index].memory_gib)
    plan = plan_server(config, replace(load, target=gpu))
    facts["server_memory"] = plan.as_dict()
    if plan.verdict != "does not fit" or force:
        inputs.notes.append(f"The vLLM server starts on GPU {index}, where {plan.headline}.")
        return
    fix = (
        "Choose a larger GPU, set model.load_in_4bit to true, raise model.gpu_memory_utilization "
        "or lower grpo.max_completion_length. `train --force` tries it as it is."
    )
    cause = f"The vLLM server does not fit GPU {index}: {plan.headline}."
    inputs.problems.append(Problem(cause, fix, "grpo.vllm_server_gpu"))
