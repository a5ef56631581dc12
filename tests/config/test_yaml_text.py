import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from art_unsloth import InputError, load_config
from art_unsloth.config import yaml_text
from art_unsloth.config.loading import MAX_PRESET_BYTES, preset_names
from art_unsloth.config.yaml_text import MAX_DEPTH, parse_yaml


def doubling(line):
    """Each line stands for two of the one above."""
    return "a0: &a0 {k: 1}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {line.replace('@', f'*a{n}')}\n" for n in range(20)
    )


def nested(levels, inner):
    return "[" * levels + inner + "]" * levels


PAST_A_LIMIT = {
    "aliases": doubling("[@, @]"),
    "merge keys": doubling("{<<: [@, @]}"),
    "aliases as keys": doubling("{? [@, @] : 1}"),
    "itself": "a: &a [*a]",
    "merged into itself": "a: &a {<<: *a}",
    "deep": nested(MAX_DEPTH, "1"),
    "deep through an alias": f"a: &a {nested(30, '1')}\nb: {nested(30, '*a')}",
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_what_is_past_a_limit_is_refused_with_its_line(name):
    with pytest.raises(InputError, match=r"c\.yaml, line \d+ expands to more than the limit"):
        parse_yaml(PAST_A_LIMIT[name], "c.yaml")


def test_reading_stops_at_the_first_value_too_many(monkeypatch):
    monkeypatch.setattr(yaml_text, "MAX_VALUES", 10)
    with pytest.raises(InputError, match="line 10 expands"):
        parse_yaml("- 1\n" * 100 + "\tnot YAML", "c.yaml")


def test_a_large_file_is_refused(write):
    with pytest.raises(InputError, match="the limit is 1 MiB"):
        load_config(write("c.yaml", "#" * (MAX_PRESET_BYTES + 1)))


def test_aliases_and_merge_keys_work_within_the_limits():
    deep = nested(MAX_DEPTH - 2, "1")
    found = parse_yaml(f"deep: {deep}\na: &a {{x: 1, y: 2}}\nb: [{{<<: *a, y: 3}}, *a]", "c.yaml")
    assert found["b"] == [{"x": 1, "y": 3}, {"x": 1, "y": 2}]


@pytest.mark.parametrize(
    ("line", "left"),
    [
        ("system_prompt: End with #### and the number", "End with"),
        ("system_prompt: Use # signs", "Use"),
        ("system_prompt: #### ends it", ""),
        ("criteria: Uses # headings", "Uses"),
        ("name: run #3", "run"),
        ("- Answer question  #1", "Answer question"),
    ],
)
def test_text_that_a_hash_cuts_short_is_warned_of(caplog, line, left):
    parse_yaml(f"data:\n  {line}\n", "c.yaml")
    assert f"c.yaml, line 2: # starts a comment, so the value is only {left!r}" in caplog.text


def test_ordinary_comments_are_not_warned_of(caplog):
    lines = ["a: Be brief.  # why", "b: name # why", "c: 8 #why", "d: 'x y' #why", "e: C# code"]
    parse_yaml(
        "\n".join(
            [*lines, "f: #why", "  g: |", "    End with #### 4", "h: # x", "i j: #why", "  - 1"]
        ),
        "c.yaml",
    )
    for name in preset_names():
        load_config(name)
    assert not caplog.text


def test_tabs_may_stand_for_spaces_except_to_indent():
    text = "a:\t1\t# why\n\t\nb:\t\n\t# why\n  -\tx\ty\t\n  - 'z'\t\nc: |\n  x\n  \ty\n\t"
    assert parse_yaml(text, "c.yaml") == {"a": 1, "b": ["x\ty", "z"], "c": "x\n\ty\n"}
    with pytest.raises(InputError, match=r"(?s)line 2 is not valid YAML.*Indent with spaces"):
        parse_yaml("a:\n\tb: 1", "c.yaml")


PIECES = [*"[]{},'\"\n\t|#1a", ": ", "- ", "? ", "&a ", "*a", "<<: ", "!!bool ", "!!int ", "!!set "]


@given(st.lists(st.sampled_from(PIECES), max_size=10).map("".join))
@example("!!bool a")
@example("!!int ''")
@example("%YAML 1.9\n---")
def test_any_text_is_read_or_explained(text):
    try:
        parse_yaml(text, "c.yaml")
    except InputError as error:
        assert str(error).startswith("c.yaml")
