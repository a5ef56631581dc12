import pytest
from hypothesis import given
from hypothesis import strategies as st

from art_unsloth.rollout.tool_calls import BARE, TAGGED
from art_unsloth.types import ToolCall
from tests.scripted import call

ADD = ToolCall("add", {"a": 1})
PIECES = [
    "<tool_call>",
    "</tool_call>",
    '{"name": "f", ',
    '"parameters": ',
    '"arguments": ',
    "{",
    "}",
]
TEXT = st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=8).map("".join)
VALUES = st.recursive(st.none() | st.integers() | TEXT, lambda inner: st.lists(inner, max_size=2))
CALLS = st.builds(
    ToolCall,
    st.from_regex(r"[a-z_]{1,6}", fullmatch=True),
    st.dictionaries(TEXT, VALUES, max_size=2),
)


@pytest.mark.parametrize(
    ("calls", "text", "around", "wanted"),
    [
        (TAGGED, "Let me see.\n" + call("add", '{"a": 1}'), "Let me see.", [ADD]),
        (TAGGED, call("add", '{"a": 1}') + "\n" + call("now"), "", [ADD, ToolCall("now")]),
        (TAGGED, '<tool_call>{"name": "add", "arguments": "{\\"a\\": 1}"}', "", [ADD]),
        (TAGGED, call("run", '{"code": "a\nb"}'), "", [ToolCall("run", {"code": "a\nb"})]),
        (BARE, '{"name": "add", "parameters": {"a": 1}}', "", [ADD]),
        (BARE, 'So: {"type": "function", "name": "add", "parameters": {"a": 1}}', "So:", [ADD]),
        (BARE, "; ".join(['{"name": "add", "parameters": {"a": 1}}'] * 2), "", [ADD, ADD]),
        (BARE, '{"name": "Ana", "age": 30}', '{"name": "Ana", "age": 30}', []),
    ],
)
def test_calls_are_read(calls, text, around, wanted):
    assert calls.read(text) == (around, wanted)


@pytest.mark.parametrize(
    ("calls", "text"),
    [
        (TAGGED, "<tool_call>add(1)</tool_call>"),
        (TAGGED, call("add", "[1]")),
        (TAGGED, '<tool_call>{"name": "add"} and more'),
        (TAGGED, call("add", '{"a": ' + "[" * 200 + "]" * 200 + "}")),
        (TAGGED, call("add", '{"a": ' + "9" * 5000 + "}")),
        (TAGGED, call(" ")),
        (BARE, '{"name": "add", "parameters": {"a": }'),
        (BARE, "{'name': 'add', 'parameters': {}}"),
    ],
)
def test_a_malformed_call_says_what_is_wanted_and_stays_in_the_text(calls, text):
    around, (found,) = calls.read(text)
    assert "JSON" in found.fault
    assert around == text


@pytest.mark.parametrize("calls", [TAGGED, BARE])
@given(st.lists(CALLS, min_size=1, max_size=3))
def test_what_is_written_is_read_back(calls, made):
    reply = {"role": "assistant", "content": "Hm.", "tool_calls": [c.as_dict() for c in made]}
    assert calls.read(calls.text_of(reply)) == ("Hm.", made)


@pytest.mark.parametrize("calls", [TAGGED, BARE])
@given(st.lists(CALLS, max_size=2), st.integers(1, 4))
def test_a_call_that_is_cut_off_is_faulty_and_spares_those_before_it(calls, made, missing):
    last = calls.write(ADD).removesuffix("\n</tool_call>")[:-missing]
    around, found = calls.read("\n".join([*map(calls.write, made), last]))
    assert (around, found[:-1], bool(found[-1].fault)) == (last.strip(), made, True)


@pytest.mark.parametrize("calls", [TAGGED, BARE])
@given(TEXT)
def test_text_without_a_readable_call_is_kept_whole(calls, text):
    around, found = calls.read(text)
    assert around == text.strip() or any(not each.fault for each in found)
