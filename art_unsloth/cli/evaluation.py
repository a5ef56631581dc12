"""The `eval` command."""

from pathlib import Path
from typing import Any

import click

from art_unsloth.cli.options import checkpoint_option, run_argument
from art_unsloth.cli.output import aligned, chatter_to_stderr, describe_gain
from art_unsloth.config.loading import parse_assignment
from art_unsloth.deploy.comparison import DEFAULT_SAMPLES, compare_models
from art_unsloth.errors import excerpt
from art_unsloth.runs.files import to_json
from art_unsloth.runs.trained import Trained
from art_unsloth.training.terminal import as_plain_text

_TASKS_SHOWN = 5


@click.command("eval")
@run_argument
@checkpoint_option
@click.option(
    "--against", type=Path, metavar="RUN", help="A run or a checkpoint, in place of the base model."
)
@click.option("--eval-file", type=Path, metavar="FILE", help="In place of the held-out tasks.")
@click.option(
    "--samples", "-k", type=int, default=DEFAULT_SAMPLES, show_default=True, help="Of each task."
)
@click.option("--pass-score", type=float, default=1.0, help="The score that pass@k counts from.")
@click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, help="Change a setting.")
@click.option("--json", "as_json", is_flag=True, help="Print everything as JSON.")
def evaluate(
    run: Path,
    checkpoint: str | None,
    against: Path | None,
    eval_file: Path | None,
    samples: int,
    pass_score: float,
    assignments: tuple[str, ...],
    as_json: bool,
) -> None:
    """Compare a run's model with its base, or with another run."""
    overrides = dict(map(parse_assignment, assignments))
    overrides |= {"data.eval": eval_file} if eval_file else {}
    with chatter_to_stderr():
        result = compare_models(
            Trained.find(run, checkpoint),
            Trained.find(against) if against else None,
            overrides=overrides,
            samples=samples,
            pass_score=pass_score,
        )
    click.echo(to_json(result, indent=2) if as_json else _describe(result))


def _describe(result: dict[str, Any]) -> str:
    models, rows = result["models"], [*result["rewards"].values(), *result["pass_at_k"].values()]
    lines = [
        f"Before: {models['before']}",
        f"After: {models['after']}",
        f"Samples of each task: {result['samples']}",
        "",
        *aligned([["", "before", "after", "gain", "95% interval"], *map(_cells, rows)]),
    ]
    for side in ("better", "worse"):
        lines += ["", f"Tasks that got {side}: {len(result[side])}"]
        for task in result[side][:_TASKS_SHOWN]:
            question = excerpt(task["prompt"][-1]["content"])
            lines.append(f"  {task['before']:.2f} -> {task['after']:.2f}  {question}")
    return as_plain_text("\n".join([*lines, "", describe_gain(result["eval"])]))


def _cells(comparison: dict[str, Any]) -> list[str]:
    if not comparison["n"]:
        return [comparison["metric"], "unscored", "", "", ""]
    before, after, interval = (comparison[key] for key in ("before", "after", "interval"))
    span = f"{interval[0]:+.3f} to {interval[1]:+.3f}" if interval else ""
    return [comparison["metric"], f"{before:.3f}", f"{after:.3f}", f"{after - before:+.3f}", span]
