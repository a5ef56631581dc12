"""The Presets tab, and what the page keeps through a reload, a cut and a restart."""

import pytest
from playwright.sync_api import expect

from art_unsloth.config import load_config
from tests.dashboard.page.conftest import running_dashboard
from tests.dashboard.page.steps import box, open_tab, press, visit
from tests.written_runs import write_run

pytestmark = pytest.mark.slow

RANK, STEPS = "Rank lora.r", "Steps grpo.max_steps"


def test_a_preset_is_edited_as_a_form_and_as_yaml_and_saved(page, dashboard):
    visit(page, dashboard, "presets")
    rank, yaml = box(page, RANK), box(page, "YAML")
    rank.fill("0")
    expect(page.locator(".field", has=rank)).to_contain_text("cannot be used")
    rank.fill("")
    rank.press_sequentially("128", delay=200)  # the tab is drawn again between the keys
    expect(page.locator("#preset-memory")).to_contain_text("39,075,840 trainable parameters")
    yaml.fill(yaml.input_value() + "wandb: {project: typed}\n")
    expect(box(page, "Project wandb.project")).to_have_value("typed")
    box(page, "Load in 4 bits model.load_in_4bit").select_option("auto")
    box(page, "Reward 1").select_option("length")
    box(page, "Longest reply limit").fill("20")
    box(page, "Weight 1").fill("0.5")

    press(page, "Review and save")
    expect(page.locator(".diff-line.good").last).to_contain_text("use: length")
    assert not list(dashboard.presets.glob("my-*"))
    press(page, "Save")
    expect(page.get_by_text("--config presets/my-smol-demo.yaml")).to_be_visible()
    config = load_config(saved := dashboard.presets / "my-smol-demo.yaml")
    assert (config.lora.r, config.wandb.project, config.model.load_in_4bit) == (
        128,
        "typed",
        "auto",
    )
    assert (config.rewards[0].weight, config.rewards[0].options) == (0.5, {"limit": 20})
    assert "# high, because the run is short" in saved.read_text()


def test_a_wrong_reward_is_not_saved(page, dashboard):
    (dashboard.presets / "own.py").write_text("def brief(completions, **_): ...")
    (file := dashboard.presets / "strict.yaml").write_text(text := "extends: smol-demo\n")
    visit(page, dashboard, "presets", preset="strict")
    press(page, "Review and save")
    for reward, cause in [
        ("corectness", "Did you mean correctness?"),
        ("{use: length, options: {tags: [a]}}", "length has no option 'tags'"),
        ("own.py:breif", "Did you mean brief?"),
    ]:
        box(page, "YAML").fill(f"{text}rewards: [{reward}]")
        press(page, "Save")
        expect(page.locator("#save-panel")).to_contain_text(cause)
        assert file.read_text() == text


def test_a_run_that_does_not_fit_is_mended_by_a_button_and_checked_for_that_gpu(page, dashboard):
    visit(page, dashboard, "presets", preset="qwen-7b")
    plan, status = page.locator("#preset-memory"), page.locator("#preset-status")
    box(page, "Plan for a GPU of (GiB)").fill("6")
    expect(plan.locator(".badge")).to_have_text("does not fit")
    press(page, "Apply these changes")
    expect(plan.locator(".badge")).not_to_have_text("does not fit")
    press(page, "Check")
    expect(status).to_contain_text("The check found no problems")
    expect(plan).to_contain_text("of 6.0 GiB of VRAM")
    expect(page.get_by_text("does not fit")).to_have_count(0)


def test_a_check_has_the_terminals_warnings_and_goes_with_its_inputs(page, dashboard, tiny_qwen):
    rows = "".join(f"{n} + 1?,{n + 1},x\n" for n in range(30))
    (dashboard.presets / "odd.csv").write_text(
        f"prompt,answer,note\n{rows}1 / 0?,#DIV/0!,x\n2?,2\n"
    )
    preset = f"extends: smol-demo\nmodel: {{name: {tiny_qwen}}}\ndata: {{train: odd.csv}}"
    (dashboard.presets / "odd.yaml").write_text(preset)
    visit(page, dashboard, "presets", preset="odd")
    status = page.locator("#preset-status")
    press(page, "Check")
    expect(status).to_contain_text("#DIV/0!")
    expect(status.locator(".result .notice.warn")).to_have_count(3)
    expect(status).not_to_contain_text("no problems")
    box(page, STEPS).fill("7")
    expect(status.locator(".result")).to_have_count(0)

    press(page, "Check")
    expect(status).to_contain_text("Checking")
    box(page, "Preset").select_option("qwen-test")
    page.wait_for_timeout(4000)
    expect(status).to_have_text("This is a shipped preset. Change what you like, and save a copy.")


def test_a_message_leads_to_the_setting_that_it_names(page, dashboard):
    visit(page, dashboard, "presets")
    box(page, "Attempts at each task grpo.num_generations").fill("3")
    press(page.locator("#preset-status"), "Change “Batches in a step”")
    page.keyboard.press("Control+A")
    page.keyboard.type("3")
    expect(page.locator("#preset-status")).not_to_contain_text("whole number of groups")
    expect(box(page, "Batches in a step grpo.gradient_accumulation_steps")).to_be_visible()


def test_edits_and_picks_outlast_a_reload_a_cut_and_a_restart(page, tmp_path):
    (tmp_path / "presets").mkdir()
    (file := tmp_path / "presets" / "mine.yaml").write_text("extends: smol-demo\n")
    for name in ("first", "second"):
        write_run(tmp_path / "runs" / name)
    status, lost = page.locator("#preset-status"), page.get_by_text("cannot be reached")
    with running_dashboard(tmp_path) as dashboard:
        visit(page, dashboard, "runs")
        press(page, "first")
        open_tab(page, "Metrics")
        box(page, "Add a run to the plots").select_option("second")
        expect(page.locator(".legend b")).to_have_text(["first", "second"])
        open_tab(page, "Presets")
        box(page, "Preset").select_option("mine")
        expect(status).to_have_text("All changes are saved.")
        page.context.set_offline(True)
        box(page, RANK).fill("4")
        expect(lost).to_be_visible()
        expect(status).to_be_hidden()
        page.context.set_offline(False)
        expect(status).to_contain_text("unsaved changes")
        page.reload()
        expect(box(page, RANK)).to_have_value("4")
    box(page, STEPS).fill("9")
    expect(lost).to_be_visible()
    with running_dashboard(tmp_path, int(dashboard.url.rpartition(":")[2])):
        expect(lost).to_be_hidden()
        press(page, "Review and save")
        press(page, "Save")
        expect(status).to_have_text("All changes are saved.")
        assert (load_config(file).lora.r, load_config(file).grpo.max_steps) == (4, 9)
        open_tab(page, "Metrics")
        page.reload()
        expect(page.locator(".legend b")).to_have_text(["first", "second"])
        open_tab(page, "Runs")
        expect(page.locator("#run-details h2")).to_have_text("first")


def test_two_tabs_share_a_draft(page, dashboard):
    pages = [page, page.context.new_page()]
    for each in pages:
        visit(each, dashboard, "presets")
        expect(box(each, STEPS)).to_be_visible()
    box(page, STEPS).fill("777")
    expect(box(pages[1], STEPS)).to_have_value("777")
    box(pages[1], RANK).fill("4")
    expect(box(page, RANK)).to_have_value("4")
    page.reload()
    expect(box(page, STEPS)).to_have_value("777")


def test_the_first_screen_warns_of_no_answers_and_forgets_the_last_files_columns(page, dashboard):
    (dashboard.presets / "asks.csv").write_text("prompt,note\nWhy?,a\nHow?,b\n")
    (dashboard.presets / "sums.csv").write_text("question,answer\n1 + 1?,2\n")
    visit(page, dashboard, "start")
    box(page, "Or its path").fill("asks.csv")
    expect(read := page.locator("#start-rows")).to_contain_text("No task has an answer")
    box(page, "The right answer is in").select_option("note")
    expect(read.get_by_role("cell", name="b", exact=True)).to_be_visible()
    box(page, "Or its path").fill("sums.csv")
    expect(read.get_by_role("cell", name="2", exact=True)).to_be_visible()
