"""What the two backends have in common. This imports torch, so it has to come after Unsloth."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from art_unsloth.backends import adapter
from art_unsloth.backends.model_info import StartAdapter
from art_unsloth.backends.supervised import SupervisedTrainer
from art_unsloth.backends.trainer import EpisodeTrainer
from art_unsloth.config import Config
from art_unsloth.types import Sampler, Transcript


class Backend(ABC):
    model: Any  # a PEFT model whose only trainable parameters are its LoRA adapter
    tokenizer: Any
    sampler: Sampler
    shares_prompts = False  # whether a backward pass reads its transcripts' common start only once

    @abstractmethod
    def make_trainer(self, config: Config) -> EpisodeTrainer: ...

    @abstractmethod
    def make_supervised_trainer(
        self, config: Config, transcripts: Sequence[Transcript], steps: int
    ) -> SupervisedTrainer: ...

    def save_adapter(self, folder: Path) -> None:
        adapter.save(self.model, folder)
        self.tokenizer.save_pretrained(folder)

    def load_adapter(self, folder: Path) -> None:
        """One that this run has saved."""
        adapter.load(self.model, folder)

    def start_from(self, start: StartAdapter) -> None:
        adapter.load_start(self.model, start)

    @contextmanager
    def using_adapter(self, folder: Path | None) -> Iterator[None]:
        """Inside the block the model has this saved adapter, or none."""
        with adapter.swapped(self.model, adapter.snapshot(self.model)):
            if folder:
                adapter.load(self.model, folder)
            else:
                adapter.load_any(self.model, None)
            yield
