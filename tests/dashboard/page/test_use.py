"""The Use tab, in a browser."""

from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

from art_unsloth.rollout.chat import ChatFormat
from tests.dashboard.page.test_runs import LONG, open_tab, press
from tests.deploy.serving import eventually, save_run
from tests.written_runs import write_run

pytestmark = pytest.mark.slow

MARKUP = "<img src=/x.png> ${1}"


@pytest.fixture(scope="module")
def run(dashboard, tiny_qwen):
    """Its model answers with markup, and then with what shows that it saw its own first answer."""
    said = ["Hi.", MARKUP, "More.", "No."]
    lesson = [{"role": ["user", "assistant"][i % 2], "content": t} for i, t in enumerate(said)]
    lessons = [ChatFormat.load(str(tiny_qwen)).transcripts(lesson)[0]]
    return save_run(dashboard.runs / "mine", tiny_qwen, lessons, grpo={"max_completion_length": 4})


def open_run(page, dashboard, name):
    page.goto(dashboard.url)
    open_tab(page, "Runs")
    page.locator("#run-table").get_by_role("button", name=name, exact=True).click()
    press(page, "Use it")
    expect(page.get_by_label("Run to use")).to_have_value(name)


def say(page, words):
    page.get_by_label("Message", exact=True).fill(words)
    press(page, "Send")


def servers(dashboard):
    children = psutil.Process(dashboard.process.pid).children()
    return [
        child for child in children if child.status() != "zombie" and "serve" in child.cmdline()
    ]


def test_both_models_answer_side_by_side_as_text_until_unloaded(page, dashboard, run):
    open_run(page, dashboard, "mine")
    page.get_by_label("Token limit", exact=True).fill("30")
    say(page, "Dropped while the model loads.")
    expect(page.locator(".answer")).to_have_count(2)
    press(page, "New chat")
    expect(page.locator(".answer")).to_have_count(0)
    say(page, "Hi.")
    base, trained = (page.locator(".answer").nth(side) for side in (0, 1))
    expect(trained).to_have_text(MARKUP, timeout=LONG)
    expect(base).to_contain_text("cut off")
    assert base.bounding_box()["y"] == trained.bounding_box()["y"]
    assert not page.locator("#conversation img").count()
    expect(page.locator("#chat .run-title")).to_contain_text("loaded")
    say(page, "More.")
    expect(page.locator(".answer").nth(3)).to_have_text("No.")

    say(page, "Again. " * 2000)
    expect(page.locator(".answer").nth(5)).to_contain_text("maximum context length")

    (server,) = servers(dashboard)
    assert {each.laddr.ip for each in server.net_connections()} == {"127.0.0.1"}
    assert "libtorch" not in Path(f"/proc/{dashboard.process.pid}/maps").read_text()
    press(page, "Unload")
    expect(page.locator("#chat")).to_contain_text("No model is loaded")
    eventually(lambda: not servers(dashboard))


def test_evaluation_and_export_show_their_results_and_their_failures(page, dashboard, run):
    open_run(page, dashboard, "mine")
    expect(page.get_by_label("Checkpoint", exact=True)).to_have_value("final")
    evaluation, export = page.locator("#evaluation"), page.locator("#export")
    page.get_by_label("Task file").fill("<b>tasks.jsonl")
    press(page, "Evaluate")
    expect(evaluation.locator(".notice.bad")).to_contain_text("<b>tasks.jsonl", timeout=LONG)
    rows = (f'{{"prompt": "{n} + 1?", "answer": "{n + 1}"}}\n' for n in range(3))
    (dashboard.presets / "<b>tasks.jsonl").write_text("".join(rows))
    page.get_by_label("Samples per task").fill("2")
    press(page, "Evaluate")
    expect(evaluation.locator(".text-block")).to_contain_text("pass@2", timeout=LONG)

    press(page, "Export")
    expect(export.locator(".text-block")).to_contain_text("Exported to", timeout=LONG)
    assert list(run.glob("exports/mine-merged-*/*.safetensors"))


def test_a_run_with_no_adapter_says_so(page, dashboard):
    write_run(dashboard.runs / "early")
    open_run(page, dashboard, "early")
    say(page, "Hi.")
    expect(page.locator("#chat .notice")).to_contain_text("no final adapter yet")
