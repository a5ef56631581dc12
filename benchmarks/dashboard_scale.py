"""The dashboard on a long run and a short one: `python -m benchmarks.dashboard_scale`.

Opening is timed in a real browser, from the click until the last step is on the page, in a fresh
dashboard. A refresh is the server's work for one tick of all three tabs. The files, 1.1 GB in the
temporary folder, have just been written, so the system's cache holds them.
"""

import json
import random
import re
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from art_unsloth.dashboard.metrics import watchlist_of
from art_unsloth.dashboard.server import answer
from tests.dashboard.page.conftest import _OFFLINE, running_dashboard
from tests.written_runs import rollout, write_run

KEYS = [
    *("reward", "reward_std", "dead_groups", "entropy", "kl", "loss", "grad_norm", "step_time"),
    *("completions/mean_length", "completions/max_length", "completions/clipped_ratio"),
    *("rewards/correctness/mean", "rewards/format/mean", "learning_rate", "sampler_gap"),
    *("time/sampling", "tokens_per_second", "memory/peak_gib", "episodes/turns"),
]


def write(path, steps):
    folder = write_run(path, steps_taken=0, steps=steps)
    rows = [rollout(0, n // 8, n % 2, text="Some words. " * 32) for n in range(16)]
    of_a_step = "".join(json.dumps(row) + "\n" for row in rows)
    with folder.metrics.open("w") as metrics, folder.rollouts.open("w") as rollouts:
        for step in range(1, steps + 1):
            print(json.dumps({"step": step} | {k: random.random() for k in KEYS}), file=metrics)
            rollouts.write(of_a_step.replace('"step": 0', f'"step": {step}'))
        print(json.dumps({"step": steps, "eval/total": 1.0}), file=metrics)
    return folder


def open_in_browser(home, name, steps):
    """Seconds until the plots, then until the rollouts, and the dashboard's peak MiB."""
    with running_dashboard(home) as dashboard, sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=_OFFLINE
        )
        page = browser.new_page()
        page.goto(f"{dashboard.url}/?tab=metrics")
        expect(page.locator(".plot .point").first).to_be_visible(timeout=60_000)
        began = time.perf_counter()
        page.get_by_label("Add a run to the plots").select_option(name)
        page.wait_for_function(  # the file's last row
            "document.querySelector('#metric-plots').textContent.includes('Evaluation: total')"
        )
        plotted = time.perf_counter() - began
        page.get_by_role("tab", name="Rollouts").click()
        page.get_by_label("Run to read").wait_for()
        began = time.perf_counter()
        page.get_by_label("Run to read").select_option(name)
        page.wait_for_function(
            f"document.querySelector('#rollout-step').textContent.includes('Step {steps:,}')"
        )
        read = time.perf_counter() - began
        status = Path(f"/proc/{dashboard.process.pid}/status").read_text()
        return plotted, read, int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024


def refresh_seconds(folder, steps):
    """Each refresh follows a new step, so that nothing can be answered from a cache."""
    runs, name = folder.path.parent, folder.path.name
    follower, seconds = watchlist_of(runs).follower(name), []
    for step in range(steps + 1, steps + 21):
        folder.log_metrics(step, {key: random.random() for key in KEYS})
        while follower.whole_series()["reward"][0][-1] < step:
            time.sleep(0.01)
        began = time.process_time()
        for tab in ("runs", "metrics", "rollouts"):
            json.dumps(answer(runs, runs, {"id": "", "state": {"tab": tab, "run": name}}))
        seconds.append(time.process_time() - began)
    return statistics.median(seconds)


def main():
    print("| Steps | Rollouts | Plots open | Rollouts open | Peak memory | Refresh |")
    print("|---|---|---|---|---|---|")
    for steps in (1_000, 100_000):
        with tempfile.TemporaryDirectory() as scratch:
            home = Path(scratch)
            folder = write(home / "runs" / "measured", steps)
            # The page opens on the newest run, which must not be the one that is timed.
            write_run(home / "runs" / "tiny", started="2026-02-01T00:00:00+00:00")
            plotted, read, mebibytes = open_in_browser(home, "measured", steps)
            print(
                f"| {steps:,} | {folder.rollouts.stat().st_size / 1e6:,.0f} MB | {plotted:.1f} s "
                f"| {read:.1f} s | {mebibytes:.0f} MiB "
                f"| {refresh_seconds(folder, steps) * 1000:.0f} ms |"
            )


if __name__ == "__main__":
    main()
