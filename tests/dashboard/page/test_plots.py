"""The Metrics tab, in a browser."""

import csv

import pytest
from playwright.sync_api import expect

from art_unsloth.runs import files
from tests.dashboard.page.conftest import running_dashboard
from tests.dashboard.page.steps import box, press, visit
from tests.wandb_server import API_KEY, ENTITY, WandbServer, isolate_wandb
from tests.written_runs import write_run

pytestmark = pytest.mark.slow


def plot(page, title):
    return page.locator(".plot", has=page.get_by_role("heading", name=title, exact=True))


def point_at(page, chart, share):
    (area := chart.locator(".nsewdrag")).scroll_into_view_if_needed()
    place = area.bounding_box()
    page.mouse.move(place["x"] + share * place["width"], place["y"] + place["height"] / 2, steps=2)


def test_an_overlay_shows_logged_values_zooms_and_is_downloaded(page, dashboard):
    for name, rate in (("=slow", 1e-5), ("fast", 2e-4)):
        folder = write_run(dashboard.runs / name, steps_taken=0)
        folder.config.write_text(f"extends: smol-demo\ngrpo: {{learning_rate: {rate}}}")
        rows = [
            {"step": n, "reward": n * rate, "kl": 100 if n == 2500 else 0.5} for n in range(5000)
        ]
        files.append_rows(folder.metrics, [*rows, {"step": 5000, "reward": 7.167}])
    visit(page, dashboard, "metrics", plots='["=slow", "fast"]')
    reward = plot(page, "Reward")
    expect(reward.locator(".plot-title b")).to_have_text(["7.167", "7.167"])
    expect(plot(page, "KL").locator(".ytick").last).to_have_text("100")
    expect(page.locator("#differences td")).to_have_text(["grpo.learning_rate", "1e-05", "0.0002"])

    point_at(page, reward, 0.2)
    page.mouse.down()
    point_at(page, reward, 0.6)
    page.mouse.up()
    expect(box(page, "From step")).not_to_have_value("")
    assert 900 < int(box(page, "From step").input_value()) < 1100
    box(page, "From step").fill("1233")
    box(page, "To step").fill("1235")
    expect(reward.locator(".point")).to_have_count(6)
    point_at(page, reward, 0.5)
    labels = ["Step 1,234", "=slow : 0.01234", "fast : 0.2468"]
    expect(reward.locator(".hoverlayer text")).to_have_text(labels)

    with page.expect_download() as started:
        page.get_by_role("link", name="Download as CSV").click()
    table = list(csv.DictReader(started.value.path().read_text().splitlines()))
    assert len(table) == 10_002
    assert table[2500] == {"run": "'=slow", "step": "2500", "kl": "100.0", "reward": "0.025"}


def test_a_new_step_shows_and_a_bad_address_leaves_the_plots(page, dashboard):
    folder = write_run(dashboard.runs / "growing")
    visit(page, dashboard, "metrics", run="growing")
    expect(dots := plot(page, "Reward").locator(".point")).to_have_count(3)
    folder.log_metrics(4, {"reward": 0.4})
    expect(dots).to_have_count(4)
    box(page, "Or a run on W&B").fill("nonsense")
    press(page, "Follow")
    expect(page.locator("#metrics-tab")).to_contain_text("entity/project/run-id")
    expect(dots).to_have_count(4)


def test_a_run_of_trl_is_followed_on_wandb(page, tmp_path, monkeypatch):
    with WandbServer() as server:
        isolate_wandb(monkeypatch, tmp_path / "home", server.url)
        server.runs["abc"].history += [
            {"_step": n, "train/global_step": 10 * n, "train/reward": n / 4} for n in range(3)
        ]
        with running_dashboard(tmp_path, WANDB_API_KEY=API_KEY) as dashboard:
            visit(page, dashboard, "metrics")
            box(page, "Or a run on W&B").fill(f"{ENTITY}/trl/abc")
            press(page, "Follow")
            expect((reward := plot(page, "Reward")).locator(".point")).to_have_count(3)
            point_at(page, reward, 0.5)
            expect(reward.locator(".hoverlayer")).to_contain_text("Step 10")
