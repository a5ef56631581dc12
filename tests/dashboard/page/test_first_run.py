"""From an empty start to a downloaded model, with real weights and no terminal."""

import json
import zipfile

import pytest
from playwright.sync_api import expect

from art_unsloth.dashboard.runs import find_process, list_runs
from art_unsloth.runs.files import read_rows
from tests.dashboard.page.steps import LONG, box, press, unfold

pytestmark = pytest.mark.slow

THINGS = {
    "kept": ["cat", "dog", "horse", "cow", "sheep", "goat", "rabbit", "duck", "pig", "hen"],
    "sold": ["car", "bus", "truck", "van", "train", "tram", "tractor", "taxi", "bike", "ship"],
}
LOOKS = ["old", "big", "small", "red", "new", "brown"]


@pytest.fixture(autouse=True)
def no_run_is_left(dashboard):
    yield
    for run in list_runs(dashboard.runs):
        if process := find_process(run.path):
            process.kill()


def test_a_labelled_file_goes_in_and_a_better_model_comes_out(page, dashboard, smol, tmp_path):
    rows = [f"{look} {x},{label}" for look in LOOKS for label in THINGS for x in THINGS[label]]
    (file := tmp_path / "farm sale.csv").write_text("\n".join(["Item,Fate", *rows]))
    page.goto(dashboard.url)
    page.get_by_label("Upload a file").set_input_files(file)
    expect(read := page.locator("#start-rows")).to_contain_text("there is no prompt")
    box(page, "The model reads the column").select_option("Item")
    box(page, "The right answer is in").select_option("Fate")
    expect(read).to_contain_text("first 5 of 120 tasks. Their answers are 2 labels.")
    expect(box(page, "Model to train")).to_contain_text(f"{smol} (suggested)")

    unfold(page, "All other settings")  # these only make the test shorter
    for label, value in {
        "Longest reply grpo.max_completion_length": "6",
        "Attempts at each task grpo.num_generations": "2",
        "Steps grpo.max_steps": "2",
    }.items():
        box(page, label).fill(value)
    for section in ("Training", "Evaluation"):
        page.locator(".card", has=page.get_by_role("heading", name=section)).locator(
            "summary"
        ).click()
    unfold(page, "Warm start on examples")
    box(page, "Batch size grpo.per_device_train_batch_size").fill("12")
    box(page, "Longest reply in evaluation eval.max_completion_length").fill("6")
    box(page, "Steps sft.max_steps").fill("20")
    box(page, "Check for forgetting eval.retention").uncheck()

    press(page, "Probe")
    expect(page.locator("#start-probe")).to_contain_text(
        "imitate the tasks' own labels", timeout=LONG
    )
    press(page, "Train with this plan")
    details = page.locator("#run-details")
    expect(details.locator(".run-title")).to_contain_text("finished", timeout=2 * LONG)
    expect(details.locator(".notice.good")).to_contain_text("The model got better.")
    expect(page.locator("#stages")).to_contain_text("warm start")
    unfold(page, "Result for each label")
    expect(details.get_by_role("cell", name="sold", exact=True).first).to_be_visible()

    press(page, "Use or download it")
    box(page, "Format").select_option("adapter")
    press(page, "Export")
    with page.expect_download(timeout=LONG) as started:
        page.locator("#export").get_by_role("link", name="Download").click(timeout=LONG)
    with zipfile.ZipFile(started.value.path()) as archive:
        [record] = [name for name in archive.namelist() if name.endswith("export.json")]
        assert archive.testzip() is None and "adapter_model.safetensors" in str(archive.namelist())
        gain = json.loads(archive.read(record))["eval"]
    assert gain["interval"][0] > 0


def test_an_uploaded_agent_is_trained_stopped_and_resumed_with_a_change(
    page, dashboard, tiny_qwen, tmp_path
):
    (agent := tmp_path / "agent.py").write_text(
        "def go(task, client):\n"
        "    asked = [{'role': 'user', 'content': task.question}]\n"
        "    client.chat.completions.create(model='any', messages=asked, max_tokens=2)"
    )
    page.goto(dashboard.url)
    unfold(page, "inside my own agent")
    page.get_by_label("Upload the agent's Python file").set_input_files(agent)
    expect(box(page, "Agent function env.agent")).to_have_value("uploads/agent.py:go")
    box(page, "Or its path").fill("sums")
    press(page, "Another model…")
    page.keyboard.press("Control+A")
    page.keyboard.insert_text(str(tiny_qwen))
    box(page, "Steps grpo.max_steps").fill("5000")
    box(page, "Held-out tasks eval.size").fill("0")
    unfold(page, "Alarms")
    box(page, "Dead steps before stopping health.max_dead_steps").fill("0")
    press(page, "Train without a probe")

    title = page.locator("#run-details .run-title")
    expect(page.locator("#run-log")).to_contain_text("step 2/5000", timeout=LONG)
    press(page, "Stop")
    expect(title).to_contain_text("stopped", timeout=LONG)
    run = dashboard.runs / title.locator("h2").inner_text()
    goal = [*read_rows(run / "metrics.jsonl")][-1]["step"] + 2
    unfold(page, "Change settings for the resume")
    box(page, "Check for forgetting eval.retention").uncheck()
    box(page, "Resume up to step").fill(str(goal))
    press(page, "Resume")
    expect(title).to_contain_text("finished", timeout=LONG)
    assert [row["step"] for row in read_rows(run / "metrics.jsonl")] == [*range(1, goal + 1)]
    assert json.loads((run / "summary.json").read_text())["retention"] is None
