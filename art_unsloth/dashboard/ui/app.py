"""The page and its tabs."""

from pathlib import Path

import gradio as gr

from art_unsloth.dashboard.ui import (
    lab_tab,
    metrics_tab,
    presets_tab,
    rollouts_tab,
    runs_tab,
    use_tab,
)
from art_unsloth.dashboard.ui.context import FIRST_PRESET, Context

# Gradio's own themes fetch their fonts from Google.
THEME = gr.themes.Base(
    primary_hue="indigo",
    neutral_hue="slate",
    font=["system-ui", "sans-serif"],
    font_mono=["ui-monospace", "monospace"],
)
_TABS = {
    "presets": ("Presets", presets_tab),
    "lab": ("Reward lab", lab_tab),
    "runs": ("Runs", runs_tab),
    "metrics": ("Metrics", metrics_tab),
    "rollouts": ("Rollouts", rollouts_tab),
    "use": ("Use", use_tab),
}
_MASTHEAD = (
    '<header class="masthead"><h1>art-unsloth</h1>'
    "<span>Set up a run, prove its reward, see whether it learns, and use it.</span></header>"
)


def build_page(presets: Path, runs: Path) -> gr.Blocks:
    with gr.Blocks(title="art-unsloth", analytics_enabled=False, fill_width=True) as page:
        gr.HTML(_MASTHEAD)
        # Set from the start, or its late opening would replace a preset picked in another tab.
        preset, run, lab_group = gr.State(FIRST_PRESET), gr.State(), gr.State()
        with gr.Tabs() as tabs:
            context = Context(presets, runs, page, tabs, preset, run, lab_group)
            for name, (label, module) in _TABS.items():
                with gr.Tab(label, id=name, elem_id=f"{name}-tab"):
                    module.build(context)
    return page
