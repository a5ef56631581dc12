import copy
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from art_unsloth import Config, InputError, load_config
from art_unsloth.config.schema import SECTIONS
from art_unsloth.config.yaml_text import to_yaml


def problems(settings):
    with pytest.raises(InputError) as caught:
        load_config(settings)
    return caught.value.problems


def batch(size, accumulation, generations):
    return {
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": accumulation,
        "num_generations": generations,
    }


def test_a_step_of_half_a_group_is_refused_with_the_accumulation_that_fits():
    (problem,) = problems({"grpo": batch(1, 4, 8)})
    assert problem.fix == "Set grpo.gradient_accumulation_steps to 8."


@given(st.integers(1, 12), st.integers(1, 12), st.integers(2, 12))
def test_a_batch_is_kept_as_it_is_or_refused_with_a_fix_that_works(size, accumulation, group):
    if size * accumulation % group:
        (problem,) = problems({"grpo": batch(size, accumulation, group)})
        accumulation = int(problem.fix.split()[-1].rstrip("."))
    asked = batch(size, accumulation, group)
    assert asked.items() <= load_config({"grpo": asked}).grpo.model_dump().items()


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"grpo": batch(1, 1, 1)}, "grpo.num_generations"),
        ({"grpo": {"temperature": 0}}, "grpo.temperature"),
        ({"grpo": {"beta": float("nan")}}, "grpo.beta"),
        ({"grpo": {"loss_type": "ppo"}}, "grpo.loss_type"),
        ({"grpo": {"num_iterations": 2, "save_steps": 5}}, "grpo.save_steps"),
        ({"lora": {"r": True}}, "lora.r"),
        ({"lora": {"r": 1.5}}, "lora.r"),
        ({"lora": {"target_modules": []}}, "lora.target_modules"),
        ({"lora": {"target_modules": [None]}}, "lora.target_modules"),
        ({"lora": {None: 1}}, "lora.None"),
        ({"model": {"gradient_checkpointing": "often"}}, "model.gradient_checkpointing"),
        ({"model": "qwen"}, "model"),
        ({"rewards": []}, "rewards"),
        ({"rewards": ["format", {"weight": 1}]}, "rewards.1.use"),
        ({"rewards": [len]}, "rewards.0"),
        ({"rewards": [{"use": "format", "options": {"a": object()}}]}, "rewards.0.options"),
        ({"name": "../up"}, "name"),
    ],
)
def test_a_bad_value_is_one_problem_under_its_dotted_key(settings, key):
    assert [problem.key for problem in problems(settings)] == [key]


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"grpo": {"learning_rat": 1}}, "grpo.learning_rate?"),
        ({"grpo": {"lr": 1}}, "grpo.learning_rate?"),
        ({"grpo": {"lora_alpa": 1}}, "lora.lora_alpha?"),
        ({"lora": {"alpha": 1}}, "lora.lora_alpha?"),
        ({"lora": {"R": 1}}, "lora.r?"),
        ({"max_steps": 1}, "grpo.max_steps?"),
        ({"extend": "smol-demo"}, "extends?"),
        ({"reward": ["format"]}, "rewards?"),
        ({"lora.r": 8}, "Nest it"),
        ({"eval": {"zzz": 1}}, "Choose from: eval.size"),
        ({"rewards": [{"use": "format", "tags": []}]}, "under `options`"),
    ],
)
def test_an_unknown_key_suggests_the_nearest(settings, fix):
    (problem,) = problems(settings)
    assert fix in problem.fix


def test_all_problems_come_at_once_and_the_settings_are_left_alone():
    settings = {"lora": {"r": 0, "x": 1}, "grpo": batch(1, 4, 8), "rewards": [1, "format", 2]}
    before = copy.deepcopy(settings)
    keys = {problem.key for problem in problems(settings)}
    assert keys == {
        "lora.r",
        "lora.x",
        "grpo.gradient_accumulation_steps",
        "rewards.0",
        "rewards.2",
    }
    assert settings == before


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "a.py:b"])
NAMES = SCALARS | st.sampled_from(
    ["use", "options", *(name for kind in SECTIONS.values() for name in kind.model_fields)]
)
VALUES = st.recursive(SCALARS, lambda v: st.lists(v) | st.dictionaries(NAMES, v), max_leaves=6)


@given(st.dictionaries(st.sampled_from([*Config.model_fields, None, 1.5]), VALUES), st.booleans())
def test_any_settings_are_explained_or_can_be_stored(settings, test_mode):
    with suppress(InputError):
        to_yaml(load_config(settings, test_mode=test_mode))
