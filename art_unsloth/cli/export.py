"""The `export` command."""

from pathlib import Path
from typing import Any

import click

from art_unsloth.cli.options import checkpoint_option, run_argument
from art_unsloth.cli.output import chatter_to_stderr
from art_unsloth.deploy import export as exporting
from art_unsloth.deploy.export.options import BASE_WEIGHTS, FORMATS
from art_unsloth.training.terminal import as_plain_text


@click.command()
@run_argument
@click.option("--format", required=True, metavar="|".join(FORMATS), help="What to write.")
@click.option("--out", required=True, metavar="PATH", help="A folder; for gguf, the file.")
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
    metavar="|".join(BASE_WEIGHTS),
    help="After 4-bit training, merge into the weights that it saw (the default) or the originals.",
)
@click.option("--push", metavar="REPO", help="Also upload it to the hub, privately.")
@click.option("--public", is_flag=True, help="Push to a public repository.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier export, if this one passes.")
def export(run: Path, **options: Any) -> None:
    """Write the trained model for another program, and check that it behaves as trained."""
    with chatter_to_stderr():
        done = exporting.export(run, **options)
    lines = [f"Exported to {done.path}", f"Model card: {done.card}", str(done.check)]
    lines += [f"Note: {note}" for note in done.check.notes]
    lines += [f"Uploaded to {done.url}"] if done.url else []
    click.echo(as_plain_text("\n".join(lines)))
