"""A plan: what a run holds while it samples and while it updates, beside what there is."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from art_unsloth.backends.budget import Budget
from art_unsloth.backends.hardware import GIB
from art_unsloth.preflight.memory.shapes import Shape

TIGHT_FROM = 0.85  # the plan may be 15% short

Verdict = Literal["fits", "tight", "does not fit"]


@dataclass(frozen=True)
class Target:
    backend: Literal["unsloth", "torch"]
    memory: Literal["VRAM", "RAM"]
    capacity_gib: float


@dataclass(frozen=True)
class Load:
    """The part of the question that the settings alone do not give."""

    shape: Shape
    target: Target
    prompt_tokens: int  # of the longest
    transcript_tokens: int = 0  # of the longest, if there is supervised training
    has_grpo: bool = True
    evaluated: int = 0  # held-out tasks
    mean_prompt_tokens: int = 0  # if it is known
    evaluation_tokens: int = 0  # of the longest evaluated episode, with its prompt


@dataclass(frozen=True)
class Item:
    name: str
    bytes: float
    phase: Literal["always", "sampling", "update"] = "always"


@dataclass(frozen=True)
class Plan:
    target: Target
    items: list[Item]
    trainable_parameters: int
    budget: Budget | None = None  # a vLLM server has none
    is_4bit: bool = True
    sequences: int | None = None  # of full length, that vLLM or Unsloth's own sampler holds
    vllm_reserved_gib: float | None = None
    is_share_too_large: bool = False  # for what has to stay on the GPU beside vLLM

    @property
    def peak_gib(self) -> float:
        """The least that the run needs. vLLM goes on to fill its share with more cache."""
        return sum(item.bytes for item in self.at_peak()) / GIB

    def at_peak(self) -> list[Item]:
        phases = [
            [i for i in self.items if i.phase in ("always", p)] for p in ("update", "sampling")
        ]
        return max(phases, key=lambda items: sum(item.bytes for item in items))

    @property
    def verdict(self) -> Verdict:
        share = self.peak_gib / self.target.capacity_gib
        if share > 1 or self.sequences == 0 or self.is_share_too_large:
            return "does not fit"
        return "tight" if share > TIGHT_FROM else "fits"

    @property
    def headline(self) -> str:
        target = self.target
        estimated = "an estimated " if target.memory == "VRAM" else "about "
        amount = f"{self.peak_gib:.1f} of {target.capacity_gib:.1f} GiB"
        line = f"it needs {estimated}{amount} of {target.memory}"
        if self.vllm_reserved_gib is None:
            return line
        share = f"vLLM's share of {self.vllm_reserved_gib:.1f} GiB"
        if self.is_share_too_large:
            return f"{line}, and {share} leaves too little for the trainer"
        return f"{line}, and {share} holds {self.sequences} full-length sequences at once"

    def as_dict(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "headline": self.headline,
            "backend": self.target.backend,
            "memory": self.target.memory,
            "is_estimate": self.target.memory == "VRAM",
            "capacity_gib": round(self.target.capacity_gib, 2),
            "peak_gib": round(self.peak_gib, 2),
            "items": [
                {
                    "name": i.name,
                    "gib": round(i.bytes / GIB, 3),
                    "phase": i.phase,
                    "at_peak": i in self.at_peak(),
                }
                for i in self.items
            ],
            "trainable_parameters": self.trainable_parameters,
            "load_in_4bit": self.is_4bit,
            "budget": self.budget and asdict(self.budget),
            "vllm_sequences": None if self.vllm_reserved_gib is None else self.sequences,
            "vllm_reserved_gib": self.vllm_reserved_gib and round(self.vllm_reserved_gib, 2),
        }
