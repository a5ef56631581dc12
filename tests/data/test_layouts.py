"""Public data sets' layouts, read with no settings. The commands are the real ones."""

import json

import pytest

METALS = ["iron", "mercury", "tin", "zinc"]
LETTERED = "Which?\n\nA. iron\nB. mercury\nC. tin\nD. zinc"


def asked(task):
    return task["prompt"][-1]["content"], task["answer"]


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        (
            {"body": "Six jars.", "question": "How many?", "answer": "6"},
            "Six jars.\n\nHow many?",
            "6",
        ),
        ({"Passage": "P", "question": "Q", "answer": True}, "P\n\nQ", True),
        ({"context": "P", "question": "Q", "answers": {"text": ["a", "b"]}}, "P\n\nQ", ["a", "b"]),
        ({"context": "P", "question": "P. Q", "answer": "a"}, "P. Q", "a"),
        ({"question": "Q", "solution": ["A proof."], "final_answer": ["23"]}, "Q", "23"),
        (
            {"instruction": "Plural.", "input": "goose", "output": "geese"},
            "Plural.\n\ngoose",
            "geese",
        ),
        (
            {"instruction": "A colour.", "input": "", "output": "Red", "text": "x"},
            "A colour.",
            "Red",
        ),
        ({"instruction": "I", "context": "C", "response": "R", "category": "qa"}, "C\n\nI", "R"),
        ({"prompt": "Halve 3.", "reward_model": {"ground_truth": "1.5"}}, "Halve 3.", "1.5"),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            "Q",
            "A",
        ),
        ({"text": "Charged twice", "category": "billing"}, "Charged twice", "billing"),
        ({"question": "Q", "category": "easy"}, "Q", None),
        ({"prompt": "Q", "completion": "BAD", "label": False}, "Q", None),
        ({"question": "Which?", "choices": METALS, "answer": "b"}, LETTERED, "B"),
        ({"question": "Which?", "choices": METALS, "answer": "Mercury"}, LETTERED, "B"),
        ({"question": "Which?", "choices": METALS, "answer": 0}, LETTERED, "A"),
        ({"question": "Which?", "options": METALS, "answer": "4"}, LETTERED, "D"),
        (
            {
                "question": "Which?",
                "options": [*map("{}){}".format, "ABCD", METALS)],
                "correct": "B",
            },
            LETTERED,
            "B",
        ),
        (
            {
                "question": "Which?",
                "choices": {"text": METALS, "label": [*"1234"]},
                "answerKey": "2",
            },
            LETTERED,
            "B",
        ),
        (
            {"question": "Which?", "choices": "['iron' 'mercury' 'tin' 'zinc']", "answer": "B"},
            LETTERED,
            "B",
        ),
        (
            {"question": "Which?", **dict(zip("ABCD", METALS, strict=True)), "answer": "B"},
            LETTERED,
            "B",
        ),
        (
            {
                "question": "Which?",
                **{f"option{n + 1}": x for n, x in enumerate(METALS)},
                "answer": "B",
            },
            LETTERED,
            "B",
        ),
        ({"question": "Q", "A": "x", "B": "", "C": "z", "answer": "C"}, "Q\n\nA. x\nB. z", "B"),
        ({"question": "Q", "a": 1, "b": 2, "c": 3, "d": 4, "answer": 10}, "Q", 10),
        (
            {"question": "Q", "answer": {"value": "Rome", "aliases": ["Roma"]}},
            "Q",
            ["Rome", "Roma"],
        ),
        ({"question": "Q", "final_answer": ["$1$", "$2$"]}, "Q", "$1$, $2$"),
        ({"question": LETTERED, "choices": METALS, "answer": 0}, LETTERED, "A"),
        ({"question": "Q", "options": {"size": 3, "mode": "x"}, "answer": "a"}, "Q", "a"),
    ],
)
def test_a_layout_is_read_with_no_settings(command, row, prompt, answer):
    assert [*map(asked, command("tasks", [row]))] == [(prompt, answer)]


def test_an_index_that_could_count_from_0_or_1_is_asked_about(command):
    rows = [{"question": "Which?", "choices": METALS, "answer": n} for n in (1, 2)]
    with pytest.raises(ValueError, match=r"(?s)data.answer_format.*index_from_0 or index_from_1"):
        command("tasks", rows)
    assert [x["answer"] for x in command("tasks", rows, "data.answer_format=index_from_1")] == [
        "A",
        "B",
    ]
    with pytest.raises(ValueError, match="line 1: the answer 'gold' is none of"):
        command("tasks", [rows[0] | {"answer": "gold"}])


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("Answer: (D) 6000 K", 1),
        ("6000 K", 1),
        ("It is about 6000 K.", 1),
        ("D", 1),
        ("D. 6000 K is right, while 600 K is too cold", 1),
        ("600 K", 0),
        ("60000 K", 0),
        ("D or 600 K", 0),
        ("600 K or 6000 K", 0),
        ("3", 0),
        ("Answer: -6000 K", 0),
    ],
)
def test_an_options_letter_or_its_text_is_right(command, reply, right):
    row = {"question": "How hot?", "choices": ["60 K", "600 K", "60000 K", "6000 K"], "answer": "D"}
    assert command("score", [row | {"completion": reply}])[0]["total"] == right


def test_a_template_builds_the_prompt_and_the_rest_is_named_as_unused(command):
    row = {"Title": "T {body}", "meta": {"body": "B", "gold": 7}, "id": 1}
    settings = [
        r"data.prompt_template={title}\n\n{meta.body} {{x}}",
        "data.answer_column=meta.gold",
    ]
    assert asked(*command("tasks", [row], *settings)) == ("T {body}\n\nB {x}", 7)
    assert "neither the prompt nor the answer: id\n" in command.said
    with pytest.raises(ValueError, match=r"Did you mean meta\.body"):
        command("tasks", [row], "data.prompt_template={meta.bdy}")


@pytest.mark.parametrize(
    ("table", "totals"),
    [
        (
            "question;answer;completion\nA;1,9;1.9\nB;1,250;1250\nC;0,5;0,5\nD;1,250;1,250\nE;1.250;1250",
            [1, 0, 1, 1, 1],
        ),
        ('question,answer,completion\nA,"1,250",1250\nB,7,7', [1, 1]),
        ("question;answer;completion\nA;1,250;1250\nB;0.5;0.5", [1, 1]),
        ('question,answer,completion\nA,"2,5","5, 2"\nB,x+1,1+x', [1, 1]),
    ],
)
def test_a_decimal_comma_is_decided_by_the_whole_column(command, table, totals):
    assert [row["total"] for row in command("score", table)] == totals


def test_a_comma_that_the_column_does_not_settle_is_asked_about(command):
    with pytest.raises(ValueError, match=r"data\.decimal_comma"):
        command("tasks", "question;answer\nA;1,250")
    assert (
        command("tasks", "question;answer\nA;1,250", "data.decimal_comma=true")[0]["answer"]
        == "1.250"
    )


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
    assert "3 transcripts are marked as not to be learned" in command.said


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
