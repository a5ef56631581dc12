import datasets
import huggingface_hub.constants
import pytest

from art_unsloth.config.schema import DataSettings
from art_unsloth.data.sources import load_tasks, tasks_from_python
from art_unsloth.errors import InputError
from tests.hub_server import stand_in_hub

CARD = """---
configs:
- {config_name: easy, data_files: [{split: train, path: easy.jsonl}]}
- {config_name: hard, data_files: [{split: train, path: hard.jsonl}]}
---
"""


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "sums"
    path.mkdir()
    (path / "README.md").write_text(CARD)
    for level in ("easy", "hard"):
        (path / f"{level}.jsonl").write_text(f'{{"question": "{level}?", "answer": "4"}}\n' * 3)
    return str(path)


def test_subset(folder):
    tasks = load_tasks(folder, DataSettings(subset="hard"), split="train")
    assert {(task.question, task.answer) for task in tasks} == {("hard?", "4")}


@pytest.mark.parametrize(
    ("subset", "split", "key", "fix"),
    [
        (None, "train", "data.subset", "easy, hard"),
        ("hart", "train", "data.subset", "Did you mean hard"),
        ("easy", "test", "data.eval_split", "Choose from: train"),
    ],
)
def test_a_wrong_subset_or_split_lists_the_right_ones(folder, subset, split, key, fix):
    with pytest.raises(InputError, match=fix) as error:
        load_tasks(folder, DataSettings(subset=subset), split=split)
    assert error.value.problems[0].key == key


def test_unreachable_hub():
    with pytest.raises(InputError, match="the hub cannot be reached"):
        load_tasks("someone/aggregated", DataSettings(), split="train")


def test_offline_the_cached_subsets_are_listed(folder):
    for subset in ("easy", "hard"):
        load_tasks(folder, DataSettings(subset=subset), split="train")
    with pytest.raises(InputError, match=r"Choose from: (easy, hard|hard, easy)\."):
        load_tasks("sums", DataSettings(), split="train")


@pytest.mark.parametrize(
    ("refusal", "said"),
    [
        ((403, {"X-Error-Code": "GatedRepo"}), "Ask for access"),
        ((404, {"X-Error-Code": "RepoNotFound"}), "Check the spelling"),
        ((401, {"X-Error-Message": "Invalid credentials in Authorization header"}), "your token"),
        ((507, {}), "cannot be reached"),
        (None, "made by a script"),
    ],
)
def test_what_the_hub_does_not_give(refusal, said, monkeypatch, tmp_path):
    with stand_in_hub(monkeypatch, tmp_path / "hub") as hub:
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", hub.url)
        hub.files, hub.refusal = {"README.md": "Sums", "sums.py": "pass"}, refusal
        with pytest.raises(InputError, match=said):
            load_tasks("someone/sums", DataSettings(), split="train")


def test_a_broken_file_in_a_folder_gives_its_cause(tmp_path):
    (tmp_path / "train.jsonl").write_text('{"question": "a"}\n{"question": \n')
    with pytest.raises(InputError, match="JSON parse error"):
        load_tasks(str(tmp_path), DataSettings(), split="train")


def test_folders_from_save_to_disk(tmp_path):
    rows = datasets.Dataset.from_list([{"question": "2 + 2?", "answer": "4"}])
    datasets.DatasetDict(train=rows).save_to_disk(tmp_path / "saved")
    for folder in ("saved", "saved/train"):
        [task] = load_tasks(str(tmp_path / folder), DataSettings(), split="train")
        assert (task.question, task.answer) == ("2 + 2?", "4")
    with pytest.raises(InputError, match="Choose from: train"):
        load_tasks(str(tmp_path / "saved"), DataSettings(), split="test")


def test_no_load_is_reported():
    assert not datasets.config.HF_UPDATE_DOWNLOAD_COUNTS


def test_a_dataset_object_is_a_list_of_tasks():
    dataset = datasets.Dataset.from_list([{"problem": "2 + 2?", "solution": "4"}])
    [task] = tasks_from_python(dataset, DataSettings())
    assert (task.question, task.answer) == ("2 + 2?", "4")
    with pytest.raises(InputError, match="DataFrame"):
        tasks_from_python(dataset.to_pandas(), DataSettings())
