"""The commands that use a trained model: `eval`, `export` and `serve`."""

from pathlib import Path
from typing import Any

import click

from art_unsloth.cli.options import checkpoint_option, run_argument
from art_unsloth.cli.output import aligned, chatter_to_stderr
from art_unsloth.config.loading import parse_assignment
from art_unsloth.deploy import exports
from art_unsloth.deploy.comparison import compare_models
from art_unsloth.deploy.serve import KEY_VARIABLE
from art_unsloth.errors import excerpt
from art_unsloth.runs.files import to_json
from art_unsloth.runs.trained import Trained
from art_unsloth.training.evaluation.verdict import (
    Comparison,
    describe_conditions,
    describe_gain,
    figures,
)
from art_unsloth.training.job.context import Decoding
from art_unsloth.training.terminal import as_plain_text

_TASKS_SHOWN = 5


@click.command("eval")
@run_argument
@checkpoint_option
@click.option("--against", type=Path, metavar="RUN", help="Compare with this run or checkpoint.")
@click.option("--eval-file", type=Path, metavar="FILE", help="Use these tasks, not the run's.")
@click.option("--by", metavar="COLUMN", help="Also give the result for each value of this column.")
@click.option("--samples", "-k", type=int, help="Sample each task this often, for pass@k.")
@click.option("--pass-score", type=float, default=1.0, help="The lowest score that passes.")
@click.option("--set", "assignments", metavar="KEY=VALUE", multiple=True, help="Change a setting.")
@click.option("--json", "as_json", is_flag=True, help="Print everything as JSON.")
def evaluate(
    run: Path,
    checkpoint: str | None,
    against: Path | None,
    eval_file: Path | None,
    assignments: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Compare a run's model with its base, or with another run."""
    overrides = dict(map(parse_assignment, assignments))
    overrides |= {"data.eval": eval_file} if eval_file else {}
    with chatter_to_stderr():
        trained, other = Trained.find(run, checkpoint), Trained.find(against) if against else None
        result = compare_models(trained, other, overrides=overrides, **options)
    click.echo(to_json(result, indent=2) if as_json else _describe(result, options["by"]))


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


@click.command()
@run_argument
@click.option("--format", required=True, metavar="|".join(exports.FORMATS), help="What to write.")
@click.option("--out", required=True, metavar="PATH", help="A folder, or a file for gguf.")
@checkpoint_option
@click.option(
    "--quantization",
    "--quantisation",
    "--quantize",
    "--quant",
    "quantization",
    metavar="TYPE",
    help="For gguf and ollama: F16 (the default), Q8_0, or with llama.cpp Q4_K_M and others.",
)
@click.option("--dtype", metavar="TYPE", help="float16 (the default), bfloat16 or float32.")
@click.option(
    "--base-weights",
    default="trained",
    metavar="|".join(exports.BASE_WEIGHTS),
    help="After 4-bit training, merge into the weights that it saw (the default) or the originals.",
)
@click.option("--push", metavar="REPO", help="Also upload it to the hub, privately.")
@click.option("--public", is_flag=True, help="Push to a public repository.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier export of a model.")
def export(run: Path, **options: Any) -> None:
    """Write the trained model for another program, and check that it behaves as trained."""
    with chatter_to_stderr():
        done = exports.export(run, **options)
    lines = [f"Exported to {done.path}", f"Model card: {done.card}", str(done.check)]
    lines += [f"Note: {note}" for note in done.check.notes]
    lines += [f"Uploaded to {done.url}"] if done.url else []
    click.echo(as_plain_text("\n".join(lines)))


@click.command(context_settings={"show_default": True})
@run_argument
@click.option("--host", default="127.0.0.1", help="Any address but loopback needs an API key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes a free port.")
@checkpoint_option
@click.option(
    "--api-key",
    metavar="KEY",
    envvar=KEY_VARIABLE,
    help=f"The key for clients. Prefer {KEY_VARIABLE}: other users can read your arguments.",
)
@click.option(
    "--backend",
    type=click.Choice(["auto", "vllm", "torch"]),
    default="auto",
    help="auto chooses vllm on an NVIDIA GPU.",
)
@click.option(
    "--context-length",
    type=click.IntRange(2),
    metavar="N",
    help="Tokens of prompt and reply together. Usually 4096 on vllm and 8192 on torch.",
)
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    help="Usually the run's, or float32 for a small model on a CPU. 16 bits are faster, but then "
    "a reply's wording can change with the server's load.",
)
def serve(run: Path, checkpoint: str | None, **options: Any) -> None:
    """Serve the trained and the base model behind an OpenAI-compatible API."""
    from art_unsloth.deploy.serve import server

    server.serve(Trained.find(run, checkpoint), click.echo, **options)
