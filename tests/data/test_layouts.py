"""Public data sets' layouts, read with no settings. The commands are the real ones."""

import pytest

from art_unsloth.errors import InputError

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
        *(
            (
                {"question": "Which?", "Correct Answer": "b"}
                | dict(reversed([*zip(map(name.format, ends), METALS, strict=True)])),
                LETTERED,
                "B",
            )
            for name, ends in [
                ("{}", "ABCD"),
                ("{}", "abcd"),
                ("Answer {}", "ABCD"),
                ("answer{}", "ABCD"),
                ("answer{}", "0123"),
                ("option-{}", range(8, 12)),
            ]
        ),
        (
            {"question": "Join x and y.", "a": "x", "b": "y", "answer": "xy"},
            "Join x and y.",
            "xy",
        ),
        ({"question": "Q", "answer1": "Rome", "answer2": "Roma"}, "Q", None),
        ({"question": "Q", "A": "x", "B": "y", "i": 7, "answer": "B"}, "Q\n\nA. x\nB. y", "B"),
        ({"question": "Which?", "options": METALS, "Answer Key": "B"}, LETTERED, "B"),
        ({"question": "Q", "options": ["Co", "CO"], "answer": "Co"}, "Q\n\nA. Co\nB. CO", "A"),
        *(
            ({"question": "Q", "options": options, "answer": "B"}, f"Q\n\nA. {a}\nB. {b}", "B")
            for options, a, b in [
                (["A) f(1)\nf(2)", "B) f(1)\nf(3)"], "f(1)\nf(2)", "f(1)\nf(3)"),
                ("A) f(1)\nf(2)\nB) f(3)", "f(1)\nf(2)", "f(3)"),
                ("a ) 1,000 , b ) 2", "1,000", "2"),
                ("1,000, 2,000", "1,000", "2,000"),
                ("1,2", "1", "2"),
                ("John F. Kennedy, Nixon", "John F. Kennedy", "Nixon"),
            ]
        ),
        ({"Question": "Q", "Solution": "A proof.", "Final Answer": "23"}, "Q", "23"),
        ({"question": "Q", "final_answer": "['23']"}, "Q", "23"),
        ({"question": "Q", "final_answer": "['$1$' '$2$']"}, "Q", "$1$, $2$"),
        ({"question": "Q", "final_answer": "[1, 2]"}, "Q", "[1, 2]"),
        ({"question": "Q", "answer": "['a']"}, "Q", "['a']"),
        ({"prompt": "Q", "reward_model": {"ground_truth": '["15625"]'}}, "Q", ["15625"]),
        ({"prompt": "Q", "reward_model": "{'ground_truth': '1.5'}"}, "Q", "1.5"),
        ({"prompt": "Q", "answer": None, "reward_model": {"ground_truth": "1.5"}}, "Q", "1.5"),
        ({"question": "Q", "answer": None, "label": "yes"}, "Q", "yes"),
        ({"text": "P", "question": "Q", "answer": "3"}, "P\n\nQ", "3"),
        ({"question": "Q", "sentence": "P", "label": 0}, "P\n\nQ", 0),
        ({"question": "Why?", "answer": "So.", "text": "Q: Why? A: So."}, "Why?", "So."),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "chatgpt", "value": "A"}]},
            "Q",
            "A",
        ),
    ],
)
def test_a_layout_is_read_with_no_settings(command, row, prompt, answer):
    assert [*map(asked, command("tasks", [row]))] == [(prompt, answer)]


@pytest.mark.parametrize(
    ("table", "settings", "answers"),
    [
        ("question,choices,answer\nQ,C|Go|Lua,C\nR,C|Go|Lua,Lua", {}, ["A", "C"]),
        ("question,choices,answer\nQ,C|Go|Lua,C\nR,C|Go|Lua,B", {}, ["C", "B"]),
        ("question,choices,answer\nQ,C|Go|Lua,C", {"answer_format": "text"}, ["A"]),
        ("question,choices,answer\nQ,C|Go|Lua,C", {"answer_format": "letter"}, ["C"]),
        ("question,final_answer,answer\nQ,1,x\nR,,2", {}, ["1", "2"]),
        ("question,answer,solution,label\nQ,1,x,easy\nR,,y,hard", {}, ["1", None]),
        ("question,answer,solution\nQ,,x", {"as_written": True}, [None]),
        ("prompt,reward_model\nQ,{'ground_truth': '7'}\nR,", {}, ["7", None]),
        ("text,a,b\nQ,,", {"answer_column": ["a", "b"]}, [{"a": "", "b": ""}]),
    ],
)
def test_the_whole_table_says_what_an_answer_is(load, table, settings, answers):
    assert [task.answer for task in load("a.csv", table, **settings)] == answers


def test_a_column_that_is_named_as_the_answer_is_never_shown(load):
    (task,) = load("a.csv", "question,text\nQ,secret", answer_column="Text")
    assert task.prompt == [{"role": "user", "content": "Q"}]


def test_an_answer_that_could_be_a_letter_or_a_text_is_asked_about(load):
    with pytest.raises(InputError, match="letter or text"):
        load("a.csv", "question,choices,answer\nQ,C|Go|Lua,C")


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
        ("question;answer;completion\nA;−2,5;-2.5\nB;(3,5);-3.5\nC;(3,5);3.5", [1, 1, 0]),
    ],
)
def test_a_decimal_comma_is_decided_by_the_whole_column(command, table, totals):
    assert [row["total"] for row in command("score", table)] == totals


def answers_in(separator, cells):
    rows = [f'Q{n}{separator}"{cell}"' for n, cell in enumerate(cells)]
    return "\n".join([f"question{separator}answer", *rows])


@pytest.mark.parametrize(
    ("separator", "cells", "answers"),
    [
        (";", "12,50 EUR|1,5 Liter|3,5 °C|4,5 m²", "12.50 EUR|1.5 Liter|3.5 °C|4.5 m²"),
        (";", "−2,5|1\u00a0250,5|EUR 1,5|1,2-Dichlorethan", "−2.5|1250.5|EUR 1.5|1,2-Dichlorethan"),
        (";", "1.250|2.500|1.000.000", "1250|2500|1000000"),
        (";", "1.250|0.5", "1.250|0.5"),
        ("\t", "1,9|0,5|Berlin|Paris|4", "1.9|0.5|Berlin|Paris|4"),
        (",", "1,9|2,5 kg", "1.9|2.5 kg"),
        (",", "1.250|1.100.200", "1.250|1.100.200"),
        (",", "(3.5)|3.5-|($1,200)|7", "-3.5|-3.5|-$1,200|7"),
        (",", "(1)|(2)", "(1)|(2)"),
        (",", "(1,2)|3", "(1,2)|3"),
        (",", "(3)|x+1|7", "(3)|x+1|7"),
        (",", "025|204", "025|204"),
    ],
)
def test_numbers_are_read_as_their_column_writes_them(load, separator, cells, answers):
    tasks = load("a.csv", answers_in(separator, cells.split("|")))
    assert [task.answer for task in tasks] == answers.split("|")


@pytest.mark.parametrize(
    ("separator", "cells"), [(",", "2,3|1,5|4,7|3"), (",", "0,1|1,2,3|x+1"), (";", "1.250|12")]
)
def test_numbers_that_can_be_read_in_two_ways_are_asked_about(load, separator, cells):
    with pytest.raises(InputError, match=r"data\.decimal_comma"):
        load("a.csv", answers_in(separator, cells.split("|")))


def test_a_comma_that_the_column_does_not_settle_is_asked_about(command):
    with pytest.raises(ValueError, match=r"data\.decimal_comma"):
        command("tasks", "question;answer\nA;1,250")
    assert (
        command("tasks", "question;answer\nA;1,250", "data.decimal_comma=true")[0]["answer"]
        == "1.250"
    )
