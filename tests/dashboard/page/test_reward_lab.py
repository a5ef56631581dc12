"""The Reward lab tab, in a browser."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from art_unsloth.config import load_config
from tests.dashboard.page.steps import LONG, MARKUP, box, open_tab, press, visit
from tests.written_runs import rollout, write_rollouts, write_run

pytestmark = pytest.mark.slow

OLD = "This result is old"
REWARD = """\
import os
import art_unsloth as au

@au.reward
def wordy(rollout):
    if rollout.text == "raise":
        raise ValueError(os.environ["OPENAI_API_KEY"])
    return au.Score(len(rollout.text) > 10, rollout.text)
"""
AGENT = """\
def solve(task, client):
    ask = lambda text: client.chat.completions.create(
        model="any", messages=[{"role": "user", "content": text}]
    ).choices[0].message.content
    return ask("Sum up: " + ask(task.question))
"""


def score(page, *completions, button="Score"):
    for number, text in enumerate(completions, 1):
        box(page, f"Completion {number}").fill(text)
    press(page, button)
    return page.locator("#lab-ranking")


def test_a_runs_group_is_scored_by_the_runs_own_rewards(page, dashboard, requested):
    (own := dashboard.presets / "own.py").write_text(REWARD)
    folder = write_run(dashboard.runs / "past")
    folder.config.write_text(
        f"name: wordy\nrewards: [correctness, {{use: '{own}:wordy', weight: 0.5}}]"
    )
    prompt = [{"role": "user", "content": MARKUP}]
    write_rollouts(folder, *(rollout(1, text=text, prompt=prompt) for text in ("4", MARKUP)))
    visit(page, dashboard, "rollouts", run="past")
    press(page, "Send to the lab")
    expect(page.get_by_role("tab", name="Reward lab")).to_have_attribute("aria-selected", "true")
    expect(box(page, "Completion 2")).to_have_value(MARKUP)

    best = score(page).locator("tbody tr").first.locator("td")
    expect(best.nth(1)).to_have_text("4")
    press(page, "Run the audit")
    expect(audit := page.locator("#lab-audit")).to_contain_text("Mean over")
    box(page, "Weight of wordy").fill("2")
    expect(best.nth(3)).to_have_text(f"1.00{MARKUP}")
    press(page, "Review and save the weights")
    press(page, "Save")
    expect(page.get_by_text("Saved the weights")).to_be_visible()
    assert load_config(dashboard.presets / "wordy.yaml").rewards[1].weight == 2
    expect(audit).to_contain_text(OLD)

    expect(score(page, "raise")).to_contain_text("ValueError: [hidden] (own.py, line 7)")
    assert page.evaluate("window.wasRun") is None
    assert not [url for url in requested if "planted" in url]
    assert dashboard.key not in page.content() + page.evaluate("JSON.stringify(localStorage)")
    assert "libtorch" not in Path(f"/proc/{dashboard.process.pid}/maps").read_text()


def test_the_lab_follows_the_task_file_and_the_system_prompt(page, dashboard):
    (dashboard.presets / "echo.py").write_text(
        "import art_unsloth as au\n"
        "echo = au.reward(lambda rollout: au.Score(1, rollout.messages[0]['content']))"
    )
    preset = "extends: smol-demo\ndata: {train: late.csv}\nrewards: [echo.py:echo]"
    (dashboard.presets / "own-tasks.yaml").write_text(preset)
    visit(page, dashboard, "lab", preset="own-tasks")
    expect(page.locator("#lab-message")).to_contain_text("late.csv")
    for answer in ("5", "4"):
        (dashboard.presets / "late.csv").write_text(f"prompt,answer\n2 + 2?,{answer}\n")
        expect(box(page, "Right answer")).to_have_value(answer)
    box(page, "Prompt").fill("My own question")
    expect(score(page, "4", "5")).to_contain_text("My own question")

    open_tab(page, "Presets")
    box(page, "System prompt data.system_prompt").fill("Be brief.")
    press(page, "Review and save")
    press(page, "Save")
    expect(page.locator("#preset-status")).to_have_text("All changes are saved.")
    open_tab(page, "Reward lab")
    expect(page.get_by_text("System prompt: Be brief.")).to_be_visible()
    expect(page.locator("#lab-ranking")).to_contain_text(OLD)
    expect(score(page)).to_contain_text("Be brief.")


def test_a_typed_task_is_not_silently_scored_by_the_last_ones_numbers(page, dashboard):
    visit(page, dashboard, "lab", preset="qwen-7b")
    expect(box(page, "Prompt")).not_to_have_value("")
    box(page, "Prompt").fill("Make 6 from 1, 2 and 3.")
    ranking = score(page, "<answer>1 + 2 + 3</answer>", "<answer>1 + 2</answer>")
    expect(ranking).to_contain_text("still the picked task's: numbers, target")
    box(page, "Other columns, as JSON").fill(json.dumps({"numbers": [1, 2, 3], "target": 6}))
    expect(ranking.locator("tbody")).to_be_visible()
    expect(score(page).locator("tbody tr").first).to_contain_text("+0.71")
    expect(ranking).not_to_contain_text("picked task")


def test_a_game_is_played_and_its_audit_says_not_tested(page, dashboard, tiny_qwen):
    options = "{id: FrozenLake-v1, kwargs: {desc: [SG], is_slippery: false}}"
    (dashboard.presets / "lake.yaml").write_text(
        f"model: {{name: {tiny_qwen}}}\ndata: {{train: seeds}}\n"
        f"env: {{use: gym, options: {options}}}"
    )
    visit(page, dashboard, "lab", preset="lake")
    expect(box(page, "Sample task")).to_contain_text("Seed")
    press(page, "Run the audit")
    expect(page.locator("#lab-audit")).to_contain_text("Not tested: none of these rewards")
    expect(page.locator("#lab-audit .good")).to_have_count(0)
    ranking = score(page, "left", "left\n---\nright", button="Play")
    expect(ranking.locator("tbody tr").first).to_contain_text(re.compile(r"^2right1\.00"))
    expect(ranking.locator(".rollout")).to_have_count(2)


def test_a_runs_episode_is_played_again_from_its_own_seed(page, dashboard, tiny_qwen):
    (own := dashboard.presets / "echo_env.py").write_text(
        "import art_unsloth as au\nclass Echo(au.Env):\n"
        "    def reset(self, task): return f'Opening {task.seed}'\n"
        "    def step(self, reply): return au.Step('Over.', done=True)"
    )
    folder = write_run(dashboard.runs / "echo")
    folder.config.write_text(
        f"model: {{name: {tiny_qwen}}}\ndata: {{train: seeds}}\nenv: {{use: '{own}:Echo'}}"
    )
    write_rollouts(folder, rollout(1, prompt=[{"role": "user", "content": "Opening 77"}], seed=77))
    visit(page, dashboard, "rollouts", run="echo")
    press(page, "Send to the lab")
    expect(score(page, button="Play").locator(".rollout")).to_contain_text("Over.")
    [result] = (
        x.read_text()
        for x in dashboard.runs.glob(".dashboard/**/*.json")
        if "Over." in x.read_text()
    )
    assert re.findall(r"Opening \d+", result) == ["Opening 77"]


def test_an_agent_is_played_and_its_segments_are_shown(page, dashboard, tiny_qwen):
    (dashboard.presets / "agent.py").write_text(AGENT)
    (dashboard.presets / "agent.yaml").write_text(
        f"extends: smol-demo\nmodel: {{name: {tiny_qwen}}}\nenv: {{agent: 'agent.py:solve'}}\n"
        "grpo: {max_completion_length: 512}"
    )
    visit(page, dashboard, "lab", preset="agent")
    expect(answer := box(page, "Right answer")).not_to_have_value("")
    ranking = score(page, "Hm.\n---\n-1", f"Hm.\n---\n{answer.input_value()}", button="Play")
    expect(ranking.locator("tbody tr").first).to_contain_text(f"2{answer.input_value()}1.00")
    expect(ranking.locator(".segments").first).to_contain_text("2 segments")


def test_a_labelled_runs_group_keeps_its_labels_and_goes_with_its_run(page, dashboard):
    rows = "".join(f"Ticket {n},{label}\n" for n, label in enumerate(["billing", "shipping"] * 20))
    (file := dashboard.presets / "tickets.csv").write_text(f"text,label\n{rows}")
    folder = write_run(dashboard.runs / "tickets")
    folder.config.write_text(f"extends: smol-demo\ndata: {{train: {file}}}")
    asked = {"prompt": [{"role": "user", "content": "Ticket 0"}], "answer": "billing"}
    write_rollouts(folder, *(rollout(1, text=x, **asked) for x in ("A billing issue.", "shipping")))
    visit(page, dashboard, "rollouts", run="tickets")
    press(page, "Send to the lab")
    expect(score(page).locator("tbody tr").first).to_contain_text("A billing issue.1.00")
    box(page, "Rewards of").select_option("smol-demo")
    expect(box(page, "Right answer")).to_have_value(re.compile(r"^\d+$"))


def test_a_sample_leaves_what_was_typed_meanwhile(page, dashboard, tiny_qwen):
    (dashboard.presets / "tiny.yaml").write_text(
        f"extends: smol-demo\nmodel: {{name: {tiny_qwen}}}\ngrpo: {{max_completion_length: 8}}"
    )
    visit(page, dashboard, "lab", preset="tiny")
    box(page, "Completion 2").fill("Before")
    press(page, "Sample from the model")
    expect(page.locator("#lab-ranking")).to_contain_text("Loading the model")
    box(page, "Completion 1").fill("Meanwhile")
    expect(box(page, "Completion 2")).not_to_have_value("Before", timeout=LONG)
    expect(box(page, "Completion 1")).to_have_value("Meanwhile")


def test_an_error_goes_old_once_the_module_that_had_it_is_mended(page, dashboard):
    (helper := dashboard.presets / "helper.py").write_text("def broken(")
    (dashboard.presets / "using.py").write_text("import helper\ndef one(completions): ...")
    (dashboard.presets / "using.yaml").write_text("extends: smol-demo\nrewards: [using.py:one]")
    visit(page, dashboard, "lab", preset="using")
    expect(ranking := score(page, "4", "5")).to_contain_text("SyntaxError")
    helper.write_text("")
    expect(ranking).to_contain_text(OLD)
