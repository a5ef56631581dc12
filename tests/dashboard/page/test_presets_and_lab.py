import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from art_unsloth.config import load_config

pytestmark = pytest.mark.slow

MARKUP = "<script>window.ran = 1</script><img src=/seen> ![x](/seen.png) ${window.ran = 1} {{a}}"
REWARD = """\
import os, time
import art_unsloth as au
from art_unsloth.types import Score

@au.reward
def wordy(rollout):
    if rollout.text == "raise":
        raise ValueError(os.environ["OPENAI_API_KEY"])
    while rollout.text == "hang":
        time.sleep(1)
    return Score(len(rollout.text) > 10, rollout.text)
"""


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def open_in_the_lab(page, dashboard, preset):
    page.goto(dashboard.url)
    expect(page.get_by_label("lora.r")).to_have_value("16")
    page.get_by_label("Preset", exact=True).first.click()
    page.get_by_role("option", name=preset).click()
    expect(page.get_by_text(f"--config presets/{preset}.yaml")).to_be_visible()
    page.get_by_role("tab", name="Reward lab").click()


def test_a_preset_is_edited_as_a_form_and_as_yaml_and_saved(page, dashboard):
    page.goto(dashboard.url)
    rank, editor = page.get_by_label("lora.r"), page.locator("#presets-tab .cm-content")
    expect(rank).to_have_value("16")
    rank.fill("0")
    expect(page.locator("#lora-r .notice")).to_contain_text("cannot be used")
    rank.fill("")
    rank.press_sequentially("128")
    expect(editor).to_contain_text("r: 128")
    expect(page.locator("#lora-r .notice")).to_have_count(0)

    editor.press("Control+End")
    page.keyboard.insert_text("\nwandb: {project: typed}")
    expect(page.get_by_label("wandb.project")).to_have_value("typed")
    page.get_by_label("model.load_in_4bit").click()
    page.get_by_role("option", name="auto").click()
    page.get_by_label("Reward 1").fill("format")
    page.get_by_label("Weight 1").fill("0.5")

    press(page, "Review and save")
    expect(page.locator(".diff-line.bad").last).to_contain_text("r: 16")
    expect(page.locator(".diff-line.good").last).to_contain_text("{use: format, weight: 0.5}")
    assert not list(dashboard.presets.glob("my-*"))
    press(page, "Save")
    expect(page.get_by_text("--config presets/my-smol-demo.yaml")).to_be_visible()
    saved = dashboard.presets / "my-smol-demo.yaml"
    config = load_config(saved)
    assert (config.lora.r, config.wandb.project) == (128, "typed")
    assert config.model.load_in_4bit == "auto"
    assert "# high, because the run is short" in saved.read_text()


def test_the_lab_scores_and_outlives_its_rewards(page, dashboard, requested):
    (dashboard.presets / "own.py").write_text(REWARD)
    preset = dashboard.presets / "wordy.yaml"
    preset.write_text(
        "extends: smol-demo\nrewards: [correctness, {use: own.py:wordy, weight: 0.5}]"
    )
    run = dashboard.runs / "past"
    run.mkdir()
    (run / "run.json").write_text('{"status": "finished"}')
    task = {"step": 1, "group": 0, "prompt": [{"role": "user", "content": MARKUP}], "answer": "4"}
    rows = [{**task, "completion": [{"role": "assistant", "content": c}]} for c in ("4", MARKUP)]
    (run / "rollouts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    open_in_the_lab(page, dashboard, "wordy")
    expect(page.get_by_label("Right answer")).not_to_have_value("")
    page.get_by_role("button", name="Load from a past run").click()
    expect(page.get_by_label("Past run")).to_have_value("past")
    press(page, "Load")
    expect(page.get_by_label("Completion 2")).to_have_value(MARKUP)

    press(page, "Score")
    best = page.locator("#lab-ranking tbody tr").first.locator("td")
    expect(best.nth(1)).to_have_text("4")
    page.get_by_label("number input for Weight of wordy").fill("2")
    expect(best.nth(1)).to_have_text(MARKUP)
    expect(best.nth(3)).to_have_text(f"1.00{MARKUP}")
    press(page, "Review and save the weights")
    press(page, "Save")
    message = page.locator("#lab-message")
    expect(message).to_contain_text("Saved")
    assert load_config(preset).rewards[1].weight == 2

    page.get_by_label("Completion 1").fill("raise")
    press(page, "Score")
    expect(message).to_contain_text("ValueError: [hidden] (own.py, line 8)")
    page.get_by_role("button", name="Other columns and time limit").click()
    page.get_by_label("Time limit").fill("2")
    page.get_by_label("Completion 1").fill("hang")
    press(page, "Score")
    expect(message).to_contain_text("It hung in wordy (own.py")
    press(page, "Run the audit")
    expect(page.locator("#lab-audit")).to_contain_text("Mean over")

    assert page.evaluate("window.ran") is None
    assert not [url for url in requested if "seen" in url]
    assert dashboard.key not in page.content()
    assert "libtorch" not in Path(f"/proc/{dashboard.process.pid}/maps").read_text()


def test_the_lab_takes_the_tasks_of_a_preset_that_was_fixed_or_changed(page, dashboard):
    preset = dashboard.presets / "own-tasks.yaml"
    preset.write_text("extends: smol-demo\ndata: {train: late.csv}")
    open_in_the_lab(page, dashboard, "own-tasks")
    expect(page.locator("#lab-message")).to_contain_text("late.csv")

    def come_back():
        page.get_by_role("tab", name="Presets").click()
        page.get_by_role("tab", name="Reward lab").click()

    (dashboard.presets / "late.csv").write_text("prompt,answer\n2 + 2?,4\n")
    come_back()
    expect(page.get_by_label("Right answer")).to_have_value("4")
    preset.write_text("extends: smol-frozenlake")
    come_back()
    expect(page.get_by_label("Sample task")).to_have_value(re.compile(r"1\. Seed \d+"))


def test_the_memory_bar_moves_as_settings_change(page, dashboard):
    page.goto(dashboard.url)
    plan = page.locator("#preset-memory")
    expect(plan).to_contain_text("4,884,480 trainable parameters")
    page.get_by_label("lora.r").fill("32")
    expect(plan).to_contain_text("9,768,960 trainable parameters")
    page.get_by_label("Plan for a GPU").fill("2")
    expect(plan).to_contain_text("does not fit")
    expect(plan.locator(".memory-bar i")).to_have_count(6)
