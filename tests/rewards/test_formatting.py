import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from art_unsloth.errors import InputError
from art_unsloth.rewards import formatting as module
from art_unsloth.rewards.formatting import formatting
from art_unsloth.types import Rollout, Task

PERSON = {
    "type": "object",
    "required": ["name", "age"],
    "properties": {"name": {"type": "string", "pattern": "^[A-Z]"}, "age": {"$ref": "#/$defs/age"}},
    "patternProperties": {"^x-": {"type": "string"}},
    "additionalProperties": False,
    "$defs": {"age": {"type": "integer"}},
}
SLOW, SLOW_TEXT = "^(a|aa)+$", "a" * 60 + "!"


def score(reply, **options):
    return formatting(**options)(Rollout.of(Task("Go."), reply))


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("<think>a\nb</think>\n<answer>1</answer>\n", 1),
        ("Sure! <think>a</think><answer>1</answer>", 0.8),
        ("<answer>1</answer><think>a</think>", 0.8),
        ("<think>a<answer>1</answer></think>", 0.4),
        ("<think>a</think><answer>1", 0.6),
        ("<answer>1</answer>", 0.4),
        ("<think> </think><answer>1</answer>", 0.4),
        ("<think>a</think><answer>1</answer><answer>2</answer>", 0.4),
        ("<think>a", 0.2),
        ("<think></think><answer></answer>", 0),
        ("<think>...</think><answer>...</answer>", 0),
        ("<think>a</think><answer>1</answer>" * 2, 0),
        ("1", 0),
        ("", 0),
    ],
)
def test_tags(reply, expected):
    assert score(reply) == pytest.approx(expected)


def test_other_tags():
    assert score("<sql>SELECT 1 < 2</sql>", tags=["sql"]) == 1
    assert score("<answer>1</answer>", tags=["sql"]).reason == "<sql> is missing"


@given(st.lists(st.sampled_from(["<think>", "</think>", "<answer>", "</answer>", "a", " "])))
def test_repeating_a_reply_never_pays(pieces):
    reply = "".join(pieces)
    assert 0 <= score(reply * 2) <= score(reply) <= 1


@pytest.mark.parametrize(
    ("reply", "expected"),
    [("Why: a\nb\nSo: 4\n", 1), ("Hi. Why: a So: 4", 0.5), ("Why: a", 0.25), ("4", 0), ("", 0)],
)
def test_pattern(reply, expected):
    assert score(reply, pattern=r"Why: .+So: \d+") == expected


def test_an_empty_match_earns_nothing():
    assert score("words", pattern=r"\d*") == 0


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ('{"name": "Ann", "age": 3, "x-note": "hi"}', 1),
        ('```json\n{"name": "Ann", "age": 3}\n```', 0.8),
        ('{"name": "Ann", "age": 3, "other": 1}', 0.75),
        ('{"name": "Ann", "age": 3, "x-note": 1}', 0.75),
        ('{"name": "ann", "age": 3}', 0.5),
        ('{"name": "Ann"}', 0.5),
        ('{"other": 1}', 0.25),
        ("{}", 0.1),
        ("42", 0.1),
        ('{"name": "Ann", "age": NaN}', 0),
        ('{"broken": {"name": "Ann", "age": 3}', 0),
        ("Ann is 3.", 0),
        pytest.param("[" * 50_000, 0, id="deep"),
        pytest.param("9" * 10**6, 0, id="long"),
    ],
)
def test_json_schema(reply, expected):
    assert score(reply, json_schema=PERSON) == pytest.approx(expected)


@given(st.text(), st.sampled_from([{}, {"pattern": r"\w+"}, {"json_schema": PERSON}]))
def test_any_text_gets_a_score_and_a_one_line_reason(reply, options):
    result = score(reply, **options)
    assert 0 <= result <= 1
    assert len(result.reason.splitlines()) == 1


@pytest.mark.parametrize(
    ("reply", "options"),
    [
        (SLOW_TEXT, {"pattern": SLOW}),
        (json.dumps(SLOW_TEXT), {"json_schema": {"pattern": SLOW}}),
        (json.dumps({SLOW_TEXT: 1}), {"json_schema": {"patternProperties": {SLOW: {}}}}),
    ],
)
def test_backtracking_is_stopped(reply, options, monkeypatch):
    monkeypatch.setattr(module, "MATCH_SECONDS", 0.02)
    result = score(reply, **options)
    assert (result, result.reason) == (0, "a regular expression took too long on this reply")


@pytest.mark.parametrize(
    "options",
    [
        {"tags": ["a"], "pattern": "a"},
        {"tags": []},
        {"tags": ["<a>"]},
        {"tags": ["a", "a"]},
        {"pattern": "("},
        {"pattern": ""},
        {"json_schema": {"type": "thing"}},
        {"json_schema": {"pattern": "("}},
        {"json_schema": {"$schema": 3}},
        {"json_schema": {"$ref": "#/$defs/missing"}},
        {"json_schema": {"patternProperties": {}, "unevaluatedProperties": False}},
    ],
)
def test_a_bad_option_is_refused(options):
    with pytest.raises(InputError):
        formatting(**options)


def test_an_outside_schema_is_never_fetched(tmp_path):
    outside = tmp_path / "schema.json"
    outside.write_text("{}")
    with pytest.raises(InputError, match="Nothing is fetched"):
        formatting(json_schema={"items": {"$ref": outside.as_uri()}})
