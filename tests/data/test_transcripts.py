"""What `sft` learns from a row, and what it must not."""

import json

import pytest

from art_unsloth.config.schema import DataSettings
from art_unsloth.data.conversations import conversations_from_python
from art_unsloth.errors import InputError


def transcripts(*rows):
    return conversations_from_python(rows, DataSettings())


def learned(row):
    return [
        m["content"] for m in row["messages"] if m["role"] == "assistant" and m.get("weight") != 0
    ]


def test_no_rejected_reply_is_learned(command):
    ask, bad, good = (
        {"role": r, "content": c}
        for r, c in [("user", "?"), ("assistant", "BAD"), ("assistant", "ok")]
    )
    rows = [
        {"messages": [ask, bad | {"loss": False}, ask, good]},
        {"messages": [ask, bad | {"loss": False}]},
        {"messages": [ask, bad | {"loss": "false"}]},
        {"messages": [ask, bad | {"weight": "0"}]},
        {"messages": [ask, bad], "label": False},
        {"prompt": "?", "completion": "BAD", "label": "FALSE"},
        {"prompt": "?", "completion": "ok", "label": True},
        {"system": "Be French.", "prompt": "?", "chosen": "ok", "rejected": "BAD"},
        {"prompt": "?", "chosen": [ask, good], "rejected": [ask, bad], "messages": [ask, bad]},
        {"text": "Dull.", "label": 0},
        {"instruction": "Plural.", "input": "goose", "output": "geese"},
    ]
    read = command("tasks --transcripts", rows)
    assert [*map(learned, read)] == [["ok"]] * 4 + [["0"], ["geese"]]
    assert read[2]["messages"][0] == {"role": "system", "content": "Be French."}
    assert "5 transcripts are marked as not to be learned" in command.said


@pytest.mark.parametrize(
    ("column", "no", "yes"),
    [
        ("label", "bad", "good"),
        ("label", "rejected", "chosen"),
        ("Label", "N", "Y"),
        ("label", "FALSCH", "WAHR"),
        ("kto_tag", -1, 1),
        ("loss", False, None),
        ("rejected", True, False),
    ],
)
def test_a_row_that_is_flagged_is_not_learned(column, no, yes):
    rows = [
        {"prompt": "?", "completion": x, column: said} for x, said in [("BAD", no), ("ok", yes)]
    ]
    assert [each.messages[-1]["content"] for each in transcripts(*rows)] == ["ok"]


def test_a_flag_that_cannot_be_read_stops_sft_but_not_a_task_that_has_no_use_for_it(load):
    rows = [{"prompt": "?", "answer": "a", "label": x} for x in ("FALSE", "TRUE", "?")]
    with pytest.raises(InputError, match=r"transcripts\[2\]: label is '\?'"):
        transcripts(*rows)
    assert len(load("a.jsonl", json.dumps(rows))) == 3
    assert len(transcripts(*({"text": "?", "label": x} for x in ("yes", "no", "maybe")))) == 3


@pytest.mark.parametrize(
    ("rows", "unread"),
    [
        ([{"label": "schlecht"}, {"label": "gut"}], "label"),
        ([{"label": n} for n in range(3)], "label"),
        ([{"input": "goose"}], "input"),
    ],
)
def test_sft_says_when_it_does_not_read_a_column_that_may_matter(caplog, rows, unread):
    assert len(transcripts(*({"prompt": "?", "completion": "a"} | x for x in rows))) == len(rows)
    assert f"The column {unread} is not read" in caplog.text


@pytest.mark.parametrize(
    ("row", "contents"),
    [
        ({"system": "S", "input": "Q", "output": "A"}, ["S", "Q", "A"]),
        ({"system": "S", "input": "Q", "chosen": "Yes", "rejected": "Yes?"}, ["S", "Q", "Yes"]),
        ({"prompt": "Q", "chosen": "No", "rejected": "Yes"}, ["Q", "No"]),
        ({"prompt": "Q", "response": "BAD", "chosen_response": "A"}, ["Q", "A"]),
        ({"system": "CRM", "text": "Q", "label": "bug"}, ["Q", "bug"]),
        ({"instruction": "Q", "output": "3,5 Millionen"}, ["Q", "3,5 Millionen"]),
    ],
)
def test_a_transcript_has_all_its_parts(row, contents):
    assert [message["content"] for message in transcripts(row)[0].messages] == contents


def test_sharegpt_calls_are_read(command):
    call = {"name": "price_of", "arguments": {"item": "lamp"}}
    turns = {
        "system": "Be brief.",
        "human": "Cost?",
        "function_call": json.dumps(call),
        "observation": "27",
        "gpt": "27.",
    }
    row = {"conversations": [{"from": who, "value": text} for who, text in turns.items()]}
    messages = command("tasks --transcripts", [row])[0]["messages"]
    assert [m["role"] for m in messages] == ["system", "user", "assistant", "tool", "assistant"]
    assert messages[2]["tool_calls"] == [{"function": call}]
