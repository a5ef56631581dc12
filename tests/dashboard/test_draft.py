import os

import pytest

from art_unsloth.config import load_config
from art_unsloth.config.loading import PRESETS, preset_names
from art_unsloth.dashboard.forms.fields import option_fields, setting_fields
from art_unsloth.dashboard.presets import Draft, list_presets, preset_path
from art_unsloth.errors import InputError
from art_unsloth.rewards.building import BUILT_IN, options_of

COMMENTED = """\
# Mine.
extends: smol-demo
lora:
    r: 8  # small
    target_modules:
        - q_proj  # queries
        - v_proj

# What counts.
rewards:
- correctness  # above all
- {use: length, weight: 0.1}

# The end.
"""


@pytest.fixture
def draft(tmp_path):
    (tmp_path / "mine.yaml").write_text(COMMENTED)
    return Draft(tmp_path, "mine")


def type_in(draft, key, typed):
    draft.set_value(key, setting_fields()[key].parsed(typed))


def test_edits_keep_comments_order_and_indentation(draft):
    type_in(draft, "lora.r", "4")
    type_in(draft, "lora.target_modules", "q_proj")
    type_in(draft, "lora.lora_dropout", "5.0e-2")
    draft.set_reward(1, "weight", 0.5)
    draft.save("mine")
    expected = COMMENTED.replace("r: 8", "r: 4").replace("0.1}", "0.5}")
    assert draft.path.read_text() == expected.replace("    - v_proj", "lora_dropout: 5.0e-2")


@pytest.mark.parametrize("name", preset_names())
def test_a_copy_of_a_shipped_preset_means_the_same(tmp_path, name):
    draft = Draft(tmp_path, name)
    draft.set_value("grpo.max_steps", 7)
    draft.save("copy")
    assert load_config(draft.path) == load_config(name, {"grpo.max_steps": 7, "name": "copy"})
    assert draft.text.count("#") == (PRESETS / f"{name}.yaml").read_text().count("#")


@pytest.mark.parametrize(
    "text",
    [
        "{extends: smol-demo, lora: {r: 8}}",
        "grpo: {max_steps: &n 8}\nlora: {r: *n}\n",
        "---\nlora:\n  # r: 8\n...\n",
        "lora: 5",
        "extends:\tsmol-demo\t\nlora:\n  r:\t8\t# small\n\t\n  lora_alpha: 16\n",
        "data:\n  system_prompt: |\n    # Rules\n",
    ],
)
def test_the_form_edits_any_layout(draft, text):
    draft.set_text(text)
    before = draft.config.model_dump()
    type_in(draft, "lora.r", "3")
    assert not draft.problems
    assert draft.config.model_dump() == {**before, "lora": {**before["lora"], "r": 3}}


@pytest.mark.parametrize("typed", ["no", "007", "a: b # c", "two\nlines", "null", "[x"])
def test_text_stays_text(draft, typed):
    type_in(draft, "data.system_prompt", typed)
    assert draft.config.data.system_prompt == typed


@pytest.mark.parametrize("typed", ["0", "many", "", "1e99", "1.5", "."])
def test_a_bad_value_is_a_problem_of_its_key_and_cannot_be_saved(draft, typed):
    type_in(draft, "lora.r", typed)
    assert [problem.key for problem in draft.problems] == ["lora.r"]
    with pytest.raises(InputError, match=r"lora\.r"):
        draft.save("mine")


def test_the_form_leaves_unreadable_yaml_alone(draft):
    draft.set_text("lora: [")
    with pytest.raises(InputError, match="Fix the YAML"):
        type_in(draft, "lora.r", "4")
    assert draft.text == "lora: ["


def test_help_and_bounds_come_from_the_schema():
    assert setting_fields()["lora.r"].help.endswith("needs more memory. At least 1, at most 512.")
    assert setting_fields()["model.max_seq_length"].help.endswith("At least 2.")
    assert setting_fields()["model.backend"].choices == ["auto", "unsloth", "torch"]


@pytest.mark.parametrize(("name", "own"), [("qwen-7b", "correctness"), ("smol-frozenlake", "env")])
def test_a_tasks_own_rewards_stay_when_one_is_added(tmp_path, name, own):
    draft = Draft(tmp_path, name)
    draft.add_reward("length")
    assert [reward.use for reward in draft.config.rewards] == [own, "length"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [("smol-demo", "shipped"), ("mine", "already"), ("../out", "name"), ("", "name")],
)
def test_saving_refuses(draft, tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        Draft(tmp_path, "qwen-test").save(name)
    assert [path.name for path in tmp_path.iterdir()] == ["mine.yaml"]


def test_a_file_that_changed_meanwhile_is_kept(draft):
    draft.path.write_text("extends: qwen-test\n")
    with pytest.raises(InputError, match="changed on disk"):
        draft.save("mine")
    assert draft.path.read_text() == "extends: qwen-test\n"


def test_a_failed_write_leaves_the_old_file(draft, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    type_in(draft, "lora.r", "4")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space"):
        draft.save("mine")
    assert draft.path.read_text() == COMMENTED


def test_only_presets_inside_the_folder_are_offered(draft, tmp_path):
    folder = tmp_path / "inner"
    folder.mkdir()
    (folder / "link.yaml").symlink_to(draft.path)
    assert list_presets(folder) == preset_names()
    with pytest.raises(InputError, match="no preset"):
        preset_path(folder, "../mine")


def test_an_extended_python_file_runs_in_another_process(draft, tmp_path):
    (tmp_path / "base.py").write_text("import os\nconfig = {'grpo': {'seed': os.getpid()}}")
    (tmp_path / "between.yaml").write_text("extends: base.py")
    draft.set_text("extends: between")
    assert draft.config.grpo.seed not in (0, os.getpid())


def test_a_key_in_a_preset_is_hidden_and_comes_back(tmp_path, monkeypatch):
    monkeypatch.setenv("ODDLY_NAMED", "made-up-key-42")
    text = "judge: {api_key_env: ODDLY_NAMED, base_url: 'http://x/?k=made-up-key-42'}"
    (tmp_path / "keyed.yaml").write_text(text)
    shown = Draft(tmp_path, "keyed").mask.hide(text)
    assert "made-up-key" not in shown
    assert Draft(tmp_path, "keyed").mask.reveal(shown) == text


def test_every_option_of_a_reward_has_a_box():
    assert all(option_fields(use).keys() == options_of(use).keys() for use in BUILT_IN)


@pytest.mark.parametrize(
    ("key", "typed", "value"),
    [
        ("env.command", "python 'my agent.py' {prompt}", ["python", "my agent.py", "{prompt}"]),
        ("env.options", "{id: Taxi-v3}", {"id": "Taxi-v3"}),
        ("data.labels", '["yes, please", "no"]', ["yes, please", "no"]),
        ("data.labels", "", None),
        ("data.answer_column", "[a, b]", ["a", "b"]),
        ("data.decimal_comma", "true", True),
        ("model.thinking", "auto", "auto"),
    ],
)
def test_a_box_takes_each_kind_of_value(key, typed, value):
    assert setting_fields()[key].parsed(typed) == value
