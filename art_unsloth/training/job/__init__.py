"""A job: all that a run needs, read from its settings once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from art_unsloth.backends.choice import Choice
from art_unsloth.backends.memory import Budget
from art_unsloth.backends.model_info import Architecture, StartAdapter
from art_unsloth.config import Config
from art_unsloth.envs.live import EnvSpec
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.episodes import EpisodeConfig
from art_unsloth.training.job.context import Decoding, opening_ids
from art_unsloth.training.job.regression_sets import RegressionSet
from art_unsloth.training.job.split import Split
from art_unsloth.training.job.transcripts import SftData
from art_unsloth.types import Kind, Reward, Sampling, Task


@dataclass(frozen=True)
class Job:
    kind: Kind
    config: Config
    choice: Choice
    architecture: Architecture
    episode: EpisodeConfig
    tasks: list[Task]
    eval_tasks: list[Task]
    metric: str
    context_length: int  # for the model: the longest episode or transcript, evaluated ones too
    decoding: Decoding
    split: Split
    start: StartAdapter | None = None
    sft_data: SftData | None = None
    also: Sequence[RegressionSet] = ()
    processes: int = 1
    budget: Budget | None = None  # this and the next two come from the memory plan, if there is one
    memory_plan: dict[str, Any] | None = None
    planned_gib: float | None = None
    # These are settled once the run has tried its model.
    is_rescued: bool = False  # it has chosen a warm start by itself
    has_hints: bool = False
    validation_tasks: list[Task] = field(default_factory=list)  # some of `tasks`
    unvalidated_tasks: list[Task] = field(default_factory=list)  # the others

    @property
    def queued_tasks(self) -> list[Task]:
        """Those that its steps play."""
        return self.unvalidated_tasks or self.tasks

    @property
    def chat(self) -> ChatFormat:
        return self.episode.chat

    @property
    def env(self) -> EnvSpec:
        return self.episode.env

    @property
    def rewards(self) -> Sequence[Reward]:
        return self.episode.rewards

    @property
    def steps(self) -> int:
        if self.kind == "sft" and self.sft_data:
            return self.sft_data.steps
        return self.config.grpo.max_steps

    @property
    def is_evaluated(self) -> bool:
        has_transcripts = self.sft_data and self.sft_data.held_out and not self.is_rescued
        return bool(self.eval_tasks or has_transcripts)

    @property
    def has_win_rate(self) -> bool:
        """Whether the metric only says which of two rollouts is the better."""
        return any(reward.relative and reward.name == self.metric for reward in self.rewards)

    @property
    def warms_up(self) -> bool:
        return self.kind == "grpo" and (self.is_rescued or self.sft_data is not None)

    @property
    def trained_tasks(self) -> list[Task]:
        return self.tasks if self.kind == "grpo" else []

    def sampling(self, temperature: float | None = None) -> Sampling:
        grpo = self.config.grpo
        return Sampling(
            grpo.temperature if temperature is None else temperature,
            grpo.top_p,
            grpo.top_k,
            grpo.min_p,
        )

    def check_prompt(self) -> list[int]:
        """A real prompt, for trying the sampler on."""
        if self.sft_data and not self.tasks:
            return self.sft_data.training[0].prompt_ids
        return opening_ids(self.tasks[0], self.chat, self.env)
