"""Public data sets' layouts, read with no settings. The commands are the real ones."""

import json

import pytest

import art_unsloth as au
from art_unsloth.cli import main
from tests.runs_on_disk import write_csv

METALS = ["iron", "mercury", "tin", "zinc"]
LETTERED = "Which?\n\nA. iron\nB. mercury\nC. tin\nD. zinc"


@pytest.fixture
def command(tmp_path, capfd, monkeypatch):
    """Runs a command on rows, or on a CSV file's text. Returns the rows that it prints."""
    monkeypatch.chdir(tmp_path)

    def run(name, rows, *settings):
        file = tmp_path / ("rows.csv" if isinstance(rows, str) else "rows.jsonl")
        file.write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
        flag = "--input" if name == "score" else "--train-file"
        options = [f"--set={each}" for each in settings]
        try:
            main([*name.split(), "--preset=qwen-7b", flag, str(file), *options])
        except SystemExit as exit_:
            if exit_.code:
                raise ValueError(capfd.readouterr().err) from None
        printed, run.said = capfd.readouterr()
        return [json.loads(line) for line in printed.splitlines()]

    return run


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


LABELS = "data.labels=[billing, shipping, technical, account, not_spam, spam]"


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("This is a billing issue.", 1),
        ("I would classify this as billing.", 1),
        ("billing\n\nThe customer's account was charged twice.", 1),
        ("Label: Billing", 1),
        ("**Billing** - their account was charged twice", 1),
        ("Billing, not shipping.", 1),
        ("Their account was hit twice. This is a billing problem.", 1),
        ('{"label": "billing"}', 1),
        ("billing or shipping", 0),
        ("not billing", 0),
        ("billing\n\nThe ticket is about the account.", 1),
        ('{"label": "billing", "reason": "account charged"}', 1),
        ("They were charged twice on their account, so this is a billing issue.", 1),
        ("I don't think this has anything to do with billing.", 0),
        ("Please open the billing page and try again in an hour.", 0),
        ("This is not a billing issue.", 0),
        ("Shipping\nTechnical\nAccount\nBilling", 0),
        ("billing, shipping", 0),
        ("Is it billing?", 0),
        ("It is billing. It is shipping.", 0),
        ("non-billing", 0),
        ("billing or something", 0),
        ("", 0),
    ],
)
def test_a_reply_names_one_label(command, reply, right):
    row = {"text": "I was charged twice", "category": "billing", "completion": reply}
    assert command("score", [row], LABELS)[0]["total"] == right


def test_a_label_that_is_typed_in_several_ways_is_one_label(command):
    spellings = ["card_lost", "Card lost.", " CARD_LOST ", "refund", "refund"]
    rows = [{"text": f"T{n}", "label": x} for n, x in enumerate(spellings)]
    assert command("tasks", rows)[0]["prompt"][0]["content"].endswith(": card_lost, refund")
    scored = command("score", [row | {"completion": "card lost"} for row in rows])
    assert [row["total"] for row in scored] == [1, 1, 1, 0, 0]


def test_a_label_inside_another_is_not_mistaken_for_it(command):
    rows = [
        {"text": "Hi", "label": x, "completion": "It is not spam."} for x in ("not_spam", "spam")
    ]
    assert [row["total"] for row in command("score", rows, LABELS)] == [1, 0]


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ('{"Category":"Billing","amount":"$1,250.00"}', 1),
        ('Here:\n```json\n{"amount":1250,"category":"billing"}\n``` Done.', 1),
        ('{"category":"billing","amount":12}', 0.5),
        ('{"category":"billing"}', 0.5),
        ("{}", 0),
        ("billing", 0),
        ('{"category":["billing","shipping"],"amount":"12 or 1250"}', 0),
        ('{"category":"x"} {"category":"billing"}', 0),
    ],
)
def test_each_field_earns_its_share(command, reply, right):
    row = {"text": "Charged twice", "category": "billing", "amount": "1250", "completion": reply}
    (scored,) = command("score", [row], "data.answer_column=[category, amount]")
    assert (
        scored["total"]
        == right
        == (scored["scores"]["field.category"] + scored["scores"]["field.amount"]) / 2
    )


@pytest.mark.parametrize(
    ("wanted", "given", "right"),
    [
        ("12 main street", "12 oak avenue", 0),
        ("AB-12", "BA-12", 0),
        ("10 kg", "10 lb", 0),
        (["a", "b"], "a", 0),
        (["a", "b"], ["B", "a"], 1),
        ("", None, 1),
        (True, "yes", 1),
    ],
)
def test_a_field_is_right_only_as_a_whole(command, wanted, given, right):
    row = {"text": "?", "a": wanted, "b": 1, "completion": json.dumps({"a": given})}
    assert command("score", [row], "data.answer_column=[a, b]")[0]["scores"]["field.a"] == right


TICKETS = "text,category,urgent\n" + "".join(
    f"Ticket {n},{'ab'[n % 2]}_team,{n % 2 == 0}\n" for n in range(12)
)
SUMS = "question,answer\n" + "".join(f"{n} + 1?,{n % 3}\n" for n in range(12))


@pytest.mark.parametrize(
    ("table", "settings", "system"),
    [
        (TICKETS, [], "Answer with one of these labels: a_team, b_team"),
        (
            TICKETS,
            ["data.system_prompt=Route it."],
            "Route it.\n\nAnswer with one of these labels: a_team, b_team",
        ),
        (TICKETS, ["data.system_prompt=A team or B team?"], "A team or B team?"),
        (
            TICKETS,
            ["data.answer_column=[category, urgent]"],
            "Reply with one JSON object that has these keys:\n"
            '"category": one of a_team, b_team\n"urgent": one of False, True',
        ),
        (SUMS, [], 'End your reply with "Answer:" followed by your final answer.'),
        (SUMS, [r"data.system_prompt=Use \boxed{}."], r"Use \boxed{}."),
        (SUMS, ["rewards=length"], None),
        (SUMS, ["data.as_written=true"], None),
    ],
)
def test_the_model_is_told_what_the_prompt_leaves_out(command, table, settings, system):
    for task in command("tasks", table, *settings):
        assert [m["content"] for m in task["prompt"][:-1]] == [system] * bool(system)


def test_the_reports_give_their_right_values(shared_data, capfd):
    settings = {
        "labels.jsonl": [LABELS],
        "fields.jsonl": ["data.answer_column=[category, priority]"],
    }
    for name in ("answers.jsonl", "decimal_comma.csv", *settings):
        file = shared_data.parent / "reports" / name
        main(["score", f"--input={file}", *(f"--set={each}" for each in settings.get(name, ()))])
        lines = file.read_text().splitlines()
        right = (
            [float(x[-1]) for x in lines[1:]]
            if "csv" in name
            else [json.loads(x)["right"] for x in lines]
        )
        assert [json.loads(line)["total"] for line in capfd.readouterr().out.splitlines()] == right


def test_an_async_reward_scores_with_math_verify_as_a_sync_one_does(command, tmp_path):
    body = """(completions, answer):
    from math_verify import parse, verify
    try:
        pairs = [(parse(a), parse(c[0]["content"])) for c, a in zip(completions, answer)]
        return [float(verify(*pair, timeout_seconds=1)) for pair in pairs]
    except Exception:
        return [0.0] * len(answer)
"""
    (tmp_path / "mine.py").write_text(f"def sync{body}async def later{body}")
    rows = [
        {"prompt": x, "answer": "$1/2$", "completion": x} for x in ("$0.5$", "$3$", "$9^{9^{9^9}}$")
    ]
    scored = command("score", rows, "rewards=[mine.py:later, mine.py:sync]")
    assert [row["scores"] for row in scored] == [{"later": x, "sync": x} for x in (1, 0, 0)]


def test_check_shows_the_first_task_and_finds_answers_that_cannot_be_earned(tiny_qwen, tmp_path):
    def exact(completions, level):
        return [
            float(reply[0]["content"] == wanted)
            for reply, wanted in zip(completions, level, strict=True)
        ]

    file = write_csv(
        tmp_path / "a.csv", [f"Q{n},{n},easy" for n in range(10)], "question,answer,level"
    )
    config = au.load_config("smol-demo", {"model.name": str(tiny_qwen), "data.train": file})
    facts = au.check(config).as_dict()
    assert facts["ok"] and facts["unused_columns"] == ["level"]
    assert facts["first_task"].endswith("<|im_start|>user\nQ0<|im_end|>\n<|im_start|>assistant\n")
    (problem,) = au.check(config, rewards=[exact]).problems
    assert "exact gives a task's own answer 0" in problem.cause
