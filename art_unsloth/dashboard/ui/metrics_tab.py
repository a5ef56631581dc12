"""The Metrics tab: live plots of one run, or of several laid over each other."""

from typing import Any

import gradio as gr

from art_unsloth.dashboard.services.charts import make_charts
from art_unsloth.dashboard.services.following import Follower
from art_unsloth.dashboard.services.following.address import parse_address
from art_unsloth.dashboard.services.watching import Watchlist, followable
from art_unsloth.dashboard.ui import text
from art_unsloth.dashboard.ui.context import Context
from art_unsloth.dashboard.ui.live import Updates, keep_fresh, ticks
from art_unsloth.dashboard.ui.plots import COLOURS, colour, plot
from art_unsloth.dashboard.ui.text import Html, join, tag
from art_unsloth.errors import InputError

_REFRESH_SECONDS = 1
_MOST_SMOOTHING = 0.99


def build(context: Context) -> None:
    watchlist = Watchlist(context.runs)
    with gr.Row(elem_classes="controls"):
        picked = gr.Dropdown(
            [],
            value=[],
            label="Runs to plot",
            multiselect=True,
            max_choices=COLOURS,
            allow_custom_value=True,
            scale=4,
        )
        smoothing = gr.Slider(0, _MOST_SMOOTHING, 0.6, step=0.01, label="Smoothing", scale=2)
        address = gr.Textbox(
            label="Or a run on W&B",
            placeholder="entity/project/id, or its URL",
            max_lines=1,
            scale=3,
        )
        add = gr.Button("Follow", scale=0, min_width=100)
    message = gr.HTML(elem_classes="message")
    legend, plots = gr.HTML(elem_id="metric-sources"), gr.HTML(elem_id="metric-plots")

    def view(names: list[str] | None, weight: float | None) -> Updates:
        followers: list[Follower] = []
        entries, troubles = [], []
        for name in (names or [])[:COLOURS]:
            try:
                follower = watchlist.follower(name)
            except InputError as error:
                troubles.append(text.problems(error.problems))
                continue
            entries.append(_legend_entry(name, len(followers), follower.source))
            followers.append(follower)
            if problem := follower.problem:
                troubles.append(text.notice(f"{name}: {problem}", "warn"))
        return {
            picked: {"choices": followable(context.runs)},
            legend: {"value": join(*troubles, tag("div", *entries, classes="legend"))},
            plots: {"value": draw_plots(followers, min(max(weight or 0, 0), _MOST_SMOOTHING))},
        }

    def on_follow(pasted: str | None, names: list[str] | None) -> tuple[Any, ...]:
        try:
            name = str(parse_address(pasted or ""))
        except InputError as error:
            return gr.skip(), gr.skip(), text.problems(error.problems)
        return list(dict.fromkeys([*(names or []), name]))[-COLOURS:], "", ""

    def on_run(name: str | None, names: list[str] | None) -> Any:
        return gr.skip() if not name or name in (names or []) else [name]

    gr.on(
        [add.click, address.submit],
        on_follow,
        [address, picked],
        [picked, address, message],
        show_progress="hidden",
    )
    context.run.change(on_run, [context.run, picked], picked, show_progress="hidden")
    keep_fresh(
        view,
        [picked, smoothing],
        [picked, legend, plots],
        [*ticks(context, "metrics", _REFRESH_SECONDS), picked.change, smoothing.change],
    )


def draw_plots(followers: list[Follower], smoothing: float) -> Html:
    if not followers:
        return text.empty("Pick a run above, or start one in the Runs tab.")
    charts, absent = make_charts(followers, smoothing)
    if not charts:
        return text.empty("No steps yet. The plots appear with the first one.")
    note = "Steps run along the bottom. A faint line is the value before smoothing."
    if absent:
        note += f" Not logged so far: {', '.join(absent)}."
    if "KL" in absent:
        note += " KL is measured only when grpo.beta is above 0."
    grid = tag("div", *map(plot, charts), classes="plots")
    return join(grid, tag("p", note, classes="muted footnote"))


def _legend_entry(name: str, place: int, source: str) -> Html:
    swatch = tag("i", classes=f"swatch {colour(place)}")
    return tag("span", swatch, tag("b", name), tag("span", f"from {source}", classes="muted"))
