"""What the memory plan needs to know about a job, and what it adds to the check."""

from collections.abc import Sequence
from dataclasses import replace

from art_unsloth.backends.choice import Choice
from art_unsloth.backends.hardware import nvidia_cards, ram_gib, runs_on_cpu
from art_unsloth.config import Config
from art_unsloth.envs.live import EnvSpec
from art_unsloth.errors import Problem
from art_unsloth.memory_plan.estimates import plan_server
from art_unsloth.memory_plan.fitting import propose
from art_unsloth.memory_plan.plan import Load, Plan, Target
from art_unsloth.training.job import Report
from art_unsloth.types import Task

_CHARACTERS_A_TOKEN = 3  # few, to be on the safe side
_TEMPLATE_TOKENS = 64
_TOKENS_A_TOOL = 100
_UNKNOWN_PROMPT_TOKENS = 256


def plan_target(config: Config, choice: Choice | None, vram: float | None) -> Target | None:
    """None for an accelerator whose memory is not known."""
    if vram:
        return Target("torch" if config.model.backend == "torch" else "unsloth", "VRAM", vram)
    if choice is None or config.model.device in ("mps", "xpu"):
        return None
    cards = nvidia_cards() if config.model.device != "cpu" else []
    if cards:
        return Target(choice.backend, "VRAM", cards[0].memory_gib or ram_gib())
    return Target("torch", "RAM", ram_gib()) if runs_on_cpu(config.model.device) else None


def estimated_prompt_tokens(tasks: Sequence[Task], env: EnvSpec | None) -> int:
    """For when the tokenizer is not at hand."""
    longest = max((sum(len(m["content"]) for m in task.prompt) for task in tasks), default=0)
    tools = _TOKENS_A_TOOL * len(env.tools) if env else 0
    return (longest // _CHARACTERS_A_TOKEN or _UNKNOWN_PROMPT_TOKENS) + _TEMPLATE_TOKENS + tools


def report_plan(
    plan: Plan, config: Config, load: Load, report: Report, fit: bool, force: bool
) -> None:
    report.facts["memory"] = plan.as_dict()
    if plan.verdict == "fits":
        return
    proposal = propose(config, load) if fit or plan.verdict != "tight" else None
    if proposal and proposal.changes:
        report.facts["fit"] = {
            "changes": proposal.changes,
            "changes_learning": proposal.changes_learning,
            "advice": str(proposal),
        }
    if plan.verdict == "tight":
        note = "Memory is tight."
        if not fit:
            note += " `check --fit` looks for room."
        elif "fit" not in report.facts:
            note += " No change that keeps the learning makes more room."
        report.notes.append(note)
    elif force:
        report.notes.append(f"The run is forced, although {plan.headline}.")
    else:
        advice = str(proposal) if proposal else "No model that is known would fit."
        key = (
            next(iter([*proposal.changes_learning, *proposal.changes]))
            if proposal
            else "model.name"
        )
        fix = f"{advice} `train --force` tries it as it is."
        report.problems.append(Problem(f"The run does not fit: {plan.headline}.", fix, key))


def report_server_plan(config: Config, load: Load, report: Report, force: bool) -> None:
    """For the card on which the run starts its own server."""
    cards, index = nvidia_cards(), config.grpo.vllm_server_gpu
    if index >= len(cards) or not cards[index].memory_gib:
        return
    card = Target(load.target.backend, "VRAM", cards[index].memory_gib)
    plan = plan_server(config, replace(load, target=card))
    report.facts["server_memory"] = plan.as_dict()
    if plan.verdict != "does not fit" or force:
        report.notes.append(f"The vLLM server starts on card {index}, where {plan.headline}.")
        return
    fix = (
        "Choose a larger card, set model.load_in_4bit to true, raise model.gpu_memory_utilization "
        "or lower grpo.max_completion_length. `train --force` tries it as it is."
    )
    cause = f"The vLLM server does not fit card {index}: {plan.headline}."
    report.problems.append(Problem(cause, fix, "grpo.vllm_server_gpu"))
