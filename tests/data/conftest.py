import json

import pytest

from art_unsloth.cli import main
from art_unsloth.config.schema import DataSettings
from art_unsloth.data.sources import load_tasks


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def load(write):
    def load(name, content, **settings):
        path = write(name, content)
        return load_tasks(str(path), DataSettings(**settings), split="train")

    return load


@pytest.fixture
def command(tmp_path, capfd, monkeypatch):
    """Runs a command on rows, or on a CSV file's text. Returns the rows that it prints."""
    monkeypatch.chdir(tmp_path)

    def run(name, rows, *settings):
        file = tmp_path / ("rows.csv" if isinstance(rows, str) else "rows.jsonl")
        file.write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
        flag = "--input" if name == "score" else "--train-file"
        options = [f"--set={each}" for each in settings]
        try:
            main([*name.split(), "--preset=qwen-7b", flag, str(file), *options])
        except SystemExit as exit_:
            if exit_.code:
                raise ValueError(capfd.readouterr().err) from None
        printed, run.said = capfd.readouterr()
        return [json.loads(line) for line in printed.splitlines()]

    return run
