"""The Runs and Rollouts tabs, in a browser."""

import re

import pytest
from playwright.sync_api import expect

from art_unsloth.runs import files
from tests.dashboard.page.steps import LONG, MARKUP, box, open_tab, press, visit
from tests.written_runs import rollout, write_rollouts, write_run

pytestmark = pytest.mark.slow

GAIN = {"metric": "correctness", "n": 64, "before": 0.1, "after": 0.9, "interval": [0.6, 0.9]}


def test_markup_stays_text_in_every_tab(page, dashboard, requested):
    name = "<img src=planted.png> ${1}"
    folder = write_run(dashboard.runs / name, status="failed", error=MARKUP)
    folder.log.write_text(f"{MARKUP} {dashboard.key}")
    folder.log_metrics(4, {f"rewards/{MARKUP}/mean": 1.0})
    files.append_rows(folder.alarms, [{"step": 1, "cause": MARKUP, "fix": MARKUP}])
    call = {"function": {"name": MARKUP, "arguments": {"query": MARKUP}}}
    turns = [
        {"role": "assistant", "content": MARKUP, "tool_calls": [call]},
        {"role": "tool", "name": MARKUP, "content": MARKUP},
    ]
    row = rollout(1, completion=turns, answer=MARKUP, reasons={"correctness": MARKUP})
    write_rollouts(folder, row)

    visit(page, dashboard, "runs", run=name)
    expect(page.locator("#run-details")).to_contain_text(MARKUP)
    expect(page.locator("#run-log")).to_contain_text(MARKUP)
    assert dashboard.key not in page.content()
    open_tab(page, "Metrics")
    expect(page.locator("#metric-plots")).to_contain_text(MARKUP)
    page.locator(".plot .nsewdrag").first.hover(force=True)
    expect(page.locator(".hoverlayer").first).to_contain_text(name)
    open_tab(page, "Rollouts")
    expect(page.locator(".rollout .turn div").first).to_have_text(MARKUP)
    expect(page.locator(".rollout .turn.tool")).to_have_count(2)
    assert page.evaluate("window.wasRun") is None
    assert not [url for url in requested if "/planted" in url]


def test_what_is_picked_or_typed_for_one_run_stays_with_it(page, dashboard):
    for name in "AB":
        write_rollouts(write_run(dashboard.runs / name), rollout(1, text=f"From {name}."))
    visit(page, dashboard, "runs")
    press(page, "A")
    open_tab(page, "Rollouts")
    box(page, "Run to read").select_option("B")
    expect(page.locator(".rollout")).to_contain_text("From B.")
    open_tab(page, "Runs")
    press(page, "See rollouts")
    expect(page.locator(".rollout")).to_contain_text("From A.")
    open_tab(page, "Runs")
    box(page, "Resume up to step").fill("12")
    press(page, "B")
    expect(page.locator("#run-details h2")).to_have_text("B")
    expect(box(page, "Resume up to step")).to_have_value("")


def test_a_refused_resume_leaves_a_finished_run_as_it_was(page, dashboard):
    folder = write_run(dashboard.runs / "done", status="finished")
    folder.config.write_text("extends: smol-demo\ndata: {train: gone.csv}")
    files.write_json(folder.summary, {"eval": GAIN, "steps": 3})
    visit(page, dashboard, "runs", run="done")
    box(page, "Resume up to step").fill("20")
    press(page, "Resume")
    details = page.locator("#run-details")
    expect(details).to_contain_text("The last resume was refused")
    expect(details.locator(".run-title .badge")).to_have_text("finished")
    expect(details).to_contain_text("0.100 → 0.900")
    expect(box(page, "Resume up to step")).to_have_value("20")
    press(page, "Change “Training tasks”")
    expect(box(page, "Training tasks data.train")).to_be_focused()


def test_rollouts_are_filtered_and_searched(page, dashboard):
    write_rollouts(
        write_run(dashboard.runs / "mixed"),
        *(rollout(1, text=f"Dead end {number}.") for number in range(3)),
        *(rollout(s, total=t, text=f"Scored {t}.") for s in (2, 3) for t in (0, 1)),
    )
    visit(page, dashboard, "rollouts", run="mixed")
    replies = page.locator(".rollout .turn div")
    expect(replies).to_have_text(["Scored 1.", "Scored 0."])
    box(page, "Show").select_option("worst")
    expect(replies).to_have_text(["Scored 0."])
    box(page, "Show").select_option("dead")
    press(page, "Earlier")
    expect(page.locator("#rollout-step")).to_contain_text("Step 1 of 3")


def test_a_sweep_is_started_and_shown_with_its_trials(page, dashboard, tiny_qwen):
    (dashboard.presets / "tiny.yaml").write_text(
        f"extends: smol-demo\nmodel: {{name: {tiny_qwen}}}\nwandb: {{mode: disabled}}\n"
        "eval: {size: 4, retention: false, max_completion_length: 4}\nhealth: {audit: false}\n"
        "grpo: {num_generations: 2, per_device_train_batch_size: 2, max_completion_length: 4,\n"
        "       rescue: off}"
    )
    visit(page, dashboard, "runs", preset="tiny")
    box(page, "Method").select_option("sweep")
    box(page, "Steps").fill("4")
    press(page, "Start")
    expect(page.locator("#run-details .run-title")).to_contain_text("tiny-")
    expect(page.locator("#run-details .run-title")).to_contain_text("finished", timeout=LONG)
    expect(page.locator("#sweep tbody tr")).to_have_count(3)
    expect(page.locator("#sweep .badge")).to_have_text("winner")
    press(page, "Use or download it")
    expect(box(page, "Run to use")).to_have_value(re.compile(r"^tiny-.*/"))
    open_tab(page, "Runs")
    press(page, "See metrics")
    expect(page.locator(".legend b")).to_have_count(3)
    expect(page.locator("#differences tbody td").first).to_have_text("grpo.learning_rate")


def test_no_tab_is_wider_than_a_phone_and_no_word_in_a_table_is_split(page, dashboard):
    folder = write_run(dashboard.runs / "narrow", status="finished")
    summary = {"eval": GAIN, "warm_start": GAIN, "steps": 3, "classes": dict.fromkeys("ab", GAIN)}
    files.write_json(folder.summary, summary)
    write_rollouts(folder, rollout(1))
    page.set_viewport_size({"width": 390, "height": 800})
    for tab in ("start", "presets", "lab", "metrics", "rollouts", "use", "runs"):
        visit(page, dashboard, tab, run="narrow")
        expect(page.locator(f"#{tab}-tab .field").first).to_be_visible()
        edges = "all => all.map((each) => each.getBoundingClientRect().right)"
        assert max(page.locator(".panel :is(.field, .card, td):visible").evaluate_all(edges)) <= 390
    heights = page.locator("#stages td").evaluate_all("all => all.map((td) => td.offsetHeight)")
    assert heights and max(heights) < 30
