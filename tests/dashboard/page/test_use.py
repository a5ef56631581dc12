"""The Use tab, in a browser."""

import shutil
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

from art_unsloth.rollout.chat import ChatFormat
from tests.dashboard.page.conftest import running_dashboard
from tests.dashboard.page.steps import LONG, box, press, unfold, visit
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


def say(page, words):
    page.get_by_label("Message", exact=True).fill(words)
    press(page, "Send")


def servers(dashboard):
    children = psutil.Process(dashboard.process.pid).children()
    return [
        child for child in children if child.status() != "zombie" and "serve" in child.cmdline()
    ]


def test_both_models_answer_side_by_side_as_text_until_unloaded(page, dashboard, run, tiny_qwen):
    visit(page, dashboard, "use", run="mine")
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
    page.reload()
    say(page, "More.")
    expect(page.locator(".answer").nth(3)).to_have_text("No.")

    say(page, "Again. " * 2000)
    expect(page.locator(".answer").nth(5)).to_contain_text("maximum context length")

    (server,) = servers(dashboard)
    assert {each.laddr.ip for each in server.net_connections()} == {"127.0.0.1"}
    assert "libtorch" not in Path(f"/proc/{dashboard.process.pid}/maps").read_text()

    run.rename(kept := run.with_name("kept"))
    save_run(run, tiny_qwen)  # another model, under the same name
    expect(page.locator(".answer")).to_have_count(0)
    say(page, "Hi.")
    expect(trained).to_contain_text("cut off", timeout=LONG)
    shutil.rmtree(run)
    kept.rename(run)
    press(page, "Unload")
    eventually(lambda: not servers(dashboard))


def test_evaluations_and_exports_are_listed_and_outlast_a_restart(page, dashboard, run):
    visit(page, dashboard, "use", run="mine")
    evaluation, export = page.locator("#evaluation"), page.locator("#export")
    box(page, "Task file").fill("<b>tasks.jsonl")
    press(page, "Evaluate")
    expect(evaluation.locator(".notice.bad")).to_contain_text("<b>tasks.jsonl", timeout=LONG)
    rows = "".join(f'{{"prompt": "{n} + 1?", "answer": "{n + 1}"}}\n' for n in range(3))
    file = {"name": "<b>tasks.jsonl", "mimeType": "text/plain", "buffer": rows.encode()}
    page.get_by_label("Upload tasks").set_input_files(file)
    expect(box(page, "Task file")).to_have_value("uploads/_b_tasks.jsonl")
    unfold(page, "More options")
    box(page, "Samples per task").fill("2")
    box(page, "Longest reply").fill("4")
    press(page, "Evaluate")
    expect(evaluation.locator(".product")).to_contain_text("pass@2", timeout=LONG)
    box(page, "Format").select_option("gguf")
    press(page, "Export")
    expect(export.locator(".product")).to_contain_text("In F16, from step 1", timeout=LONG)

    with running_dashboard(dashboard.presets.parent, log_name="restarted.log") as restarted:
        visit(page, restarted, "use", run="mine")
        for card, start in ((export, b"GGUF"), (evaluation, b"{")):
            with page.expect_download() as started:
                card.get_by_role("link", name="Download").click()
            assert started.value.path().read_bytes().startswith(start)


def test_a_run_with_no_adapter_says_so(page, dashboard):
    write_run(dashboard.runs / "early")
    visit(page, dashboard, "use", run="early")
    say(page, "Hi.")
    expect(page.locator("#chat .notice")).to_contain_text("no final adapter yet")
