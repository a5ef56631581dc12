"""The options that every command takes, and the settings that they make."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click

from art_unsloth.config import Config
from art_unsloth.config.files import absolute_path, preset_names
from art_unsloth.config.loading import Source, assemble, parse_assignment
from art_unsloth.errors import InputError, Problem
from art_unsloth.training.job import Kind

_OPTIONS = [
    click.option("--preset", metavar="NAME", help=f"One of {', '.join(preset_names())}."),
    click.option("--config", metavar="FILE", help="YAML, or a .py file that defines `config`."),
    click.option(
        "--set",
        "assignments",
        metavar="KEY=VALUE",
        multiple=True,
        help="Change one setting, as in --set lora.r=32. Repeatable.",
    ),
    click.option("--model", metavar="NAME", help="qwen, llama, a hub id or a folder."),
    click.option("--test-mode", is_flag=True, help="qwen-test, or a smoke test of another run."),
    click.option("--train-file", type=Path, metavar="FILE", help="Your own tasks."),
    click.option("--eval-file", type=Path, metavar="FILE", help="Your own evaluation tasks."),
    click.option("--output-dir", type=Path, metavar="DIR", help="The run folder itself."),
    click.option("--max-steps", metavar="N", help="Sets grpo.max_steps, or sft's."),
    click.option("--learning-rate", metavar="X", help="Sets grpo.learning_rate, or sft's."),
    click.option("--max-samples", metavar="N", help="Sets data.max_samples, or sft's."),
    click.option("--no-wandb", is_flag=True, help="Log nothing to W&B, not even offline."),
]


@dataclass(frozen=True)
class SharedOptions:
    preset: str | None
    config: str | None
    assignments: tuple[str, ...]
    model: str | None
    test_mode: bool
    train_file: Path | None
    eval_file: Path | None
    output_dir: Path | None
    max_steps: str | None
    learning_rate: str | None
    max_samples: str | None
    no_wandb: bool

    def assemble(
        self, base: Path | None = None, kind: Kind = "grpo"
    ) -> tuple[Config, list[Problem]]:
        """The settings and their problems. `base` is a file to lay everything else over."""
        file = self.config and absolute_path(self.config, Path.cwd())
        if file and not file.is_file():
            raise InputError(f"There is no file {file}.", "Correct --config, or use --preset NAME.")
        sources: list[Source] = [source for source in (base, self.preset, file) if source]
        flags = {
            "data.train": self.train_file,
            "data.eval": self.eval_file,
            f"{kind}.max_steps": self.max_steps,
            f"{kind}.learning_rate": self.learning_rate,
            "sft.max_samples" if kind == "sft" else "data.max_samples": self.max_samples,
            "wandb.mode": "disabled" if self.no_wandb else None,
        }
        # For `sft`, the file holds the transcripts, whichever the preset names.
        overrides: dict[str, Any] = {"sft.data": None} if kind == "sft" and self.train_file else {}
        overrides |= map(parse_assignment, self.assignments)
        overrides |= {key: value for key, value in flags.items() if value is not None}
        return assemble(sources, overrides, model=self.model, test_mode=self.test_mode)

    def load(self, base: Path | None = None, kind: Kind = "grpo") -> Config:
        config, problems = self.assemble(base, kind)
        if problems:
            raise InputError.of(problems)
        return config


def shared_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options to a command, which gets them as its first argument."""

    @functools.wraps(command)
    def bundled(**values: Any) -> Any:
        shared = {field.name: values.pop(field.name) for field in fields(SharedOptions)}
        return command(SharedOptions(**shared), **values)

    return functools.reduce(lambda inner, option: option(inner), reversed(_OPTIONS), bundled)
