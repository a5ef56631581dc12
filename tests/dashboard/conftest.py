import pytest

from art_unsloth.dashboard.metrics import MetricsFollower
from art_unsloth.runs.folder import RunFolder


@pytest.fixture
def follow():
    started = []

    def start(target):
        started.append(MetricsFollower(target))
        return started[-1]

    yield start
    for follower in started:
        follower.expires_at = 0
        follower.join()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "run").mkdir()
    return RunFolder(tmp_path / "run")
