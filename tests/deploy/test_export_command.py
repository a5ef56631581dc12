"""The command: its options, what it leaves on disk whatever happens, and its upload."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import httpx
import huggingface_hub
import pytest
from huggingface_hub.utils import hf_raise_for_status

import art_unsloth as au
from art_unsloth.cli import main
from art_unsloth.deploy.exports import weights, writer
from tests.deploy.export_runs import contents, write_run


@pytest.fixture(scope="module")
def run(tiny_qwen, tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("export") / "run", tiny_qwen)


@pytest.fixture
def command(run, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(line):
        capfd.readouterr()
        status = 0
        try:
            main(["export", str(run), *line.split()])
        except SystemExit as exit_:
            status = exit_.code
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return command


@pytest.mark.parametrize("flag", ["--quantization", "--quant", "--quantize"])
def test_it_reports_the_check_and_writes_a_card(flag, command, tiny_qwen):
    done = command(f"--format gguf --out deep/model.gguf {flag} q8_0")
    assert done.status == 0, done.err
    assert "of the adapter's change survived" in done.out
    card = Path("deep/model.md").read_text()
    assert "Q8_0" in card
    assert "went from 0.250 to 0.750: a gain of +0.500 (95% interval +0.400 to +0.600)" in card
    assert str(tiny_qwen) not in card


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--format merge --out x", "Did you mean merged?"),
        ("--format gguf --out x --quant q4km", "Did you mean Q4_K_M?"),
        ("--format merged --out x --quant Q8_0", "is for the gguf and ollama formats"),
        ("--format adapter --out x --dtype bf16", "as it was trained"),
        ("--format merged --out x --checkpoint 9", "no checkpoint 9"),
        ("--format merged --out x --public", "Add --push"),
        ("--format merged --out x --push a/b/c", "OWNER/NAME"),
        ("--format merged --out . --overwrite", "Name a folder inside it"),
        ("--format merged --out mine --overwrite", "not an export"),
        ("--format merged --out mine/notes --overwrite", "is a file"),
        ("--format merged --out mine/notes/x", "Cannot write into"),
        ("--format gguf --out mine --overwrite", "Name the file itself"),
        ("--format gguf --out mine/notes", "replace it with --overwrite"),
        ("--format merged --out {run} --overwrite", "what the export is made from"),
    ],
)
def test_bad_input_exits_with_2_and_touches_nothing(line, said, command, run, tmp_path):
    Path("mine").mkdir()
    Path("mine/notes").write_text("mine")
    before = contents(tmp_path)
    done = command(line.format(run=run))
    assert (done.status, done.out) == (2, "")
    assert said in done.err
    assert contents(tmp_path) == before


def test_only_overwrite_replaces_an_export(command):
    Path("out").mkdir()
    assert command("--format adapter --out out").status == 0
    assert command("--format merged --out out").status == 2
    Path(".out.partial/new").mkdir(parents=True)  # as a killed export leaves it
    Path(".out.partial/new/torn.safetensors").touch()
    assert command("--format merged --out out --overwrite").status == 0
    assert [file.name for file in Path().glob("**/*.safetensors")] == ["model.safetensors"]


def fill_the_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("format", ["merged", "gguf"])
@pytest.mark.parametrize(
    ("module", "name", "fault", "status"),
    [
        (weights, "merged", lambda base, _: base, 1),
        (writer, "model_card", fill_the_disk, 1),
        (writer, "judge", lambda *_: signal.raise_signal(signal.SIGTERM), 130),
    ],
)
def test_a_failure_replaces_nothing(format, module, name, fault, status, command, tmp_path):
    assert command(f"--format {format} --out out").status == 0
    before = contents(tmp_path)
    with mock.patch.object(module, name, fault):
        assert command(f"--format {format} --out out --dtype fp32 --overwrite").status == status
    assert contents(tmp_path) == before


@pytest.mark.parametrize("format", ["merged", "gguf"])
def test_a_failure_takes_away_the_folders_that_it_made(format, command, tmp_path, monkeypatch):
    Path("mine").mkdir()
    monkeypatch.setattr(writer, "own_conversations", fill_the_disk)
    assert command(f"--format {format} --out mine/new/deep/out").status == 1
    assert contents(tmp_path) == {Path("mine"): False}


def test_a_second_export_to_the_same_place_is_refused(run, tmp_path, monkeypatch):
    real = writer.model_card

    def meanwhile(*arguments):
        with pytest.raises(au.InputError, match="Another export"):
            au.export(run, "merged", tmp_path / "out")
        return real(*arguments)

    monkeypatch.setattr(writer, "model_card", meanwhile)
    assert (au.export(run, "adapter", tmp_path / "out").path / "adapter_config.json").exists()


@pytest.fixture
def hub(monkeypatch):
    """A mock with the real client's signatures, on which no repository exists."""
    client = mock.create_autospec(huggingface_hub.HfApi)
    monkeypatch.setattr(huggingface_hub, "HfApi", client)
    api = client.return_value
    api.whoami.return_value = {"name": "me"}
    missing = httpx.Response(404, request=httpx.Request("GET", "http://hub.invalid"))
    api.model_info.side_effect = huggingface_hub.errors.RepositoryNotFoundError(
        "", response=missing
    )
    api.create_repo.return_value = "http://hub.invalid/me/model"
    return api


def existing(hub, private, *names):
    siblings = [{"rfilename": name} for name in names]
    found = huggingface_hub.ModelInfo(id="me/model", private=private, siblings=siblings)
    hub.model_info.side_effect = lambda _: found


@pytest.mark.parametrize(("flag", "private"), [("", True), ("--public", False)])
def test_a_push_is_private_by_default_and_sends_only_the_export(flag, private, hub, command):
    Path("secrets.txt").write_text("beside the file")
    done = command(f"--format gguf --out my.gguf --push model {flag}")
    assert "Uploaded to http://hub.invalid/me/model" in done.out
    hub.create_repo.assert_called_once_with("me/model", private=private, exist_ok=True)
    sent = {each.path_in_repo for each in hub.create_commit.call_args.args[1]}
    assert sent == {"README.md", "my.gguf"}


def test_a_push_removes_the_shards_of_an_earlier_one(hub, command):
    existing(hub, True, "model-00001-of-00002.safetensors", "model.safetensors", "notes.txt")
    assert command("--format merged --out out --push me/model").status == 0
    operations = hub.create_commit.call_args.args[1]
    deleted = [o.path_in_repo for o in operations if not hasattr(o, "path_or_fileobj")]
    assert deleted == ["model-00001-of-00002.safetensors"]


def test_what_would_stop_a_push_is_found_before_the_export(hub, command):
    existing(hub, False)
    assert "exists and is public" in command("--format merged --out out --push me/model").err
    existing(hub, True, "adapter_config.json")
    assert "holds an adapter" in command("--format merged --out out --push me/model").err
    hub.whoami.return_value["auth"] = {"accessToken": {"role": "read"}}
    assert "may only read" in command("--format adapter --out out --push me/model").err
    hub.whoami.side_effect = huggingface_hub.errors.LocalTokenNotFoundError("no token")
    assert "hf auth login --force" in command("--format merged --out out --push me/model").err
    assert not list(Path().iterdir())
    hub.create_repo.assert_not_called()


def test_a_failed_push_keeps_the_export(hub, command):
    sent = httpx.Request("POST", "http://hub.invalid")
    refusal = httpx.Response(400, json={"error": "Too many files."}, request=sent)
    hub.create_commit.side_effect = lambda *_, **__: hf_raise_for_status(refusal, "commit")
    done = command("--format adapter --out out --push me/model")
    assert done.status == 1
    assert "written and checked, but not uploaded" in done.err
    assert "Too many files." in done.err
    assert Path("out/adapter_model.safetensors").exists()


@pytest.mark.slow
def test_after_unsloth_another_process_does_the_work(run, tmp_path):
    script = (
        "import sys, art_unsloth as au; sys.modules['unsloth'] = sys\n"
        "assert au.export(sys.argv[1], 'merged', sys.argv[2]).check.survived > 0.99\n"
        "assert 'torch' not in sys.modules"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(au.__file__).parents[1])}
    (tmp_path / "gguf.py").write_text("raise SystemExit('a script of the user')")
    command = [sys.executable, "-P", "-c", script, run, tmp_path / "out"]
    subprocess.run(command, env=environment, cwd=tmp_path, check=True)
