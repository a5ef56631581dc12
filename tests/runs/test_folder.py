import errno
import shutil
from pathlib import Path

import pytest

from art_unsloth import InputError, load_config
from art_unsloth.runs import files
from art_unsloth.runs.files import read_rows
from art_unsloth.runs.folder import RunFolder
from art_unsloth.runs.trained import Trained


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "run").mkdir()
    folder = RunFolder(tmp_path / "run")
    folder.begin(load_config("smol-demo"), status="running")
    return folder


def save(path, text):
    with files.whole_folder(path) as partial:
        (partial / "weights").write_text(text)


def test_an_adapter_that_a_crash_set_aside_is_found_but_a_live_run_is_left_alone(folder):
    save(folder.adapter, "old")
    folder.adapter.rename(folder.path / ".adapter.old")
    with folder.locked(), pytest.raises(InputError, match="no final adapter"):
        Trained.find(folder.path)
    assert (Trained.find(folder.path).adapter / "weights").read_text() == "old"


def test_a_replacement_that_fails_leaves_the_old_folder(folder, monkeypatch):
    def rename(path, target, real=Path.rename):
        if path.suffix == ".partial":
            raise OSError(errno.ENOSPC, "full")
        return real(path, target)

    save(folder.adapter, "old")
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(OSError, match="full"):
        save(folder.adapter, "new")
    assert (folder.adapter / "weights").read_text() == "old"


def test_a_damaged_checkpoint_does_not_displace_a_whole_one(folder):
    for step in (1, 2, 3, 4):
        with folder.new_checkpoint(step) as partial:
            (partial / "weights").write_text("whole")
    (folder.checkpoint(3) / "weights").write_text("cut")
    folder.prune_checkpoints(keep=2)
    assert {path.name for path in folder.checkpoints.iterdir()} == {"checkpoint-2", "checkpoint-4"}


def test_an_alarm_after_a_torn_one_can_be_read(folder):
    folder.alarms.write_text('{"step": 1, "name": "kept"}\n{"step": 3, "name": "late"}\n{"step": 4')
    folder.rewind(2)
    files.append_rows(folder.alarms, [{"step": 3, "name": "new"}])
    assert [row["name"] for row in read_rows(folder.alarms)] == ["kept", "new"]


def test_runs_that_start_in_one_second_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chosen = RunFolder.fresh(None, "sweep")
    first, second = chosen.claimed(), chosen.claimed()
    assert (first.path, second.path.name) == (chosen.path, f"{chosen.path.name}-2")
    named = RunFolder.fresh(tmp_path / "named", "sweep")
    named.path.mkdir()
    assert named.claimed().path == named.path


def test_a_copy_opens_without_its_original(folder, tmp_path):
    copy = shutil.copytree(folder.path, tmp_path / "a copy")
    shutil.rmtree(folder.path)
    (copy / "config.yaml").unlink()
    assert load_config(RunFolder.existing(copy).config) == load_config("smol-demo")


@pytest.mark.parametrize("text", ["", '{"status": "runn', "[]", '{"format_version": "one"}'])
def test_a_damaged_record_is_named(folder, text):
    (folder.path / "run.json").write_text(text)
    with pytest.raises(InputError, match=r"run\.json is damaged"):
        RunFolder.existing(folder.path)
