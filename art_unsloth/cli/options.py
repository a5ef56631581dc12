"""The options that every command takes, and the settings that they make."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import click

from art_unsloth.api import kind_of
from art_unsloth.config import Config
from art_unsloth.config.loading import (
    Source,
    absolute_path,
    assemble,
    parse_assignment,
    preset_names,
)
from art_unsloth.errors import InputError, Problem
from art_unsloth.types import Kind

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
    click.option("--model", metavar="NAME", help="qwen, qwen3, llama, a hub id or a folder."),
    click.option("--test-mode", is_flag=True, help="qwen-test, or a smoke test of another run."),
    click.option(
        "--train-file", type=Path, metavar="FILE", multiple=True, help="Your own tasks. Repeatable."
    ),
    click.option("--eval-file", type=Path, metavar="FILE", help="Your own evaluation tasks."),
    click.option("--output-dir", type=Path, metavar="DIR", help="The run folder itself."),
    click.option("--max-steps", metavar="N", help="Sets grpo.max_steps, or the command's."),
    click.option("--max-time", metavar="TIME", help="End within this time, such as 8h or 90m."),
    click.option("--learning-rate", metavar="X", help="Sets grpo.learning_rate, likewise."),
    click.option("--max-samples", metavar="N", help="Sets data.max_samples, likewise."),
    click.option("--no-wandb", is_flag=True, help="Log nothing to W&B, not even offline."),
]


run_argument = click.argument("run", type=Path)
checkpoint_option = click.option(
    "--checkpoint", metavar="STEP|best", help="Take this one in place of the final adapter."
)

# What --train-file, --max-steps, --learning-rate and --max-samples set.
_FLAG_KEYS: dict[Kind, tuple[str, ...]] = {
    "grpo": ("data.train", "grpo.max_steps", "grpo.learning_rate", "data.max_samples"),
    "sft": ("data.train", "sft.max_steps", "sft.learning_rate", "sft.max_samples"),
    "adapt": (
        "benchmark.data_path",
        "adapt.max_adaptation_steps",
        "adapt.learning_rate",
        "benchmark.max_problems",
    ),
}


@dataclass(frozen=True)
class SharedOptions:
    preset: str | None
    config: str | None
    assignments: tuple[str, ...]
    model: str | None
    test_mode: bool
    train_file: tuple[Path, ...]
    eval_file: Path | None
    output_dir: Path | None
    max_steps: str | None
    max_time: str | None
    learning_rate: str | None
    max_samples: str | None
    no_wandb: bool

    def assemble(
        self, base: Source | None = None, kind: Kind = "grpo"
    ) -> tuple[Config, list[Problem]]:
        """The settings and their problems. Everything else is laid over `base`."""
        file = self.config and absolute_path(self.config, Path.cwd())
        if file and not file.is_file():
            raise InputError(f"There is no file {file}.", "Correct --config, or use --preset NAME.")
        sources: list[Source] = [source for source in (base, self.preset, file) if source]
        if kind == "adapt" and not sources:
            sources = ["testtime-qwen"]
        # For `sft`, the file holds the transcripts, whichever the preset names.
        overrides: dict[str, Any] = {"sft.data": None} if kind == "sft" and self.train_file else {}
        overrides |= map(parse_assignment, self.assignments)
        if kind == "adapt" and self.train_file[1:]:
            raise InputError("`adapt` reads one file of problems.", "Join the files into one.")
        files = list(self.train_file) if self.train_file[1:] else next(iter(self.train_file), None)
        flags: dict[str, Any] = dict(
            zip(
                _FLAG_KEYS[kind],
                (files, self.max_steps, self.learning_rate, self.max_samples),
                strict=True,
            )
        )
        flags |= {"data.eval": self.eval_file, "wandb.mode": "disabled" if self.no_wandb else None}
        flags["grpo.max_time"] = self.max_time
        overrides |= {key: value for key, value in flags.items() if value is not None}
        config, problems = assemble(sources, overrides, model=self.model, test_mode=self.test_mode)
        if kind_of(config, kind) != kind:  # the flags mean other settings then
            return self.assemble(base, kind_of(config, kind))
        return config, problems

    def with_setting(self, key: str, text: str) -> "SharedOptions":
        return replace(
            self, assignments=(*self.assignments, f"{key}={json.dumps(text, ensure_ascii=False)}")
        )

    def load(self, kind: Kind = "grpo") -> Config:
        config, problems = self.assemble(kind=kind)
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
