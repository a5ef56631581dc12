"""What the tabs share."""

from dataclasses import dataclass
from pathlib import Path

import gradio as gr

FIRST_PRESET = "smol-demo"  # it runs on any machine


@dataclass(frozen=True)
class Context:
    presets: Path  # the only folder that presets are written to
    runs: Path
    page: gr.Blocks
    tabs: gr.Tabs  # with the ids presets, lab, runs, metrics, rollouts and use
    preset: gr.State  # the name of the preset that was last opened or saved
    run: gr.State  # the name of the run that was last picked or started
    lab_group: gr.State  # rows of rollouts.jsonl; the lab loads them when they change
