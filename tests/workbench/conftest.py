from contextlib import ExitStack, closing

import pytest

from art_unsloth.dashboard.services import following
from art_unsloth.runs.folder import RunFolder


@pytest.fixture
def follow():
    with ExitStack() as stack:
        yield lambda target: stack.enter_context(closing(following.follow(target)))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "run").mkdir()
    return RunFolder(tmp_path / "run")
