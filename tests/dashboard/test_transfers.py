import pytest
from starlette.testclient import TestClient

from art_unsloth.dashboard import transfers
from tests.written_runs import write_run


@pytest.fixture
def client(tmp_path):
    return TestClient(transfers.application(tmp_path / "presets", tmp_path / "runs"))


def upload(client, name, content):
    return client.put("/upload", params={"name": name}, content=content).json()


def test_an_upload_stays_in_its_folder_and_replaces_nothing(client, tmp_path):
    assert upload(client, "../../tasks.csv", b"first") == {"path": "uploads/tasks.csv"}
    assert upload(client, "tasks.csv", b"first") == {"path": "uploads/tasks.csv"}
    assert upload(client, "tasks.csv", b"second") == {"path": "uploads/tasks_2.csv"}
    assert "not a kind of file" in str(upload(client, ".bashrc", b"x"))
    assert sorted(x.read_bytes() for x in tmp_path.rglob("*") if x.is_file()) == [
        b"first",
        b"second",
    ]


def test_an_upload_past_the_limit_leaves_nothing(client, tmp_path, monkeypatch):
    monkeypatch.setattr(transfers, "MAX_UPLOAD_BYTES", 2**20)
    assert "up to 1 MiB" in str(upload(client, "big.csv", b"x" * (2**20 + 1)))
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_only_exports_and_evaluations_are_downloaded(client, tmp_path, monkeypatch):
    run = write_run(tmp_path / "runs" / "mine").path
    (private := tmp_path / "private.gguf").write_text("secret")
    (export := run / "exports" / "merged").mkdir(parents=True)
    (export / "export.json").write_text("{}")
    (export / "link").symlink_to(private)
    (run / "exports" / "link.gguf").symlink_to(private)

    def download(name, run="mine"):
        return client.get("/download", params={"run": run, "name": name})

    assert b"export.json" in download("merged").content
    assert b"secret" not in download("merged").content
    for name in ("link.gguf", "../run.json", "config.yaml", str(private)):
        assert download(name).status_code == 400
    assert download("merged", run="../runs/mine").status_code == 400
    monkeypatch.setattr(transfers, "MAX_DOWNLOAD_BYTES", 1)
    assert "A download may have up to" in download("merged").text
