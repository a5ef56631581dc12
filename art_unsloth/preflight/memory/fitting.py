"""The smallest changes that make a run fit, first those that leave its learning as it is."""

import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from art_unsloth.config import Config
from art_unsloth.preflight.memory.estimates import plan_memory
from art_unsloth.preflight.memory.plan import Load, Plan
from art_unsloth.preflight.memory.shapes import KNOWN_SHAPES

Change = dict[str, Any]

_LEAST_RANK = 8
_LEAST_COMPLETION = 64
_HALVINGS = 3


@dataclass(frozen=True)
class Proposal:
    changes: Change
    changes_learning: list[str]  # those of its keys that do
    plan: Plan

    @property
    def options(self) -> str:
        values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in self.changes.items()}
        return " ".join(f"--set {key}={value}" for key, value in values.items())

    def __str__(self) -> str:
        effect = "It learns the same."
        if self.changes_learning:
            effect = f"This changes what it learns: {', '.join(self.changes_learning)}."
        return f"With {self.options}, {self.plan.headline}. {effect}"


def propose(config: Config, load: Load) -> Proposal | None:
    """None if not even a smaller known model would fit."""
    if found := _best(config, load):
        return found
    size = load.shape.linear_parameters
    for name, shape in sorted(KNOWN_SHAPES.items(), key=lambda pair: -pair[1].linear_parameters):
        if shape.linear_parameters < size and (found := _best(config, replace(load, shape=shape))):
            learning = ["model.name", *found.changes_learning]
            return Proposal({"model.name": name, **found.changes}, learning, found.plan)
    return None


def _best(config: Config, load: Load) -> Proposal | None:
    """Rather tight than learning something else, and rather comfortable than a change fewer."""
    for costly in _combinations(_costly_steps(config)):
        plans = (
            Proposal(
                free | costly, list(costly), plan_memory(_changed(config, free | costly), load)
            )
            for free in _combinations(_free_steps(config, load))
        )
        if possible := [each for each in plans if each.plan.verdict != "does not fit"]:
            return min(possible, key=lambda each: each.plan.verdict != "fits")
    return None


def _combinations(ladders: list[list[Change]]) -> Iterator[Change]:
    """At most one step of each ladder: fewer first, then lower ones, then earlier ladders."""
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


def _changed(config: Config, changes: Change) -> Config:
    sections: dict[str, Any] = {}
    for key, value in changes.items():
        section, _, name = key.partition(".")
        before = sections.get(section, getattr(config, section))
        sections[section] = before.model_copy(update={name: value})
    return config.model_copy(update=sections)
