"""The Metrics tab: live plots of one run, or of several laid over each other."""

import threading
import time
from os.path import isdir  # unlike Path.is_dir, it takes any text without raising
from pathlib import Path
from typing import Any

import gradio as gr

from art_unsloth.dashboard import html
from art_unsloth.dashboard.metrics import Follower
from art_unsloth.dashboard.runs import run_names, run_path
from art_unsloth.dashboard.tabs import PageState, Updates, keep_fresh, on
from art_unsloth.dashboard.tabs.plots import MAX_RUNS, draw_plots
from art_unsloth.dashboard.wandb_api import wandb_path
from art_unsloth.errors import InputError
from art_unsloth.runs.folder import RunFolder

_WARM_START = " (warm start)"
_MOST_SMOOTHING = 0.99


def build(page: PageState, tab: gr.Tab) -> None:
    watchlist = Watchlist(page.runs)
    with gr.Row(elem_classes="controls"):
        picked = gr.Dropdown(
            [],
            value=[],
            label="Runs to plot",
            multiselect=True,
            max_choices=MAX_RUNS,
            allow_custom_value=True,
            scale=4,
        )
        smoothing = gr.Slider(0, _MOST_SMOOTHING, 0.6, step=0.01, label="Smoothing", scale=2)
        hint = "entity/project/id, or its URL"
        address = gr.Textbox(label="Or a run on W&B", placeholder=hint, max_lines=1, scale=3)
        add = gr.Button("Follow", scale=0, min_width=100)
    message = gr.HTML(elem_classes="message")
    legend, plots = gr.HTML(elem_id="metric-sources"), gr.HTML(elem_id="metric-plots")

    def view(names: list[str] | None, weight: float | None) -> Updates:
        series: list[Any] = []
        entries, troubles = [], []
        for name in (names or [])[:MAX_RUNS]:
            try:
                follower = watchlist.follower(name)
            except InputError as error:
                troubles.append(html.problems(error.problems))
                continue
            swatch = html.tag("i", classes=f"swatch series-{len(series)}")
            source = html.tag("span", f"from {follower.source}", classes="muted")
            entries.append(html.tag("span", swatch, html.tag("b", name), source))
            series.append(follower.history.series())
            if problem := follower.problem:
                troubles.append(html.notice(f"{name}: {problem}", "warn"))
        return {
            picked: gr.update(choices=watchlist.names()),
            legend: html.join(*troubles, html.div("legend", *entries)),
            plots: draw_plots(series, min(max(weight or 0, 0), _MOST_SMOOTHING)),
        }

    def on_follow(pasted: str | None, names: list[str] | None) -> tuple[Any, ...]:
        try:
            path = wandb_path(pasted or "")
        except InputError as error:
            return gr.skip(), gr.skip(), html.problems(error.problems)
        return list(dict.fromkeys([*(names or []), path]))[-MAX_RUNS:], "", ""

    def on_run(name: str | None, names: list[str] | None) -> Any:
        return gr.skip() if not name or name in (names or []) else [name]

    on([add.click, address.submit], on_follow, [address, picked], [picked, address, message])
    on(page.run.change, on_run, [page.run, picked], picked)
    keep_fresh(page, tab, 1, view, [picked, smoothing], [picked, legend, plots])


class Watchlist:
    """Open pages share a run's follower. One that no page has asked for lately ends by itself."""

    def __init__(self, runs: Path, idle_seconds: float = 120.0) -> None:
        self._runs, self._idle_seconds, self._lock = runs, idle_seconds, threading.Lock()
        self._followers: dict[str, Follower] = {}

    def names(self) -> list[str]:
        """A warm start has steps of its own, so it is listed apart from its run."""
        names = []
        for name in run_names(self._runs):
            has_warm_start = RunFolder(self._runs / name).warm_start.path.is_dir()
            names += [name, name + _WARM_START] if has_warm_start else [name]
        return names

    def follower(self, name: str) -> Follower:
        """`name` is one of `names`, or a W&B path or URL."""
        with self._lock:
            self._followers = {n: each for n, each in self._followers.items() if each.is_alive()}
            if name not in self._followers:
                self._followers[name] = Follower(self._target(name))
            self._followers[name].expires_at = time.monotonic() + self._idle_seconds
            return self._followers[name]

    def _target(self, name: str) -> Path | str:
        if "/" not in name:
            if name.endswith(_WARM_START) and not (self._runs / name).exists():
                run = run_path(self._runs, name.removesuffix(_WARM_START))
                return RunFolder(run).warm_start.path
            return run_path(self._runs, name)
        if isdir(name):  # noqa: PTH112
            fix = "Pick a run from the list, or start the dashboard with another --runs."
            raise InputError("The page cannot open folders by their path.", fix)
        return name
