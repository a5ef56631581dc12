"""The Reward lab tab: see what a preset's rewards make of a group, before training on them."""

import json
import math

from art_unsloth.dashboard import html, launch, runs
from art_unsloth.dashboard.controls import (
    box,
    button,
    finding,
    fold,
    grid,
    row,
    select,
    slider,
    waiting,
)
from art_unsloth.dashboard.html import Html
from art_unsloth.dashboard.lab import (
    GROUP,
    OF_RUN,
    OWNER,
    SAMPLED,
    TYPED_COMPLETIONS,
    TYPED_TASK,
    Lab,
    loading,
)
from art_unsloth.dashboard.page import Page, action
from art_unsloth.dashboard.presets import list_presets
from art_unsloth.dashboard.results import Result
from art_unsloth.dashboard.tabs import panels, picked_preset, picking_preset
from art_unsloth.dashboard.tabs.rollouts import rollout_card
from art_unsloth.envs.tasks import BUILT_IN_TASKS
from art_unsloth.errors import InputError, Problem
from art_unsloth.rewards.scoring import is_dead
from art_unsloth.runs.files import Row
from art_unsloth.types import Rollout, Task

_WAITING = {
    "score": "Scoring…",
    "play": "Playing the episodes…",
    "sample": "Loading the model and sampling a group. The first time can take minutes…",
}
_DEAD = "This group is dead: every total is the same, so GRPO would learn nothing from it."
_REPLY_CHARACTERS = 300


def view(page: Page) -> Html:
    sources = {name: name for name in list_presets(page.presets)}
    past = [name for name in runs.run_names(page.runs) if not runs.is_sweep(page.runs / name)]
    sources |= {OF_RUN + name: f"the run {name}" for name in past}
    picker = select("lab", "Rewards of", sources, _source(page), sets={"task": None})
    try:
        lab, read = _lab(page)
    except InputError as error:
        return html.div("stack", row(picker), html.problems(error.problems))
    if not read.is_running and _take_sample(lab):
        lab, read = _lab(page)
    inputs = html.div("stack", _task(lab, read, picker), _completions(lab, past, read.is_running))
    return html.div("columns lab", inputs, html.div("stack beside", _ranking(lab), _audit(lab)))


def _take_sample(lab: Lab) -> bool:
    """A new one fills the boxes, except those that were typed in while it was being made."""
    page, name = lab.page, lab.page.get("result/lab")
    if page.get("lab/kind") != "sample" or page.get(SAMPLED) == name:
        return False
    if not ((sampled := lab.result("lab", "sample")) and sampled.value):
        return False
    if sampled.is_old:
        page.stop("lab")
        return True
    before = json.loads(page.get("lab/typed", "{}")).items() & page.under(TYPED_COMPLETIONS).items()
    page.update({SAMPLED: name, **{TYPED_COMPLETIONS + number: None for number, _ in before}})
    return True


def _source(page: Page) -> str:
    return page.get("lab") or picked_preset(page)


def _lab(page: Page) -> tuple[Lab, Result]:
    if page.get(OWNER) not in ("", _source(page)):
        page.update({GROUP: None, TYPED_TASK: None})
    page.set(OWNER, _source(page))
    lab = Lab(page, _source(page))
    read = panels.followed_tasks(page, "lab", lab.settings)
    lab.tasks = read.value["tasks"] if read.value else []
    return lab, read


def _task(lab: Lab, read: Result, picker: Html) -> Html:
    page, texts, typed = lab.page, lab.task_texts(), lab.typed()
    labels = (Task(**each).question or f"Seed {each['seed']}" for each in lab.tasks)
    choices = {str(n): f"{n + 1}. {html.shortened(text, 60)}" for n, text in enumerate(labels)}
    if lab.of_run:
        choices = {"": "that of the loaded group"} | choices
    afresh = dict.fromkeys((TYPED_TASK, GROUP))
    notes = [waiting(read, "Reading the tasks…")] if read.is_running else []
    notes.append(finding(read, "", html.problems(panels.task_problems(read))))
    if page.get(f"draft/preset/{lab.source}/text"):
        notes.append(html.notice("The lab uses the saved preset, without your changes.", "warn"))
    if typed:
        notes.append(
            row(button("Undo my changes to the task", sets={TYPED_TASK: None}, kind="small"))
        )
    system = (each["content"] for each in lab.picked_task["prompt"] if each["role"] == "system")
    return html.card(
        "1. Task",
        "Pick one of the preset's tasks, or type your own.",
        grid(picker, select("task", "Sample task", choices, next(iter(choices), ""), sets=afresh)),
        html.tag("div", *notes, id="lab-message"),
        html.div("", *(html.notice(f"System prompt: {each}") for each in system)),
        box(TYPED_TASK + "prompt", "Prompt", texts["prompt"], lines=3),
        box(TYPED_TASK + "answer", "Right answer", texts["answer"]),
        fold(
            "columns",
            "Other columns and time limit",
            box(TYPED_TASK + "columns", "Other columns, as JSON", texts["columns"], lines=2),
            box("lab/seconds", "Time limit for scoring, in seconds", "30"),
            is_open=bool(_stale_columns(lab)),
        ),
    )


def _stale_columns(lab: Lab) -> list[str]:
    """Those that may still describe the picked task, although another was typed over it."""
    typed, task = lab.typed(), lab.picked_task
    if not typed or "columns" in typed:
        return []
    shown = (Task(task["prompt"]).question, task["answer"])
    return [k for k, v in task["info"].items() if k not in ("prompt", "answer") and v not in shown]


def _completions(lab: Lab, past: list[str], is_reading: bool) -> Html:
    page, texts = lab.page, lab.completion_texts()
    boxes = (
        box(f"{TYPED_COMPLETIONS}{number}", f"Completion {number}", text, lines=2)
        for number, text in enumerate(texts, 1)
    )
    env, built_in = lab.settings["env"], BUILT_IN_TASKS.get(str(lab.settings["data"]["train"]))
    has_turns = any(env[key] for key in ("use", "agent", "command", "mcp", "tools"))
    has_turns = has_turns or bool(built_in and built_in.env != "single_turn")
    turns = (
        " Play sends them to the environment or the agent, in the model's place. Put a line of "
        "--- between the replies of one episode."
    )
    return html.card(
        "2. Completions",
        "Replies that a model might give, good and bad." + turns * has_turns,
        html.div("stack", *boxes),
        row(
            button("Score", begin, "score", kind="primary", disabled=is_reading),
            button("Play", begin, "play", disabled=is_reading) if has_turns else "",
            button("Sample from the model", begin, "sample", disabled=is_reading),
            button("Add a completion", sets={f"{TYPED_COMPLETIONS}{len(texts) + 1}": ""}),
        ),
        page.message(begin),
        fold(
            "past",
            "Load from a past run",
            row(
                select("lab/past", "Past run", past, next(iter(past), "")),
                box("lab/step", "At step", placeholder="last"),
                box("lab/number", "Group number", placeholder="1"),
                button("Load", load_past, next(iter(past), "")),
            ),
            page.message(load_past),
        ),
    )


@action
def begin(page: Page, kind: str) -> None:
    lab, read = _lab(page)
    if read.is_running:
        raise InputError("The tasks have changed, and are being read.", "Try again in a moment.")
    job = lab.job(kind)
    page.stop("lab")
    if kind == "sample" and not page.share_gpu:
        launch.require_free_gpu(page.runs, lab.settings["model"]["device"])
    page.start("lab", job)
    numbers = json.dumps([*lab.completions()] if kind != "sample" else [])
    page.update({"lab/kind": kind, "lab/numbers": numbers, "lab/scored-with": lab.weights_prefix})
    page.set("lab/typed", json.dumps(page.under(TYPED_COMPLETIONS)))


@action
def load_past(page: Page, newest: str) -> None:
    path = runs.run_path(page.runs, run := page.get("lab/past", newest))
    if not (steps := runs.step_range(path)):
        raise InputError(f"{run} has no rollouts.", "Wait for its first step, or pick another.")
    typed, number = page.number("lab/step", "a step", 0), page.number("lab/number", "a group") or 1
    if not (groups := runs.read_groups(path, step := steps[1] if typed is None else typed)):
        fix = f"Give a step from {steps[0]} to {steps[1]}."
        raise InputError(f"{run} has no rollouts at step {step}.", fix)
    if number > len(groups):
        fix = f"Give a number from 1 to {len(groups)}."
        raise InputError(f"Step {step} has no group {number}.", fix)
    page.update(loading(run, step, number - 1))


def _ranking(lab: Lab) -> Html:
    page, scored, parts = lab.page, lab.scored, []
    if columns := _stale_columns(lab):
        words = (
            f"You typed your own task, but these columns are still the picked task's: "
            f"{', '.join(columns)}. A reward that reads them scores that task. Change them too."
        )
        parts.append(html.notice(words, "warn"))
    if scored is None:
        body = html.empty("Type a good and a bad completion and press Score, to see which wins.")
    elif scored.is_running:
        body = waiting(scored, _WAITING[page.get("lab/kind", "score")], "lab")
    else:
        table = _table(lab, scored.value) if scored.value else html.problems(scored.problems)
        body = finding(scored, "Score again.", table)
    weights = html.div("")
    if scored and lab.shows_weights:
        weights = _weights(lab, scored.value)
    return html.card(
        "3. Ranking",
        "Training moves the model toward those with a positive advantage.",
        html.tag("div", html.div("", *parts), body, id="lab-ranking"),
        weights,
    )


def _table(lab: Lab, scored: Row) -> Html:
    def score(rollout: Rollout, name: str) -> Html:
        value, reason = rollout.scores.get(name), rollout.reasons.get(name, "")
        shown = html.badge("unscored") if value is None else f"{value:.2f}"
        return html.join(shown, html.muted(html.shortened(reason, _REPLY_CHARACTERS)))

    ranked, weights = lab.ranking(scored), scored["weights"] | lab.moved_weights()
    names = [*dict.fromkeys(name for _, rollout in ranked for name in rollout.scores)]
    numbers = json.loads(lab.page.get("lab/numbers", "[]")) or range(1, len(ranked) + 1)
    rows, notes = [], []
    for place, rollout in ranked:
        cells = [numbers[place], html.shortened(rollout.text, _REPLY_CHARACTERS)]
        cells += [score(rollout, name) for name in names]
        cells += [html.tag("b", f"{rollout.total:.2f}"), html.advantage_badge(rollout.advantage)]
        rows.append(cells)
    if len(rows) == 1:
        notes.append(html.notice("GRPO learns by comparing, so add a second completion."))
    elif is_dead([rollout for _, rollout in ranked]):
        notes.append(html.notice(_DEAD, "warn"))
    if missing := [name for name in weights if name not in names]:
        cause = f"{', '.join(missing)} cannot score this task, which lacks the columns for it."
        notes.append(html.notice(f"{cause} Start from one of the preset's tasks.", "warn"))
    weighted = (f"{name} × {weights.get(name, 1):g}" for name in names)
    table = html.table(["#", "Completion", *weighted, "Total", "Advantage"], rows)
    if not any(len(row["completion"]) > 1 or row.get("error") for row in scored["rows"]):
        return html.join(*notes, table)
    totals = ({"total": each.total, "advantage": each.advantage} for _, each in ranked)
    cards = (rollout_card(scored["rows"][n] | x) for (n, _), x in zip(ranked, totals, strict=True))
    return html.join(*notes, table, html.div("rollout-cards", *cards))


def _weights(lab: Lab, scored: Row) -> Html:
    sliders = []
    for name, weight in scored["weights"].items():
        if name not in scored["fixed"]:
            reach, label = max(2, math.ceil(2 * abs(weight))), f"Weight of {name}"
            sliders.append(slider(lab.weights_prefix + name, label, weight, -reach, reach, 0.05))
    review = row(button("Review and save the weights", sets={"saving": "lab", "save-as": None}))
    if lab.page.get("saving") == "lab":
        draft = lab.with_weights()
        review = panels.save_panel(lab.page, draft, draft.name_to_save_as, save)
    return html.div("stack", grid(*sliders), review)


@action
def save(page: Page, suggested: str) -> None:
    lab, _ = _lab(page)
    panels.save_as(page, draft := lab.with_weights(), suggested)
    kept = {"task": page.state.get("task"), OWNER: draft.name}
    page.update({lab.weights_prefix: None, **picking_preset(draft.name), **kept})
    page.say(begin, [Problem(f"Saved the weights in {draft.name}.", "")], "good")


@action
def audit(page: Page) -> None:
    page.start("audit", _lab(page)[0].job("audit"))


def _audit(lab: Lab) -> Html:
    result, body = lab.result("audit", "audit"), Html()
    if result and result.is_running:
        body = waiting(result, "Trying to cheat the rewards…", "audit")
    elif result:
        report = _report(result.value) if result.value else html.problems(result.problems)
        body = finding(result, "Run the audit again.", report)
    return html.card(
        "4. Audit",
        "It tries empty, padded and other junk replies before a model does.",
        row(button("Run the audit", audit)),
        lab.page.message(audit),
        html.tag("div", body, id="lab-audit"),
    )


def _report(report: Row) -> Html:
    findings = [
        Problem(
            f"{each['cause']}\nTask: {each['task']}\nReply: {html.shortened(each['reply'], 200)}",
            each["fix"],
            ", ".join(each["rewards"]),
        )
        for each in report["findings"]
    ]
    names = list(next(iter(report["scores"].values()), ()))
    if len(names) < 2:  # the total is always there
        verdict = html.notice(
            "Not tested: none of these rewards can score a written reply.", "warn"
        )
    elif report["untested"]:
        verdict = html.notice("No junk reply paid off, but some things were not tested.")
    else:
        verdict = html.notice("No findings: no junk reply paid off.", "good")
    untested = [html.notice(f"Not tested: {note}") for note in report["untested"]]
    rows = [
        [probe, *("–" if row[name] is None else f"{row[name]:.2f}" for name in names)]
        for probe, row in report["scores"].items()
    ]
    table = html.table([f"Mean over {report['tasks']} tasks", *names], rows) if names[1:] else ""
    return html.join(html.problems(findings) or verdict, *untested, table)
