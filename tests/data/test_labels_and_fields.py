"""What the model is told of labels and fields, and how its replies to them score."""

import json
from pathlib import Path

import pytest

import art_unsloth as au
from art_unsloth.cli import main
from art_unsloth.rewards.building import build_rewards
from art_unsloth.rewards.rule_based import correctness
from tests.runs_on_disk import write_csv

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
        ("Not shipping, billing.", 1),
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
        ("This is a billing issue as it concerns charges or refunds.", 1),
        ("This belongs to the *billing* label.\n\nThe *billing* label is for a fee or charge.", 1),
        ("Label: billing\nThey may have billing or account problems.", 1),
        ("Label: billing\nIt is not a shipping or technical issue.", 1),
        ("- billing: charges\n- shipping: parcels\n\nSo the label is billing.", 1),
        ("No doubt it is billing.", 1),
        ("This is unrelated to billing.", 0),
        ("It has nothing to do with billing.", 0),
        ("I doubt it is billing.", 0),
        ("It could be billing.", 0),
        ("billing?", 0),
        ("billing? No, shipping.", 0),
        ("billing. No wait, shipping.", 0),
        ("billing\nIt is also shipping, technical and account.", 0),
        ("This is a billing issue and a shipping issue.", 0),
        ("", 0),
    ],
)
def test_a_reply_names_one_label(command, reply, right):
    row = {"text": "I was charged twice", "category": "billing", "completion": reply}
    assert command("score", [row], LABELS)[0]["total"] == right


TEAMS, MOODS, STARS = ["billing", "account"], ["positive", "negative"], list("12345")


@pytest.mark.parametrize(
    ("labels", "reply", "paid"),
    [
        (TEAMS, "Label: billing\nExplanation: The message is about the account.", "billing"),
        (TEAMS, "This is a billing issue. The charge went to the account.", "billing"),
        (TEAMS, "Category: billing\nThe charge was applied twice to the account.", "billing"),
        (MOODS, "This review has a positive tone overall.", "positive"),
        (MOODS, "The sentiment is positive. Only the ending is negative.", "positive"),
        (MOODS, "The food is positive. The service is negative.", None),
        (MOODS, "Hardly positive.", None),
        (["spam", "not spam"], "This isn't spam.", "not spam"),
        (["spam", "not spam"], "This is not a spam message.", "not spam"),
        (["C", "Java"], "C#", None),
        (["refund", "reverted_payment?"], "Label: reverted_payment?", "reverted_payment?"),
        (STARS, "2 out of 5", "2"),
        (STARS, "Rating: 4/5", "4"),
        (STARS, "four out of five", "4"),
        (STARS, "4\n\nThe reviewer liked 3 things.", "4"),
        (STARS, "It has 1 problem, so on a scale of 1 to 5 I give it a 4.", "4"),
        (STARS, "5. The film was outstanding!", "5"),
        (STARS, '{"rating": 4}', "4"),
        (STARS, "4/10", None),
        (STARS, "4.5 out of 5", None),
        (STARS, "3 to 4", None),
        (STARS, "7\n\nThe text has 1 complaint.", None),
        (["0", "1"], "0\n\nThe text has 1 complaint.", "0"),
        (["1.0", "2.0"], "It is 1.", "1.0"),
        (["1 star", "2 stars"], "Rating: 2", "2 stars"),
    ],
)
def test_a_reply_earns_only_the_label_that_it_gives(labels, reply, paid):
    tasks = [au.Task("Classify it.", label, labels=labels) for label in labels]
    earned = [task.answer for task in tasks if correctness()(au.Rollout.of(task, reply))]
    assert earned == [paid] * bool(paid)


def test_a_label_that_is_typed_in_several_ways_is_one_label(command):
    spellings = ["card_lost", "Card lost.", " CARD_LOST ", "refund", "refund"]
    rows = [{"text": f"T{n}", "label": x} for n, x in enumerate(spellings)]
    assert command("tasks", rows)[0]["prompt"][0]["content"].endswith(": card_lost, refund")
    scored = command("score", [row | {"completion": "card lost"} for row in rows])
    assert [row["total"] for row in scored] == [1, 1, 1, 0, 0]


def test_the_example_in_the_docs_is_read_as_labels(command):
    page = (Path(__file__).parents[2] / "docs" / "tasks.md").read_text()
    table = page[page.index("text,category") :].partition("```")[0]
    assert command("tasks", table)[0]["prompt"][0]["content"].endswith("labels: billing, shipping")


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
        ("12 main street", 12, 0),
        ("12 broadway", "12 oak", 0),
        ("10 kg", "10 lb", 0),
        ("3 kg", "3.0 kg", 1),
        ("3 kg", "3", 1),
        ("2 nights", 2, 1),
        ("31 USD", 31, 1),
        ("31 USD", "31 EUR", 0),
        (r"\sqrt{8}", r"2\sqrt{2}", 1),
        (1e-7, "0.0000001", 1),
        (["a", "b"], "a", 0),
        (["a", "b"], ["B", "a"], 1),
        ("", None, 1),
        (True, "yes", 1),
    ],
)
def test_a_field_is_right_only_as_a_whole(command, wanted, given, right):
    row = {"text": "?", "a": wanted, "b": 1, "completion": json.dumps({"a": given})}
    assert command("score", [row], "data.answer_column=[a, b]")[0]["scores"]["field.a"] == right


def test_a_reply_may_use_the_decimal_commas_of_its_file(command):
    table = "question;answer;completion\na;0,5;0,5\nb;12;Answer: 12,0\nc;1,250;1,250\nd;12;12,5\n"
    assert [row["total"] for row in command("score", table)] == [1, 1, 1, 0]
    fields = 'text;a;b;completion\nx;31,5;1,250;"{""a"": ""31,5"", ""b"": ""1,250""}"\n'
    assert command("score", fields, "data.answer_column=[a, b]")[0]["total"] == 1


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
    if not (shared_data.parent / "reports").is_dir():
        pytest.skip("needs the example replies in ../shared/reports")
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


def test_labels_that_differ_only_in_a_sign_are_different_labels():
    task = au.Task("Grade this essay.", "A-", labels=["A", "A-", "B+"])
    [reward] = build_rewards(["correctness"], [task], max_steps=1)
    replies = ("A-", "A", "The grade is A-.", "B+")
    assert [reward(au.Rollout.of(task, reply)) for reply in replies] == [1, 0, 1, 0]
