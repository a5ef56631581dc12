"""The `serve` command."""

from pathlib import Path
from typing import Literal

import click

from art_unsloth.cli.options import checkpoint_option, run_argument
from art_unsloth.deploy.serve import KEY_VARIABLE
from art_unsloth.runs.trained import Trained


@click.command(context_settings={"show_default": True})
@run_argument
@click.option("--host", default="127.0.0.1", help="Any address but loopback needs an API key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 takes a free one.")
@checkpoint_option
@click.option(
    "--api-key",
    metavar="KEY",
    envvar=KEY_VARIABLE,
    help=f"Clients must send it. Prefer {KEY_VARIABLE}: other users can read your arguments.",
)
@click.option(
    "--backend",
    type=click.Choice(["auto", "vllm", "torch"]),
    default="auto",
    help="auto takes vllm on an NVIDIA GPU.",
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
def serve(
    run: Path,
    host: str,
    port: int,
    checkpoint: str | None,
    api_key: str | None,
    backend: str,
    context_length: int | None,
    dtype: Literal["float32", "bfloat16", "float16"] | None,
) -> None:
    """Serve the trained and the base model behind an OpenAI-compatible API."""
    from art_unsloth.deploy.serve import running

    trained = Trained.find(run, checkpoint)
    running.serve(trained, host, port, api_key, backend, context_length, click.echo, dtype)
