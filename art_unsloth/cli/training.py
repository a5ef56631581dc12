"""The commands around a training run."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from art_unsloth import api
from art_unsloth.backends.launch import Launch
from art_unsloth.cli.options import SharedOptions, shared_options
from art_unsloth.cli.output import (
    chatter_to_stderr,
    describe_first_task,
    describe_report,
    describe_result,
)
from art_unsloth.config import Config
from art_unsloth.data.sources import load_completions
from art_unsloth.envs.live import EnvSpec
from art_unsloth.envs.tasks import BUILT_IN_TASKS
from art_unsloth.errors import InputError, collecting
from art_unsloth.model_files import is_at_hand
from art_unsloth.preflight.checking import Report
from art_unsloth.preflight.preview import preview
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.chat_template import QUESTION
from art_unsloth.runs.files import to_json
from art_unsloth.runs.folder import RunFolder
from art_unsloth.testtime.run import verify_references
from art_unsloth.training.job import workload
from art_unsloth.training.job.transcripts import read_conversations
from art_unsloth.training.terminal import as_plain_text
from art_unsloth.types import Kind, Task

_force_option = click.option(
    "--force", is_flag=True, help="Start even if the plan says it cannot fit."
)
_resume_option = click.option(
    "--resume", type=Path, metavar="RUN", help="Continue the run in this folder."
)


@click.command()
@shared_options
@_resume_option
@_force_option
def train(shared: SharedOptions, resume: Path | None, force: bool) -> None:
    """Train with GRPO. This is the default command."""
    _run("grpo", shared, resume, force)


@click.command()
@shared_options
@_resume_option
@_force_option
def sft(shared: SharedOptions, resume: Path | None, force: bool) -> None:
    """Train on written conversations, as a warm start."""
    _run("sft", shared, resume, force)


@click.command()
@shared_options
@click.option("--problems", type=Path, metavar="FILE", help="Sets benchmark.data_path.")
@click.option(
    "--verify-references", "verify", is_flag=True, help="Only grade the file's solutions."
)
@_resume_option
@_force_option
def adapt(
    shared: SharedOptions, problems: Path | None, verify: bool, resume: Path | None, force: bool
) -> None:
    """Adapt a model to each coding problem at test time."""
    if problems:
        shared = shared.with_setting("benchmark.data_path", str(problems))
    if not verify:
        _run("adapt", shared, resume, force)
        return
    failures = count = 0
    for name, fault in verify_references(shared.load(kind="adapt")):
        count, failures = count + 1, failures + bool(fault)
        if fault:
            click.echo(as_plain_text(f"{name}: {fault}"))
    click.echo(f"{count - failures} of {count} passed")
    click.get_current_context().exit(1 if failures else 0)


def _run(kind: Kind, shared: SharedOptions, resume: Path | None, force: bool) -> None:
    folder = None if resume is None else RunFolder.existing(resume)
    if folder and shared.output_dir and shared.output_dir.resolve() != folder.path:
        raise InputError("A resumed run stays in its own folder.", "Leave --output-dir out.")
    with chatter_to_stderr():
        base = folder.config_source() if folder else None
        config, found = shared.assemble(base, folder.kind if folder else kind)
        result = api.run_job(
            kind, config, output_dir=shared.output_dir, resume=folder, found=found, force=force
        )
    if not Launch.current().rank:
        click.echo(describe_result(result))


@click.command()
@shared_options
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--vram", type=float, metavar="GIB", help="Plan for a GPU with this much memory.")
@click.option("--fit", is_flag=True, help="Propose the smallest changes that fit.")
def check(shared: SharedOptions, as_json: bool, vram: float | None, fit: bool) -> None:
    """Find every problem and its fix, and plan the memory, with no weights loaded."""
    try:
        with chatter_to_stderr():
            config, found = shared.assemble()
            with collecting(found):
                RunFolder.fresh(shared.output_dir, config.name)
            report = api.check_settings(config, found=found, vram=vram, fit=fit)
    except InputError as unreadable:
        if as_json:
            click.echo(to_json(Report(unreadable.problems).as_dict(), indent=2))
        raise
    click.echo(to_json(report.as_dict(), indent=2) if as_json else describe_report(report))
    click.get_current_context().exit(0 if report.ok else 1)


@click.command()
@shared_options
@click.option("--transcripts", is_flag=True, help="Print what `sft` would train on instead.")
def tasks(shared: SharedOptions, transcripts: bool) -> None:
    """Print the training tasks as read, as JSON Lines."""
    rows: Iterable[dict[str, object]]
    with chatter_to_stderr():
        if transcripts:
            written = read_conversations(shared.load(kind="sft"), workload.NO_OBJECTS)
            rows = ({"messages": each.messages, "tools": each.tools} for each in written)
        else:
            config = api.with_tasks(shared.load())
            read = workload.read_training_tasks(config)
            if config.data.train_name not in BUILT_IN_TASKS:
                print(*describe_first_task(_preview(config, read)), sep="\n")
            rows = (
                {"prompt": t.prompt, "answer": t.answer, "info": t.info}
                | ({} if t.prompt else {"seed": t.seed})  # all that tells such tasks apart
                for t in read
            )
    for row in rows:
        print(to_json(row))


def _preview(config: Config, read: list[Task]) -> dict[str, Any]:
    """The chat template is not downloaded only for this."""
    chat, env = None, EnvSpec()
    with suppress(InputError, ValueError):  # `check` names what is wrong with them
        env = workload.choose_env(config)
        chat = ChatFormat.of(config.model) if is_at_hand(config.model.name) else None
    return preview(config, read, env, chat)


@click.command()
@shared_options
@click.option("--input", "file", type=Path, required=True, metavar="FILE", help="Rows to score.")
def score(shared: SharedOptions, file: Path) -> None:
    """Score rows of prompt, completion and answer with the rewards."""
    with chatter_to_stderr():
        config = api.with_tasks(shared.load())
        rollouts = load_completions(file, config.data, _as_content(config))
        workload.score_completions(config, rollouts)
    for rollout in rollouts:
        print(
            to_json({"total": rollout.total, "scores": rollout.scores, "reasons": rollout.reasons})
        )


def _as_content(config: Config) -> Callable[[str], str]:
    """Gives a reply the <think> that the model's template writes, if the template is at hand."""
    with suppress(InputError, ValueError):
        if is_at_hand(config.model.name):
            chat = ChatFormat.of(config.model)
            opened = chat.opened(chat.prompt_ids([QUESTION]))
            return lambda text: chat.thinking.translated(opened + text)
    return str
