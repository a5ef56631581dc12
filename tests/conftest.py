import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from art_unsloth.privacy import switch_off_telemetry
from tests.tiny_models import save_tiny_model

switch_off_telemetry()
gc.set_threshold(50_000)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
if "PYTEST_XDIST_WORKER" in os.environ:  # workers whose threads share cores slow each other tenfold
    os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def shared_data():
    """Public data sets, which are kept beside the repository and not in it."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs the public data sets in ../shared/data")
    return folder


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny-qwen2"), "qwen2")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny-llama"), "llama")


@pytest.fixture(scope="session")
def smol():
    """Real weights, downloaded once."""
    return "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def gpus_listed(tmp_path_factory, monkeypatch):
    """Makes nvidia-smi list these (name, GiB, compute capability), in the order of their slots."""
    program = tmp_path_factory.mktemp("driver") / "nvidia-smi"
    monkeypatch.setenv("PATH", str(program.parent), prepend=os.pathsep)
    for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
        monkeypatch.setenv(name, "")  # so that what a run sets is undone too
        monkeypatch.delenv(name)

    def install(*gpus):
        rows = (
            f"echo '{slot}, GPU-{slot}, {name}, {gib * 1024}, {capability}, 580.1'"
            for slot, (name, gib, capability) in enumerate(gpus)
        )
        program.write_text("\n".join(["#!/bin/sh", *rows]))
        program.chmod(0o755)

    return install


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI has everything but a GPU, so any other skip there is a test that silently went away."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share fixtures, and all of Unsloth's share one slow import."""
    for item in items:
        is_unsloths = item.path.parent.name == "unsloth_backend"
        item.add_marker(pytest.mark.xdist_group("unsloth" if is_unsloths else item.path.stem))


def pytest_collection_finish():
    """Every run collects garbage, which would go through all of the imported libraries again."""
    gc.freeze()
