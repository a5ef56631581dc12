import json

import pytest

from art_unsloth.coding.grading import Grader
from art_unsloth.coding.sandbox import Sandbox
from art_unsloth.coding.sources import load_problems
from art_unsloth.config.schema import BenchmarkSettings


@pytest.fixture(scope="session")
def sandbox():
    return Sandbox()


@pytest.fixture
def grader(sandbox):
    return Grader(sandbox, 5, use_plus=True)


@pytest.fixture
def load(tmp_path):
    """The problems of a file that holds these rows."""

    def load(*rows):
        path = tmp_path / "problems.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return load_problems(BenchmarkSettings(data_path=str(path)))

    return load
