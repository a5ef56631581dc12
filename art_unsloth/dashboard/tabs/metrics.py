"""The Metrics tab: live plots of one run, or of several laid over each other."""

import json
import math
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlencode

from art_unsloth.dashboard import html
from art_unsloth.dashboard.controls import box, button, download, row, select, slider
from art_unsloth.dashboard.html import Html
from art_unsloth.dashboard.metrics import WARM_START, MetricsFollower, watchlist_of
from art_unsloth.dashboard.page import Page, action
from art_unsloth.dashboard.runs import is_locked, run_path
from art_unsloth.dashboard.tabs import picked_run
from art_unsloth.dashboard.tabs.plots import MAX_RUNS, charts
from art_unsloth.dashboard.wandb_api import wandb_path
from art_unsloth.errors import InputError
from art_unsloth.runs.folder import RunFolder
from art_unsloth.training.resume import flat_settings

_MOST_SMOOTHING = 0.99
_READING_SECONDS = 2  # a file that takes longer to read is drawn as far as it has come


def view(page: Page) -> Html:
    watchlist = watchlist_of(page.runs)
    offered = watchlist.names()
    names = _plotted(page, offered)
    if added := page.get("add-plot"):
        names = _plot(page, [*names, added])
        page.set("add-plot", None)
    followers, troubles = dict[str, MetricsFollower](), list[Html]()
    for name in names:
        try:
            followers[name] = follower = watchlist.follower(name)
            if not follower.has_read.wait(_READING_SECONDS) or is_locked(page.runs / name):
                page.refresh_in(1)
            troubles += [html.notice(f"{name}: {x}", "warn") for x in [follower.problem] if x]
        except InputError as error:
            troubles.append(html.problems(error.problems))
    span = (_number(page, "from", -math.inf), _number(page, "to", math.inf))
    smoothing = min(max(_number(page, "smoothing", 0.6), 0), _MOST_SMOOTHING)
    series = {name: follower.history.series() for name, follower in followers.items()}
    drawn, absent = charts(series, smoothing, span)
    for chart in drawn:
        chart["title"] = html.without_keys(chart["title"])
    page.plots = {"runs": [*map(html.without_keys, followers)], "charts": drawn}

    others = {"": "choose…"} | {name: name for name in offered if name not in names}
    table = download("Download as CSV", f"metrics.csv?{urlencode({'run': [*followers]}, True)}")
    return html.div(
        "stack",
        row(
            select("add-plot", "Add a run to the plots", others),
            box(
                "wandb",
                "Or a run on W&B",
                placeholder="entity/project/id, or its URL",
                enter=follow,
            ),
            button("Follow", follow),
        ),
        page.message(follow),
        html.tag("div", *troubles, _legend(names, followers), id="metric-sources"),
        html.tag("div", _differences(page.runs, [*followers]), id="differences"),
        row(
            slider("smoothing", "Smoothing of the trend", 0.6, 0, _MOST_SMOOTHING, 0.01),
            box("from", "From step", placeholder="first"),
            box("to", "To step", placeholder="last"),
            button("Show all steps", sets={"from": None, "to": None}),
            table if drawn else "",
        ),
        _footnote(absent) if drawn else html.empty(_nothing(names)),
    )


def _plotted(page: Page, offered: list[str]) -> list[str]:
    with suppress(ValueError):
        if isinstance(names := json.loads(page.get("plots")), list):
            return [*map(str, names)][:MAX_RUNS]
    return [name for name in (picked_run(page), page.get("run") + WARM_START) if name in offered]


def _plot(page: Page, names: list[str]) -> list[str]:
    names = [*dict.fromkeys(names)][-MAX_RUNS:]
    page.set("plots", json.dumps(names))
    return names


@action
def follow(page: Page) -> None:
    _plot(page, [*_plotted(page, watchlist_of(page.runs).names()), wandb_path(page.get("wandb"))])
    page.set("wandb", None)


def _number(page: Page, name: str, default: float) -> float:
    with suppress(ValueError):
        if math.isfinite(number := float(page.get(name))):
            return number
    return default


def _legend(names: list[str], followers: dict[str, MetricsFollower]) -> Html:
    entries, places = [], [*followers]
    for name in names:
        swatch = html.tag(
            "i", classes=f"swatch series-{places.index(name) if name in places else ''}"
        )
        source = f"from {followers[name].source}" if name in followers else ""
        rest = {"plots": json.dumps([each for each in names if each != name])}
        remove = button("×", sets=rest, kind="small", aria_label=f"Remove {name}")
        words = html.tag(
            "span", html.tag("b", name), " ", html.tag("span", source, classes="muted")
        )
        entries.append(html.tag("span", swatch, words, remove))
    return html.div("legend", *entries)


def _differences(runs: Path, names: list[str]) -> Html:
    """A run that is only on W&B has no settings here."""
    found = {}
    for name in dict.fromkeys(each.removesuffix(WARM_START) for each in names):
        with suppress(InputError, ValueError):
            found[name] = flat_settings(RunFolder(run_path(runs, name)).settings())
    if len(found) < 2:
        return Html()
    rows = [
        [key, *(html.shortened(html.as_text(each[key]), 200) for each in found.values())]
        for key in next(iter(found.values()))
        if key != "name" and len({html.as_text(each[key]) for each in found.values()}) > 1
    ]
    same = html.muted("These runs have the same settings.")
    return html.table(["Settings that differ", *found], rows) if rows else same


def _nothing(names: list[str]) -> str:
    if names:
        return "There are no steps yet. The plots appear with the first one."
    return "Add a run above, or start one in the Start tab."


def _footnote(absent: list[str]) -> Html:
    note = (
        "The thin line has the logged values, and the pale one is their trend. Point at a plot to "
        "read them, and drag across it to zoom."
    )
    if absent:
        note += f" Not logged so far: {', '.join(absent)}."
    if "KL" in absent:
        note += " KL is measured only when grpo.beta is above 0."
    return html.muted(note)
