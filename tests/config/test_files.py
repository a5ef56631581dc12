from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from art_unsloth import Config, InputError, load_config
from art_unsloth.config.loading import PRESETS, preset_names
from art_unsloth.config.yaml_text import parse_yaml, to_yaml


def test_sections_merge_and_lists_replace_down_a_chain(write):
    write("base.yaml", "extends: smol-demo\nlora: {r: 4}\nrewards: [correctness, format]")
    write("mid.yml", "extends: base\nlora: {target_modules: [q_proj]}\nrewards: [format]")
    config = load_config(write("mine.yaml", "extends: mid.yml\ngrpo:\n  # beta: 1\n"))
    assert (config.name, config.lora.r, config.lora.target_modules) == ("mine", 4, ["q_proj"])
    assert [reward.use for reward in config.rewards] == ["format"]
    assert config.grpo == load_config("smol-demo").grpo


def test_paths_count_from_the_file_that_names_them(write, tmp_path):
    write("a/model/config.json")
    write("a/base.yaml", "model: {name: model}\ndata: {train: t.csv}\nrewards: [r.py:brief]")
    config = load_config(write("b/c.yaml", "extends: ../a/base.yaml\ndata: {eval: ../e.jsonl}"))
    assert config.model.name == str(tmp_path / "a/model")
    assert config.data.train == str(tmp_path / "a/t.csv")
    assert config.data.eval == str(tmp_path / "e.jsonl")
    assert config.rewards[0].use == f"{tmp_path}/a/r.py:brief"


def test_a_link_keeps_the_suffix_that_tells_its_format(write, tmp_path):
    (tmp_path / "train.parquet").symlink_to(write("blobs/3f9a"))
    config = load_config({"data": {"train": "train.parquet"}})
    assert config.data.train == str(tmp_path / "train.parquet")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_preset_pasted_from_a_chat_on_windows(write, encoding):
    text = "```yaml\ndata: {system_prompt: Réponds}\nwandb: {name: 2025-01-31}\n```\n"
    write("c.yaml").write_text(text, encoding, newline="\r\n")
    config = load_config("c.yaml")
    assert (config.data.system_prompt, config.wandb.name) == ("Réponds", "2025-01-31")


def test_a_learning_rate_without_a_point_is_a_number(write):
    assert load_config(write("c.yaml", "grpo: {learning_rate: 5e-6}")).grpo.learning_rate == 5e-6


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("extends: c.yaml", "c.yaml -> c.yaml"),
        ("extends: smol-dmo", "extends: There is no preset called 'smol-dmo'"),
        ("extends: smol-demo.yaml", "Did you mean smol-demo?"),
        ("extends: ~nobody-at-all/c.yaml", "There is no file"),
        (f"extends: {'x' * 300}", "no preset"),
        ("extends: [a, b]", "Only one"),
        ("lora:\n\tr: 8", "line 2 is not valid YAML"),
        ("lora: {r: 8}\nlora: {r: 4}", "line 2 is not valid YAML"),
        ("- lora", "not settings"),
        ("# to do", "holds no settings"),
        ("name: a\nextends:\u00a0smol-demo\nlora: {}", "Line 2 has a no-break space"),
    ],
)
def test_a_broken_file_is_explained(write, text, said):
    with pytest.raises(InputError) as caught:
        load_config(write("c.yaml", text))
    assert said in str(caught.value)


@pytest.mark.parametrize("version", ["2", "'2'", "1.1"])
@pytest.mark.parametrize("named", ["new.yaml", "mine.yaml"])
def test_a_newer_format_is_refused_before_its_keys_are_read(write, version, named):
    write("new.yaml", f"format_version: {version}\nextends: [a, b]\nnovelty: 1")
    write("mine.yaml", "format_version: 1\nextends: new.yaml")
    with pytest.raises(InputError, match=r"new\.yaml has format .* reads up to 1") as caught:
        load_config(named)
    assert [problem.fix for problem in caught.value.problems] == ["Upgrade art-unsloth."]


def test_shipped_presets_and_stored_settings_state_their_format():
    stored = to_yaml(load_config({"lora": {"r": 4}}))
    for text in [stored, *(path.read_text() for path in PRESETS.glob("*.yaml"))]:
        assert parse_yaml(text, "The preset")["format_version"] == 1


def test_a_python_config_may_hold_a_config_and_paths(write, tmp_path):
    text = (
        "import pathlib, art_unsloth as au\nconfig = au.load_config('smol-demo')\n"
        "config.lora.r = 4\nconfig.data.train = pathlib.Path('t.csv')"
    )
    config = load_config(write("sub/c.py", text))
    assert (config.lora.r, config.data.train) == (4, str(tmp_path / "sub/t.csv"))


def test_a_python_config_may_list_its_own_functions(write):
    text = (
        "def one(completions): ...\n"
        "config = {'extends': 'smol-demo', 'rewards': [one, {'use': one, 'weight': 2}, 'format']}"
    )
    path = write("c.py", text)
    found = [(reward.use, reward.weight) for reward in load_config(path).rewards]
    assert found == [(f"{path}:one", None), (f"{path}:one", 2), ("format", None)]


@pytest.mark.parametrize(
    ("text", "said"),
    [("settings = {}", "does not define 'config'"), ("\n1 / 0", r"ZeroDivision.*c.py, line 2")],
)
def test_a_broken_python_config_is_explained(write, text, said):
    with pytest.raises(InputError, match=said):
        load_config(write("c.py", text))


@pytest.mark.parametrize("preset", preset_names())
def test_a_runs_config_repeats_it_from_any_folder(write, preset):
    rewards = [{"use": "r.py:f", "weight": 0, "options": {"tags": ["no", "1e3"]}}]
    config = load_config(preset, {"data.eval": Path("held-out"), "rewards": rewards})
    assert load_config(write("runs/one/config.yaml", to_yaml(config))) == config


@given(
    st.text(st.sampled_from(" \n\t\r:#'\"-~0e.n\\{é\u2028\x85\x1b😀")),
    st.floats(min_value=0, max_value=1),
)
def test_any_text_and_number_survive_yaml(text, number):
    config = Config(data={"system_prompt": text}, grpo={"learning_rate": number})
    assert load_config(parse_yaml(to_yaml(config), "config.yaml")) == config


@pytest.mark.parametrize("preset", preset_names())
def test_shipped_presets_leave_the_rewards_to_the_task(preset):
    config = load_config(preset)
    assert (config.rewards, config.eval.metric, config.env.use) == (None, None, None)


def test_only_options_of_known_meaning_are_taken_for_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    teacher = {"model_path": "t.gguf", "vlm_model_dir": "./vlm"}
    game, scorer = {"id": "g.py:Game", "teacher": teacher}, {"model": "./rm"}
    rewards = [{"use": "reward_model", "options": scorer}, {"use": "r.py:f", "options": scorer}]
    config = load_config({"env": {"use": "gym", "options": game}, "rewards": rewards})
    assert config.env.options == {
        "id": f"{tmp_path}/g.py:Game",
        "teacher": {"model_path": f"{tmp_path}/t.gguf", "vlm_model_dir": f"{tmp_path}/vlm"},
    }
    assert [each.options["model"] for each in config.rewards] == [f"{tmp_path}/rm", "./rm"]
    assert load_config({"env": {"use": "e.py:Mine", "options": game}}).env.options == game
