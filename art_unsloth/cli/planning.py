"""The commands that find out how to train: `probe` and `sweep`."""

import shlex
from pathlib import Path
from typing import Any

import click

from art_unsloth import api
from art_unsloth.cli.options import SharedOptions, shared_options
from art_unsloth.cli.output import aligned, chatter_to_stderr, describe_result
from art_unsloth.config.loading import parse_assignment
from art_unsloth.errors import InputError, excerpt
from art_unsloth.preflight.probe import probe_findings
from art_unsloth.runs.files import to_json
from art_unsloth.sweeps import continue_sweep, describe_trial, start_sweep
from art_unsloth.training.terminal import as_plain_text, program_name, say


@click.command()
@shared_options
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@click.option("--force", is_flag=True, help="Try it even if the plan says it cannot fit.")
def probe(shared: SharedOptions, as_json: bool, force: bool) -> None:
    """Try the model on a few tasks, and say how it can learn them and how long that takes."""
    with chatter_to_stderr():
        found = api.probe(shared.load(), force=force)
    click.echo(to_json(found, indent=2) if as_json else as_plain_text(describe_probe(found)))


def describe_probe(found: dict[str, Any]) -> str:
    lines = probe_findings(found)
    for example in found["examples"]:
        scores = (
            f"{name} {'unscored' if x is None else f'{x:g}'}"
            for name, x in example["scores"].items()
        )
        lines += ["", f"  Task:   {excerpt(example['prompt'], 200)}"]
        lines += [f"  Reply:  {excerpt(example['reply'], 200)}", f"  Scores: {', '.join(scores)}"]
    automatic = " `train` does that by itself." * found["is_automatic"]
    return "\n".join([*lines, "", f"Plan: {found['advice']}{automatic}"])


@click.command()
@shared_options
@click.option(
    "--vary",
    metavar="KEY=A,B,C",
    multiple=True,
    help="The values to try. Repeatable. Without it, three learning rates are tried.",
)
@click.option("--resume", type=Path, metavar="SWEEP", help="Continue the sweep in this folder.")
def sweep(shared: SharedOptions, vary: tuple[str, ...], resume: Path | None) -> None:
    """Try several settings, and train the best one to the end."""
    if resume and (vary or any(vars(shared).values())):
        raise InputError(
            "A sweep resumes with the settings that it began with.", "Leave those out."
        )
    values = {}
    for each in vary:
        key, _, listed = each.partition("=")
        values[key.strip()] = [parse_assignment(f"{key}={text}")[1] for text in listed.split(",")]
    with chatter_to_stderr():
        path = resume or start_sweep(api.with_tasks(shared.load()), values, shared.output_dir)
        command = f"{program_name()} sweep --resume {shlex.quote(str(path))}"
        say(f"If this sweep is stopped, continue it with:\n  {command}")
        record, result = continue_sweep(path.resolve())
    table = [["Validation score", *(f"step {each['step']}" for each in record["rounds"])]]
    for name, trial in record["trials"].items():
        scores = (each["scores"].get(name) for each in record["rounds"])
        cells = ("" if score is None else f"{score:.3f}" for score in scores)
        table.append([f"{name}: {describe_trial(trial)}", *cells])
    winner = f"The winner is {record['winner']}. The tasks below had no part in choosing it."
    if not result.summary["steps"] and not any(key.startswith("sft.") for key in trial):
        winner = "The warm start left GRPO nothing to do, so these settings made no difference."
    click.echo("\n".join([*aligned(table), "", winner, describe_result(result)]))
