"""The real dashboard in a child process, and a real browser on it."""

import os
import re
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[3]
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@dataclass
class Dashboard:
    url: str
    presets: Path
    runs: Path
    log: Path
    process: subprocess.Popen
    key: str  # stands in its environment, and must never reach the page


@contextmanager
def running_dashboard(folder, port=0, log_name="dashboard.log", **variables):
    presets, runs, log = folder / "presets", folder / "runs", folder / log_name
    presets.mkdir(exist_ok=True)
    runs.mkdir(exist_ok=True)
    key = "made-up-key-0123456789"
    environment = {**os.environ, "WANDB_MODE": "offline", "OPENAI_API_KEY": key, **variables}
    options = ["--port", str(port), "--presets", presets, "--runs", runs]
    with log.open("w") as output:
        command = [sys.executable, ROOT / "dashboard.py", *options]
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + 90
        while not (address := re.search(r"http://127\.0\.0\.1:\d+", log.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        with suppress(urllib.error.HTTPError):  # a refusal is an answer too
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address[0]).close()
        yield Dashboard(address[0], presets, runs, log, process, key)
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def dashboard(tmp_path_factory):
    with running_dashboard(tmp_path_factory.mktemp("dashboard")) as running:
        yield running


@pytest.fixture(scope="module")  # Playwright holds the thread's event loop for as long as it lives
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=chromium, args=_OFFLINE)
        yield launched
        launched.close()


@pytest.fixture
def requested():
    """The address of every request that `page` makes."""
    return []


@pytest.fixture
def page(browser, dashboard, requested):
    """A blank page: put your files in place, then `page.goto(dashboard.url)`."""
    context = browser.new_context(viewport={"width": 1366, "height": 768})
    context.on("request", lambda request: requested.append(request.url))
    errors = []
    context.on("weberror", lambda error: errors.append(error.error))
    yield context.new_page()
    context.close()
    assert not errors and "Traceback" not in dashboard.log.read_text()
    outside = [
        url for url in requested if not url.startswith(("http://127.0.0.1:", "data:", "blob:"))
    ]
    assert not outside
