import runpy

import pytest

from tests.conftest import ROOT
from tests.runs_on_disk import read_rows, short_run, step_rows


@pytest.fixture
def run_example(tiny_qwen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name):
        config = short_run(tiny_qwen, grpo__max_steps=1, grpo__max_completion_length=128)
        config.data.max_samples = 30
        result = runpy.run_path(str(ROOT / "examples" / name))["main"](config)
        assert result.summary["eval"]["n"] == 4
        return result.folder

    return run


def test_own_reward(run_example):
    assert "rewards/brief/mean" in step_rows(run_example("own_reward.py"))[0]


def test_own_tools(run_example):
    row = read_rows(run_example("own_tools.py") / "rollouts.jsonl")[0]
    assert [tool["function"]["name"] for tool in row["tools"]] == ["price_of", "multiply"]


def test_own_environment(run_example):
    (row,) = step_rows(run_example("own_environment.py"))
    assert row["episodes/turns"] > 1
    assert "rewards/env/mean" in row
