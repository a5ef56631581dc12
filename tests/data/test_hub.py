import datasets
import huggingface_hub.constants
import pytest

from art_unsloth.config.schema import DataSettings
from art_unsloth.data.sources import load_tasks, tasks_from_python
from art_unsloth.errors import InputError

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


def test_subset_and_limit(folder):
    tasks = load_tasks(folder, DataSettings(subset="hard"), split="train", limit=2)
    assert [(task.question, task.answer) for task in tasks] == [("hard?", "4")] * 2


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
        load_tasks("someone/sums", DataSettings(), split="train")


def test_gated_data_set(monkeypatch):
    def refuse(name, *args, **kwargs):
        raise datasets.exceptions.DatasetNotFoundError(
            f"Dataset '{name}' is a gated dataset on the Hub."
        )

    monkeypatch.setattr(datasets, "load_dataset", refuse)
    with pytest.raises(InputError, match="Ask for access"):
        load_tasks("someone/sums", DataSettings(), split="train")


def test_a_dataset_object_is_a_list_of_tasks():
    dataset = datasets.Dataset.from_list([{"problem": "2 + 2?", "solution": "4"}])
    [task] = tasks_from_python(dataset, DataSettings())
    assert (task.question, task.answer) == ("2 + 2?", "4")
    with pytest.raises(InputError, match="DataFrame"):
        tasks_from_python(dataset.to_pandas(), DataSettings())
