import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from art_unsloth import InputError, load_config
from art_unsloth.config.loading import parse_assignment

SMALL, LARGE = "Qwen/Qwen2.5-1.5B-Instruct", "Qwen/Qwen2.5-7B-Instruct"
LLAMA, SMOL = "unsloth/Llama-3.1-8B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


def with_set(*assignments, source="smol-demo", **options):
    return load_config(source, dict(map(parse_assignment, assignments)), **options)


@pytest.mark.parametrize(
    ("preset", "model", "test_mode", "base", "name", "is_shortened"),
    [
        (None, None, False, "qwen-7b", LARGE, False),
        (None, "qwen", False, "qwen-7b", LARGE, False),
        (None, "llama", False, "llama-8b", LLAMA, False),
        (None, "me/mine", False, "qwen-7b", "me/mine", False),
        (None, None, True, "qwen-test", SMALL, False),
        (None, "qwen", True, "qwen-test", SMALL, False),
        (None, "llama", True, "llama-8b", LLAMA, True),
        (None, "me/mine", True, "qwen-7b", "me/mine", True),
        ("smol-demo", None, False, "smol-demo", SMOL, False),
        ("smol-demo", "qwen", False, "smol-demo", LARGE, False),
        ("smol-demo", "llama", False, "smol-demo", LLAMA, False),
        ("smol-demo", None, True, "smol-demo", SMOL, True),
        ("smol-demo", "qwen", True, "smol-demo", LARGE, True),
        ("qwen-test", SMOL, False, "qwen-test", SMOL, False),
        ("qwen-test", None, True, "qwen-test", SMALL, False),
        ("qwen-test", SMOL, True, "qwen-test", SMOL, True),
    ],
)
def test_preset_model_and_test_mode(preset, model, test_mode, base, name, is_shortened):
    expected = load_config(base)
    expected.model.name = name
    if is_shortened:
        expected.grpo.max_steps, expected.grpo.warmup_steps, expected.eval.size = 2, 0, 8
        expected.sft.max_steps = expected.adapt.max_adaptation_steps = 2
        expected.adapt.max_cycles = expected.benchmark.max_problems = 1
    assert load_config(preset, model=model, test_mode=test_mode) == expected


def test_a_smoke_test_never_lengthens_and_yields_to_overrides():
    config = with_set("grpo.max_steps=9", source={"eval": {"size": 0}}, test_mode=True)
    assert (config.grpo.max_steps, config.eval.size) == (9, 0)


def test_a_smoke_test_hides_no_bad_value():
    with pytest.raises(InputError) as caught:
        load_config({"grpo": {"max_steps": -5}, "eval": 64}, test_mode=True)
    assert [problem.key for problem in caught.value.problems] == ["grpo.max_steps", "eval"]


@pytest.mark.parametrize(
    ("assignment", "value"),
    [
        ("grpo.learning_rate=5e-6", 5e-6),
        ("model.load_in_4bit=True", True),
        ("lora.target_modules=q_proj, v_proj", ["q_proj", "v_proj"]),
        ("lora.target_modules=[q_proj]", ["q_proj"]),
        ("wandb.tags=1.10", ["1.10"]),
        ("wandb.name=2025-01-01", "2025-01-01"),
        ("data.system_prompt=Reply: [a=b] # briefly", "Reply: [a=b] # briefly"),
        ("data.system_prompt='null'", "null"),
        ("data.system_prompt=null", None),
        ("name=1.10", "1.10"),
        ('data.system_prompt="Yes" or "No"', '"Yes" or "No"'),
        ("wandb.tags=2025-01-31", ["2025-01-31"]),
    ],
)
def test_set_reads_a_value_as_its_setting_needs(assignment, value):
    found = with_set(assignment).model_dump()
    for part in assignment.partition("=")[0].split("."):
        found = found[part]
    assert found == value


def test_set_names_rewards_and_changes_one_by_its_number(write, tmp_path):
    first, second = with_set(
        "rewards=format,r.py:f", "rewards.1.weight=0.5", "rewards.0.options.tags=[a]"
    ).rewards
    assert (first.use, first.options) == ("format", {"tags": ["a"]})
    assert (second.use, second.weight) == (f"{tmp_path}/r.py:f", 0.5)


@pytest.mark.parametrize(
    ("assignments", "said"),
    [
        (["lora.r"], "KEY=VALUE"),
        (["lora.=3"], "KEY=VALUE"),
        (["lora.target_modules=[a"], "not valid YAML"),
        (["rewards.0.weight=2"], "list no rewards"),
        (["rewards=format", "rewards.1.weight=2"], "from 0 to 0"),
        (["extends=qwen-7b"], "--preset"),
    ],
)
def test_a_bad_set_is_explained(assignments, said):
    with pytest.raises(InputError, match=said):
        with_set(*assignments)


def test_an_override_leaves_the_meaning_of_its_neighbours(write):
    write("sums/notes.txt")
    assert with_set("data.seed=1").data.train == "sums"


PIECES = [*"[]{},'\"\\=#*&.1a é\n", ": ", "- ", "null", "1e999", "!!int ", "use", "r.py:f"]
TYPED = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)
KEYS = st.lists(
    st.sampled_from(["lora", "r", "rewards", "0", "use", "options", "env", "data", "train", ""]),
    min_size=1,
    max_size=4,
).map(".".join) | st.sampled_from(["lora.r", "wandb.tags", "rewards", "env.options", "data.train"])


@given(TYPED, st.floats(0, 1), st.integers(1, 512))
def test_set_gives_back_any_text_and_number(text, rate, rank):
    config = with_set(
        f"data.system_prompt=Say {text}",
        f"wandb.name={json.dumps(text)}",
        f"grpo.learning_rate={rate}",
        f"lora.r={rank}",
        source={},
    )
    assert (config.data.system_prompt, config.wandb.name) == (f"Say {text}", text)
    assert (config.grpo.learning_rate, config.lora.r) == (rate, rank)


@given(
    st.sampled_from(["0", "1", "2", "-1", "use", "²", "9" * 5000]) | st.text("01a +-", min_size=1)
)
def test_set_picks_from_a_list_only_by_a_number_in_range(entry):
    assignment, source = f"rewards.{entry}.weight=3", {"rewards": ["format", "length"]}
    if entry.lstrip("0") in ("", "1") and len(entry) < 10:
        weights = [each.weight == 3 for each in with_set(assignment, source=source).rewards]
        assert weights == [int(entry) == 0, int(entry) == 1]
    else:
        with pytest.raises(InputError, match="from 0 to 1"):
            with_set(assignment, source=source)


@given(KEYS, TYPED)
def test_any_set_is_taken_or_explained_under_its_key(key, value):
    try:
        with_set(f"{key}={value}", source={"rewards": ["format"]})
    except InputError as error:
        assert key.partition(".")[0] in str(error)
