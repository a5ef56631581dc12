"""The Runs, Metrics and Rollouts tabs, in a browser."""

import re

import pytest
from playwright.sync_api import expect

from art_unsloth.dashboard.runs import find_process, list_runs
from art_unsloth.runs import files
from art_unsloth.runs.files import last_step, read_rows
from tests.written_runs import rollout, write_rollouts, write_run

pytestmark = pytest.mark.slow

MARKUP = (
    "<script>window.wasRun = 1</script> ![a](/planted.png) "
    "<img src=/planted.png onerror='window.wasRun = 1'> ${window.wasRun = 1} {{value}} @children"
)
LONG = 150_000  # milliseconds, for a model to load


def open_tab(page, name):
    page.get_by_role("tab", name=name, exact=True).click()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def pick_run(page, dashboard, name):
    page.goto(dashboard.url)
    open_tab(page, "Runs")
    page.locator("#run-table").get_by_role("button", name=name, exact=True).click()
    expect(page.locator("#run-details h2")).to_have_text(name)


def reward_points(page):
    line = page.locator(".plot").first.locator("polyline.smoothed")
    return len(line.get_attribute("points", timeout=LONG).split())


@pytest.fixture
def short_preset(dashboard, smol):
    (dashboard.presets / "short.yaml").write_text(
        f"extends: smol-demo\nmodel: {{name: {smol}, device: cpu}}\n"
        "eval: {size: 0, retention: false}\n"
        "grpo: {num_generations: 2, per_device_train_batch_size: 2, max_completion_length: 4,\n"
        "       max_steps: 5000, save_steps: 5000, rescue: off}\nhealth: {audit: false}\n"
    )
    yield "short"
    for run in list_runs(dashboard.runs):
        if process := find_process(run.path):
            process.kill()


def test_a_preset_that_is_picked_while_the_page_loads_stays(page, dashboard):
    held = []
    page.route("**/queue/join*", lambda request: held.append(request), times=1)
    page.goto(dashboard.url)
    open_tab(page, "Runs")
    page.get_by_label("Preset to run").click()
    page.get_by_role("option", name="qwen-7b", exact=True).click()
    held[0].continue_()
    open_tab(page, "Presets")
    expect(page.get_by_text("--preset smol-demo")).to_be_visible()
    open_tab(page, "Runs")
    page.wait_for_timeout(1000)  # for whatever the opening of that preset sets off
    expect(page.get_by_label("Preset to run")).to_have_value("qwen-7b")


def test_a_real_run_is_started_watched_stopped_resumed_and_read(page, dashboard, short_preset):
    page.goto(dashboard.url)
    open_tab(page, "Runs")
    page.get_by_label("Preset to run").click()
    page.get_by_role("option", name=short_preset, exact=True).click()
    press(page, "Start")
    title = page.locator("#run-details .run-title")
    expect(title).to_contain_text(re.compile("short-.*(starting|running)"))
    folder = dashboard.runs / title.locator("h2").inner_text()

    press(page, "See metrics")
    seen = reward_points(page)
    expect(page.locator("#metric-sources")).to_contain_text("metrics.jsonl")
    page.wait_for_function(
        "n => document.querySelector('.plot polyline.smoothed').points.length > n", arg=seen
    )

    open_tab(page, "Runs")
    press(page, "Stop")
    expect(title).to_contain_text("stopped", timeout=LONG)
    expect(page.locator("#run-log")).to_contain_text("The run is saved up to step")
    assert "The run is saved up to step" in (folder / "run.log").read_text()
    goal = last_step(folder / "metrics.jsonl") + 2
    page.get_by_placeholder("Resume up to step").fill(str(goal))
    press(page, "Resume")
    expect(title).to_contain_text("finished", timeout=LONG)
    expect(page.locator("#run-table .picked")).to_contain_text(f"{goal} / {goal}")
    assert [row["step"] for row in read_rows(folder / "metrics.jsonl")] == [*range(1, goal + 1)]

    press(page, "See rollouts")
    expect(page.locator("#rollout-step")).to_contain_text(f"Step {goal} of {goal}")
    expect(page.locator(".rollout")).to_have_count(2)
    last = [*read_rows(folder / "rollouts.jsonl")][-1]
    expect(page.locator(".group-task")).to_contain_text(last["prompt"][-1]["content"])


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

    pick_run(page, dashboard, name)
    expect(page.locator("#run-details")).to_contain_text(MARKUP)
    expect(page.locator("#run-log")).to_contain_text(MARKUP)
    assert dashboard.key not in page.content()
    open_tab(page, "Metrics")
    expect(page.locator("#metric-sources")).to_contain_text(name)
    expect(page.locator("#metric-plots")).to_contain_text(MARKUP)
    open_tab(page, "Rollouts")
    expect(page.locator(".rollout .turn div").first).to_have_text(MARKUP)
    expect(page.locator(".rollout .turn.tool")).to_have_count(2)
    assert page.evaluate("window.wasRun") is None
    assert not [url for url in requested if "planted" in url]


def test_a_new_step_shows_in_five_seconds_and_a_bad_address_leaves_the_plots(page, dashboard):
    folder = write_run(dashboard.runs / "growing")
    pick_run(page, dashboard, "growing")
    press(page, "See metrics")
    expect(page.locator("#metric-sources")).to_contain_text("growing")
    dots = page.locator(".plot").first.locator("circle")
    expect(dots).to_have_count(3)
    folder.log_metrics(4, {"reward": 0.4})
    expect(dots).to_have_count(4, timeout=5000)
    page.get_by_label("Or a run on W&B").fill("nonsense")
    press(page, "Follow")
    expect(page.locator("#metrics-tab")).to_contain_text("entity/project/run-id")
    expect(dots).to_have_count(4)


def test_a_tab_refreshes_only_while_it_is_open(page, dashboard, requested):
    folder = write_run(dashboard.runs / "idle")
    pick_run(page, dashboard, "idle")
    folder.record(status="failed", error="The disk is full.")
    expect(page.locator("#run-details")).to_contain_text("The disk is full.")
    open_tab(page, "Presets")
    for _ in range(5):  # refreshes that were under way may come first
        requested.clear()
        page.wait_for_timeout(3000)
        if not any("queue/join" in url for url in requested):
            return
    pytest.fail("The page never fell quiet.")


def test_rollouts_are_filtered_searched_and_sent_to_the_lab(page, dashboard):
    folder = write_run(dashboard.runs / "mixed")
    write_rollouts(
        folder,
        *(rollout(1, text=f"Dead end {number}.") for number in range(3)),
        *(rollout(s, total=t, text=f"Scored {t}.") for s in (2, 3) for t in (0, 1)),
    )
    pick_run(page, dashboard, "mixed")
    open_tab(page, "Rollouts")
    replies = page.locator(".rollout .turn div")
    expect(replies).to_have_text(["Scored 1.", "Scored 0."])
    page.get_by_role("radio", name="worst").check()
    expect(replies).to_have_text(["Scored 0."])
    page.get_by_role("radio", name="dead").check()
    press(page, "Earlier")
    expect(page.locator("#rollout-step")).to_contain_text("Step 1 of 3")
    press(page, "Send to the lab")
    expect(page.get_by_role("tab", name="Reward lab")).to_have_attribute("aria-selected", "true")
    page.wait_for_function(
        "[...document.querySelectorAll('#lab-tab textarea')].some(t => t.value.includes('end 2.'))"
    )
