"""Whether a job fits its device, and the smallest changes that would make it fit."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from art_unsloth.backends.choice import Choice
from art_unsloth.backends.hardware import nvidia_gpus, ram_gib, runs_on_cpu
from art_unsloth.config import Config
from art_unsloth.errors import Problem
from art_unsloth.model_files import is_at_hand
from art_unsloth.preflight.memory.estimates import changed, plan_memory, plan_server
from art_unsloth.preflight.memory.plan import KNOWN_SHAPES, Load, Plan, Shape, Target
from art_unsloth.training.job.inputs import Inputs

Change = dict[str, Any]

_LEAST_RANK = 8
_LEAST_COMPLETION = 64
_HALVINGS = 3


def plan_target(config: Config, choice: Choice | None, vram: float | None) -> Target | None:
    """The device to plan for, or None for an accelerator whose memory is not known."""
    if vram:
        return Target("torch" if config.model.backend == "torch" else "unsloth", "VRAM", vram)
    if choice is None or config.model.device in ("mps", "xpu"):
        return None
    gpus = nvidia_gpus() if config.model.device != "cpu" else []
    if gpus:
        return Target(choice.backend, "VRAM", gpus[0].memory_gib or ram_gib())
    return Target("torch", "RAM", ram_gib()) if runs_on_cpu(config.model.device) else None


def is_planned_unseen(inputs: Inputs, vram: float | None, force: bool) -> bool:
    """Whether to skip the download of a known model: for --vram, or if it could never fit here."""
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
        facts["fit"] = proposal.as_dict()
    if plan.verdict == "tight":
        note = "Memory is tight."
        if not fit:
            note += " `check --fit` suggests settings that need less."
        elif "fit" not in facts:
            note += " Every setting that needs less would change what the model learns."
        inputs.notes.append(note)
    elif force:
        inputs.notes.append(f"The run is forced, although {plan.headline}.")
    else:
        advice = str(proposal) if proposal else "None of the presets' models would fit either."
        key = [*proposal.changes_learning, *proposal.changes][0] if proposal else "model.name"
        fix = f"{advice} `train --force` starts it anyway."
        inputs.problems.append(Problem(f"The run does not fit: {plan.headline}.", fix, key))


def _report_server_plan(load: Load, inputs: Inputs, facts: dict[str, Any], force: bool) -> None:
    """Plan the memory of the GPU on which the run starts its own vLLM server."""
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
        "or lower grpo.max_completion_length. `train --force` starts it anyway."
    )
    cause = f"The vLLM server does not fit GPU {index}: {plan.headline}."
    inputs.problems.append(Problem(cause, fix, "grpo.vllm_server_gpu"))


@dataclass(frozen=True)
class Proposal:
    changes: Change
    changes_learning: list[str]  # the keys among them that change what the model learns
    plan: Plan

    @property
    def options(self) -> str:
        values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in self.changes.items()}
        return " ".join(f"--set {key}={value}" for key, value in values.items())

    def as_dict(self) -> dict[str, Any]:
        learning = self.changes_learning
        return {"changes": self.changes, "changes_learning": learning, "advice": str(self)}

    def __str__(self) -> str:
        effect = "That does not change what the model learns."
        if self.changes_learning:
            effect = f"This changes what the model learns: {', '.join(self.changes_learning)}."
        return f"With {self.options}, {self.plan.headline}. {effect}"


def propose(config: Config, load: Load) -> Proposal | None:
    """The changes that make the run fit, or None if not even a smaller known model would."""
    if found := _best(config, load):
        return found
    size = load.shape.linear_parameters
    for name, shape in sorted(KNOWN_SHAPES.items(), key=lambda pair: -pair[1].linear_parameters):
        is_alike = ("Qwen3" in name) <= ("Qwen3" in config.model.name)  # it would begin to think
        if (
            is_alike
            and shape.linear_parameters < size
            and (found := _best(config, replace(load, shape=shape)))
        ):
            learning = ["model.name", *found.changes_learning]
            return Proposal({"model.name": name, **found.changes}, learning, found.plan)
    return None


def _best(config: Config, load: Load) -> Proposal | None:
    """Prefers changes that do not affect learning, and then a roomy fit to a tight one."""
    for costly in _combinations(_costly_steps(config)):
        options = [free | costly for free in _combinations(_free_steps(config, load))]
        plans = [Proposal(x, list(costly), plan_memory(changed(config, x), load)) for x in options]
        if possible := [each for each in plans if each.plan.verdict != "does not fit"]:
            return min(possible, key=lambda each: each.plan.verdict != "fits")
    return None


def _combinations(ladders: list[list[Change]]) -> Iterator[Change]:
    """Take at most one change from each list. Fewer changes come first, and then milder ones."""
    picks = itertools.product(*(range(len(ladder) + 1) for ladder in ladders))
    for pick in sorted(picks, key=lambda p: (sum(map(bool, p)), sum(p), p[::-1])):
        steps = (ladder[n - 1] for ladder, n in zip(ladders, pick, strict=True) if n)
        yield {key: value for step in steps for key, value in step.items()}


def _free_steps(config: Config, load: Load) -> list[list[Change]]:
    """The plan itself sizes GRPO's backward passes, and checkpoints when it has to."""
    batch = config.sft.per_device_train_batch_size
    total = batch * config.sft.gradient_accumulation_steps
    smaller_batches = [
        {"sft.per_device_train_batch_size": n, "sft.gradient_accumulation_steps": total // n}
        for n in range(min(batch - 1, 16), 0, -1)
        if batch % n == 0
    ]
    needed = max(load.prompt_tokens + config.grpo.max_completion_length, load.transcript_tokens)
    shares_the_gpu = load.target.backend == "unsloth" and config.colocates_vllm
    shares = (0.7, 0.8, 0.6, 0.85, 0.5, 0.9) if shares_the_gpu else ()
    return [
        smaller_batches if load.transcript_tokens else [],
        [{"model.gradient_checkpointing": True}] * (not config.model.gradient_checkpointing),
        [{"model.gpu_memory_utilization": share} for share in shares],
        [{"model.max_seq_length": None}] * (needed < (config.model.max_seq_length or 0)),
    ]


def _costly_steps(config: Config) -> list[list[Change]]:
    def halved(value: int, least: int) -> list[int]:
        return [n for times in range(1, _HALVINGS + 1) if (n := value >> times) >= least]

    lora, completion = config.lora, config.grpo.max_completion_length
    ranks = halved(lora.r, _LEAST_RANK) if not config.model.adapter else []
    return [
        [{"model.load_in_4bit": True}] * (not config.model.load_in_4bit),
        [{"lora.r": r, "lora.lora_alpha": max(1, lora.lora_alpha * r // lora.r)} for r in ranks],
        [{"grpo.max_completion_length": n} for n in halved(completion, _LEAST_COMPLETION)],
    ]
