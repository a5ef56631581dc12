import pytest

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
