"""The `eval` command."""

from pathlib import Path
from typing import Any

import click

from art_unsloth.cli.options import checkpoint_option, run_argument
from art_unsloth.cli.output import aligned, chatter_to_stderr
from art_unsloth.config.loading import parse_assignment
from art_unsloth.deploy.comparison import compare_models
from art_unsloth.errors import excerpt
from art_unsloth.runs.files import to_json
from art_unsloth.runs.trained import Trained
from art_unsloth.training.evaluation.verdict import (
    Comparison,
    describe_conditions,
    describe_gain,
    figures,
)
from art_unsloth.training.terminal import as_plain_text
from art_unsloth.types import Decoding

_TASKS_SHOWN = 5


@click.command("eval")
@run_argument
@checkpoint_option
@click.option(
    "--against", type=Path, metavar="RUN", help="A run or a checkpoint, in place of the base model."
)
@click.option("--eval-file", type=Path, metavar="FILE", help="In place of the held-out tasks.")
@click.option("--by", metavar="COLUMN", help="Also give the result for each value of this column.")
@click.option("--samples", "-k", type=int, help="Sample each task this often, for pass@k.")
@click.option("--pass-score", type=float, default=1.0, help="The score that pass@k counts from.")
@click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, help="Change a setting.")
@click.option("--json", "as_json", is_flag=True, help="Print everything as JSON.")
def evaluate(
    run: Path,
    checkpoint: str | None,
    against: Path | None,
    eval_file: Path | None,
    by: str | None,
    samples: int | None,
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
            by=by,
        )
    click.echo(to_json(result, indent=2) if as_json else _describe(result, by))


def _describe(result: dict[str, Any], column: str | None) -> str:
    models, passes = result["models"], result["pass_at_k"]
    rows = {**result["rewards"], **{each["metric"]: each for each in passes.values()}}
    lines = [f"Before: {models['before']}", f"After: {models['after']}", "", *_table("", rows)]
    if passes and result["samples"] > 1:
        decoding = Decoding(**result["pass_at_k_decoding"])
        lines.append(f"For pass@k, each task was answered {result['samples']} times {decoding}.")
    for key, title in {"sources": "source", "classes": "label", "by": column or ""}.items():
        slices = {
            " ".join(name.split())[-60:] or "(empty)": x for name, x in result.get(key, {}).items()
        }
        lines += ["", *_table(title, slices)] if slices else []
    if confusions := result.get("confusions"):
        cells = (
            [f"{x['answer']} -> {x['given'] or '(no label)'}", str(x["before"]), str(x["after"])]
            for x in confusions
        )
        lines += ["", *aligned([["commonest confusions", "before", "after"], *cells])]
    for side in ("better", "worse"):
        lines += ["", f"Tasks that got {side}: {len(result[side])}"]
        for task in result[side][:_TASKS_SHOWN]:
            question = excerpt(task["prompt"][-1]["content"])
            lines.append(f"  {task['before']:.2f} -> {task['after']:.2f}  {question}")
    lines += ["", *(f"Note: {note}" for note in result["notes"])]
    lines += [*describe_conditions(result["eval"]), describe_gain(result["eval"])]
    return as_plain_text("\n".join(lines))


def _table(title: str, rows: dict[str, Comparison]) -> list[str]:
    cells = (
        [name, str(each["n"]), *(figures(each) if each["n"] else ("unscored", "", "", ""))]
        for name, each in rows.items()
    )
    return aligned([[title, "tasks", "before", "after", "gain", "95% interval"], *cells])
