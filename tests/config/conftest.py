import pytest


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files under a fresh working folder."""
    monkeypatch.chdir(tmp_path)

    def write(name, text=""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    return write
