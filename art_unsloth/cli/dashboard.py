"""The command that opens the dashboard."""

import gc
from pathlib import Path

import click

_FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)


@click.command(context_settings={"show_default": True})
@click.option("--host", default="127.0.0.1", help="Any address but loopback asks for a login.")
@click.option("--port", type=click.IntRange(0, 65535), default=7860, help="0 takes a free one.")
@click.option("--presets", type=_FOLDER, default="my-presets", help="Where your presets are saved.")
@click.option("--runs", type=_FOLDER, default="runs", help="Where runs are started and looked for.")
def dashboard(host: str, port: int, presets: Path, runs: Path) -> None:
    """Edit presets, test rewards and follow runs in a browser."""
    gc.disable()  # Gradio takes seconds to import, and a third of them go to the collector
    from art_unsloth.dashboard.server import serve

    gc.freeze()
    gc.enable()
    serve(host, port, presets, runs)
