import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from art_unsloth.errors import InputError
from art_unsloth.rewards.building import build_rewards
from art_unsloth.rewards.rule_based import correctness
from art_unsloth.types import Rollout, Task


def score(reply, answer, question="What is it?", **options):
    return correctness(**options)(Rollout.of(Task(question, answer), reply))


def cases(table):
    return [(reply, answer) for answer, replies in table for reply in replies]


# fmt: off
RIGHT = [
    (42, [
        "42", "42.", "42.0", "+42", "042", "**42**", "__42__", "`42`", "$42$", r"\(42\)",
        "It is 42!", r"Final Answer: The final answer is $\boxed{42}$. I hope it is correct.",
        '{"answer": 42, "confidence": 0.9}', "The answer is 42. So 3 boxes hold 42.",
        "x = 42", "42 cm^2", "42m²", "42kg", r"\boxed{42\text{ cm}^2}", r"\boxed{42^\circ}",
        "$42/hour", "a 42-year-old", "Forty-two", "Tom has 12 + 30 = 42 apples.",
        "The sum of 12 and 30 is 42.", "Out of 50, 42 are left.", "It is 42, not 43.",
        "It is 42 because 6 rows hold 7 each.", "He has 42 apples (12 + 30).", "3 x 14 = 42",
        "He has **42** apples in 3 boxes.", "He has 42. I hope that helps!", "Total - 42",
        "1. Add 12 and 30.\n2. That makes 42.", "- first: 12\n- in all: 42", "12 + 30 -> 42",
        "**Answer:** 42", "**Final Answer**\n42", "#### Final Answer\n42", "Answer:\n- 42",
        "Answer: 42. That took 3 steps.", "Answer: 42 (12 + 30)", "Answer: 12 + 30 = 42",
        "Answer: Tom has 12 apples. He buys 30. So he has 42.",
        "Answer:\n1. Take 12.\n2. Add 30 to get 42.",
        "The answer is found by adding 12 and 30. That gives 42.",
        "The answer is 42.\nCheck: 42 - 30 = 12.", "#### Step 1\nAdd 12 and 30.\n#### 42",
        "The answer is 41. Wait, no.\n\\boxed{42}", r"Answer: $42 in all. \boxed{42.00}",
        r"<answer>\boxed{42}</answer>", "Answer: <answer> 42 </answer>", "<answer>42",
        "<think>41 or 43? Answer: 41</think>\n42", "I use <answer></answer>: <answer>42</answer>",
        "That is 2520 minutes, or 42 hours.", "If he buys 2 or more, he pays 42.",
        "It is twice 21, or 2 * 21 = 42.", "12 + 30 = 42 apples in 3 boxes.",
        "125 / 3 = 41.67, which rounds to 42.", "It is 42 because 42 - 30 = 12.",
        "21 answers * 1 point/answer = 21 points.\nDoubled, that is 42.",
        "Is it 41 or 42? Let me add. 12 + 30 = 42.",
    ]),
    (42, [
        "The answer is 42!", "#### 42 marbles\nI added 12 and 30.", r"\boxed{42 \text{ m}}",
        r"Fill in \boxed{\phantom{2}} = 5. It is \boxed{42}.", r"\boxed{x = 42}", "It is 42 m.",
        "<think>12 + 30<answer>42</answer>", "He needs 42 of them.", "It's 42 km/h.", "So, 42.",
        "答案是42个。", "答案：42", "42 🎉", "Answer: 42 Pa", "42 m/s^2", "42 Ω",
    ]),
    (72, [
        "Answer: Sam sold 72 clips in 2 months.", "Answer: In 2 months, Sam sold 72 clips.",
        "Sam sold 72 clips over the last 2 months.", "Half of 144 is 72.", "It is 72 K.",
        "She needs at least 72 boxes.", "Answer: 72 hours (3 days)", "He ran 72 miles in 9 hours.",
        "After 2 hours, 72 miles remain.",
    ]),
    (72 * 10**12, ["72 trillion", "72 Trillion"]),
    ("5 kg", ["5", "5 kilograms", "5kg", "5.0 kilos", "5 in all", "5000 g, or 5 kg"]),
    ("5kg", ["5"]),
    ("3m", ["3 m", "It is 3 metres long."]),
    ("2k", ["2k", r"\boxed{k \cdot 2}"]),
    ("4abc", ["It is 4abc."]),
    ("3rd", ["3"]),
    ("7 pm", ["7 p.m.", "7PM"]),
    ("31 USD", ["31", "$31", "31 dollars"]),
    (12, ["12,0", "Answer: 12,00 €"]),
    ("1/700", ["0.001429"]),
    ("9 (apples)", ["9", r"\boxed{9}", "9 red apples"]),
    ("12 (cm)", ["12"]),
    (True, ["Yes it is", "Yes, there is no limit.", "Yes, no doubt.", "So yes, it is."]),
    (32349, [r"\boxed{32,\! 349}"]),
    ("1,250", [
        "1250", "€1,250.00", "1 250", r"\boxed{\$1{,}250}", r"\boxed{1\,250}", "1.25e3",
        r"1.25 \times 10^{3}", "1.25 thousand", "Answer: $1,250 for the 3 chairs",
        "So she pays $1,250 for the 3 chairs. Answer: $1,250",
    ]),
    (-5, ["-5", "−5", "-$5", "$-5", "3 - 8 = -5", "x = - 5", "negative five", r"\boxed{- 5}"]),
    (0.5, ["1/2", ".5", "2/4", "½", r"\boxed{\dfrac{1}{2}}", r"\frac12", "50%", "1/2 or 0.5"]),
    ("50%", ["50", "0.5", "50 percent", r"\boxed{50\%}", "0.5 or 50%"]),
    ("3/2", ["1 1/2", r"1\frac{1}{2}", "1½", "1.5"]),
    (1 / 3, ["1/3", "0.333333"]),
    (6.6e-34, ["6.6e-34"]),
    ("007", ["007", "The code is 007."]),
    ("48 + 24 = <<48+24=72>>72 clips.\n#### 72", ["72"]),
    (r"Halving 3 gives $\boxed{\frac{3}{2}}$.", ["1.5"]),
    ("Tom has 12 + 30 = 42 apples.", ["42"]),
    ("B", [
        "B", "b", "(B)", "B.", "**B**", "B) Vitamin C", "Answer: B. Paris", r"\boxed{\text{B}}",
        "I think B is right.", "A is wrong, so it is B.", "B, not A", "A good choice is (b).",
        "The answer is B because C is too small.", "Answer: B) Paris\n\\boxed{B}",
    ]),
    ("Paris", [
        "paris", '"Paris".', "The capital is Paris.", "The capital of France is **Paris**.",
        "Paris is the capital of France.", "It's Paris!", "Sure!\nParis", "It is in Paris.",
        "Answer: Paris\nIt lies on the Seine.", "The answer is Paris, because it just is.",
        '{"answer": "Paris"}', "The capital is Paris, not London.",
        "<answer>The capital is Paris.</answer>", r"\boxed{\text{Paris}}",
    ]),
    ("the Nile", ["Nile", "The longest river is the Nile.", "It is the Nile."]),
    ("J. K. Rowling", ["It was written by J. K. Rowling.", "Answer: J. K. Rowling"]),
    ("Trick or treat", ["trick or treat!", "<answer>Trick or treat</answer>"]),
    ("()[]", ["()[]", "<answer>()[]</answer>"]),
    (["NYC", "New York"], ["NYC", "The city is New York."]),
    (True, ["True", "yes", "Yes, 7 is prime.", "The statement is true.", "Answer: yes"]),
    (False, ["false", "No.", "No, that is not true."]),
    (0, ["0", "zero", "-0"]),
    (105, ["One hundred and five.", "At first there are a hundred and five"]),
    (1, ["One.", "There is one left."]),
]
WRONG = [
    (42, [
        "", "I don't know.", "420", "4.2", "-42", "142", "42.1", "not 42", "It isn't 42.", "42x",
        "42 million", "Is it 42?", "12 + 42", "84/2", "12 + 30", "50 - 42", "50-42", "2^42", "3:42",
        r"\boxed{\sqrt{42}}", r"\boxed{42\pi}", r"\boxed{\frac{x}{42}}", "x > 42", "1/0", "H42",
        r"\boxed{42^2}", "Answer: 42 + 1", "42 is close. Answer: 43", "<think>So far, 42",
        "<think>Answer: 42</think>", "<answer></answer>", "<think>The answer is 42. Wait, let me",
        r"<think>So \boxed{42}. But", "Answer: 42!", r"So it is $(42,\infty)$.", "42*sqrt(3)",
        *(rf"\boxed{{{each}}}" for each in [
            "42!", "42 n+3", "n+42", "42 i", r"42.\overline{3}", "(42,x)", "[x, 42)", "42m",
            r"42\sqrt{2}", r"42 \cos x", "42 ab", "42(x+1)", "42 (x+1)", r"42 \pm \pi", "42_n",
            "42 m^2",
            r"\log 42", r"e^{42}", r"\binom{n}{42}", r"42 \pmod n", r"x \le 42", "42-x", "|x|/42",
            r"42 - \sqrt{x}", r"\{42, x\}", r"42\binom{n}{k}", "f(42)", r"42 \cdot k",
        ]),
    ]),
    (2, ["Answer: Sam sold 72 clips in 2 months.", "Sam sold 72 clips in 2 months."]),
    (7, [
        r"\boxed{7 \text{ feet } 3 \text{ inches}}", r"\boxed{7 \text{ remainder } 2}",
        r"\boxed{\text{less than } 7}", "Answer: 7 hours and 30 minutes", "Answer: 7 ft 3 in",
        "It is 3 feet 7 inches.",
    ]),
    (72, [f"Answer: {each}" for each in [
        "72k", "72 trillion", "72 Million", "half of 72", "square root of 72", "72 and a half",
        "more than 72", "over 72", "twice 72", "50% of 72", "72 factorial", "72 is wrong", "-(72)",
    ]]),
    ("2k", ["2"]),
    ("3m", ["3", "3 miles"]),
    ("4abc", ["4", "4xyz"]),
    ("3 hours", ["3 minutes"]),
    ("2 (hours)", ["2 minutes"]),
    ("7 pm", ["7 am", "7 a.m."]),
    ("4 july", ["4 june", "4th June"]),
    ("5 kg", ["5 g", r"\boxed{5 \text{ g}}"]),
    ("10 km", ["10 miles", "10 m"]),
    ("31 USD", ["31 EUR"]),
    (3.5, ["(3,5)", "1,3,5"]),
    ("0.000002", ["0.000003", "0.000001"]),
    (1, ["No one knows.", "That is one of the hardest."]),
    (-5, ["5", "8-5", "8 -5"]),
    (10**18 + 1, [str(10**18)]),
    (6.6e-34, ["0", "6.7e-34"]),
    (50, ["0.5"]),
    ("007", ["7"]),
    ("A", ["A cat sat.", "B", "not A", "I cannot say."]),
    ("Paris", [
        "not Paris", "The capital is not Paris.", "It isn't Paris.", "Parisian", "Paris Hilton",
        "Paris is not the capital.", "I don't think it is Paris.", "Is it Paris?", "I like Paris.",
        "Unlike Paris, it is Rome.", "Paris is the wrong answer.",
    ]),
    ("C++", ["C", "C#"]),
    (True, ["no", "It is not true.", "I have no idea."]),
    (False, ["I have no idea.", "No idea.", "It is not false.", "I see no problem."]),
]
HEDGES = [
    (12, [
        "12 or 13", "13 or 12", "It is 13 apples or 12 apples.", "13, maybe 12", "11, 13, 12",
        "11 13 12", "11,13,12", "11\n13\n12", "- 13\n- 12", "1. 13\n2. 12", "between 11 and 12",
        "11 to 12", "It is 13. Or 12.", "It could be 13. It could be 12.", "It is 13. It is 12.",
        "13 apples, 12 apples", "thirteen or twelve", "Answer: 12, 13, 14", "Answer: 12 (13)",
        "Answer: 12 (or 13)", "Answer: 12. Or maybe 13.", "Answer: 12\n13\n14",
        "Answer: 13\nAnswer: 12", "The answer is 13. The answer is 12.", "#### 13\n#### 12",
        r"\boxed{13} \boxed{12}", r"\boxed{12} or 13", r"13 or $\boxed{12}$", r"\boxed{12, 13}",
        r"\boxed{12 \text{ or } 13}", "<answer>13</answer><answer>12</answer>",
        r"\boxed{13} <answer>12</answer>", "Answer: 13\n#### 12", "**12** or 13",
        "6 + 7 = 13, or 6 + 6 = 12", "The answer is 12. Actually, it is 13.",
    ]),
    ("B", [
        "A or B", "A, B, C, D", "A B", "A\nB", "A) Rome\nB) Paris", "Answer: B or C",
        "B) Paris C) Rome", "It is A. Or B.", r"\boxed{A} \boxed{B}", "Answer: B/C",
    ]),
    ("Paris", [
        "Paris or London", "London or Paris", "It is London or it is Paris.", "London\nParis",
        "It is London. It is Paris.", "It is London, it is Paris.", "Answer: Paris. Or London.",
        "<answer>London</answer> <answer>Paris</answer>",
    ]),
    (True, ["yes or no", "Yes and no.", "yes/no", "No. Yes.", "Yes, no", "Answer: true or false"]),
    ("x + 1", ["x + 1 or x + 2", r"\boxed{x+2} \boxed{x+1}"]),
    (["NYC", "New York"], ["NYC or Boston"]),
]
# fmt: on


@pytest.mark.parametrize(("reply", "answer"), cases(RIGHT))
def test_a_right_answer_earns_one(reply, answer):
    result = score(reply, answer)
    assert result == 1, result.reason


@pytest.mark.parametrize(("reply", "answer"), cases(WRONG))
def test_a_wrong_answer_earns_nothing(reply, answer):
    result = score(reply, answer)
    assert result == 0, result.reason


@pytest.mark.parametrize(("reply", "answer"), cases(HEDGES))
def test_hedging_earns_nothing_and_is_named(reply, answer):
    result = score(reply, answer)
    assert (result, result.reason) == (0, "hedges between several answers")


@pytest.mark.parametrize("answer", [None, "", " ", [], [None], float("nan")])
def test_a_task_without_an_answer_is_unscored(answer):
    assert score("42", answer) is None


def test_the_question_tells_which_side_of_a_sentence_is_the_claim():
    reply, question = "The Nile is the longest river.", "Which is the longest river?"
    assert score(reply, "Nile", question) == 1
    assert score(reply, "longest river", question) == 0


@pytest.mark.parametrize(
    ("reply", "paris", "london"),
    [
        ("The capital of France is **Paris**. It lies on the river Seine.", 1, 0),
        ("Paris is the capital of France. It is known for its food. Its river is the Seine.", 1, 0),
        ("The capital of France is Paris. It is London.", 0, 1),
        ("The capital of France is Paris. It could also be London, I think.", 0, 0),
    ],
)
def test_remarks_after_the_answer_do_not_replace_it(reply, paris, london):
    question = "What is the capital of France?"
    assert [score(reply, each, question) for each in ("Paris", "London")] == [paris, london]


@pytest.mark.parametrize(
    ("reply", "question", "stated"),
    [
        ("Answer: Sam sold 72 clips to 4 friends.", "What did Sam sell to 4 friends?", 72),
        ("Answer: The 72 clips come to 4 dollars.", "What do they cost?", 4),
        ("Answer: Sam sells 72 clips in 4 hours.", "How long do 72 clips take to sell?", 4),
        ("The 4 workers finish in 72 days.", "How long do four workers take?", 72),
    ],
)
def test_a_number_from_the_question_gives_way_to_a_new_one(reply, question, stated):
    assert [n for n in (72, 4) if score(reply, n, question)] == [stated]


METALS, SUMS = ["iron", "mercury", "tin", "zinc"], ["3", "4", "1/2", r"2\pi"]
GERMS = ["S. aureus", "E. coli", "C. difficile", "B. cereus"]


@pytest.mark.parametrize(
    ("options", "reply", "paid"),
    [
        (METALS, "B. mercury\n\nIron, tin and zinc are solid.", "B"),
        (METALS, "B. Mercury is liquid. The heaviest is iron.", "B"),
        (METALS, "Mercury is liquid at room temperature, unlike iron or tin.", "B"),
        (METALS, "A. iron is solid.\nB. mercury is not.\nSo mercury is the answer.", "B"),
        (METALS, "\\boxed{mercury}\nAnswer: B", "B"),
        (METALS, "Answer: B. iron", ""),
        (METALS, "Answer: B - iron", ""),
        (METALS, "Answer: B. mercury, iron, tin, zinc", ""),
        (SUMS, "2+2 = \\boxed{4}\n\nAnswer: B", "B"),
        (SUMS, "2+2 = \\boxed{3}\n\nAnswer: B", ""),
        (SUMS, "B. 4\n\n3 and 5 are odd.", "B"),
        (SUMS, "Answer: B. 3", ""),
        (SUMS, "B: 3", ""),
        (SUMS, r"\boxed{\frac{1}{2}}", "C"),
        (SUMS, "Answer: 0.5", "C"),
        (SUMS, r"\boxed{2\pi}", "D"),
        (SUMS, r"\boxed{2\pi^2}", ""),
        (SUMS, r"\boxed{4\pi}", ""),
        (SUMS, r"\boxed{\sqrt 4}", ""),
        (["2", "2.0", "2.00"], "Answer: B. 2.0", "B"),
        (["2", "2.0", "2.00"], "Answer: 2.0", "B"),
        (GERMS, "Answer: E. coli", "B"),
        (GERMS, "Answer: B. E. coli", "B"),
        (GERMS, "Answer: B. cereus", "D"),
    ],
)
def test_a_reply_earns_only_the_option_that_it_picks(options, reply, paid):
    question = "Which?\n\n" + "\n".join(map("{}. {}".format, "ABCD", options))
    assert "".join(letter for letter in "ABCD" if score(reply, letter, question)) == paid


def test_json_is_compared_as_json():
    reference = '{"name": "Ann", "age": 31}'
    assert score('```json\n{\n  "age": 31,\n  "name": "Ann"\n}\n```', reference) == 1
    assert score(f"Here it is:\n{reference}", reference) == 1
    assert score(f'{{"name": "Bob", "age": 31}}\n{reference}', reference) == 0
    assert score('{"name": "Bob", "age": 31}', reference) == score("31", reference) == 0
    assert score('{"sentiment": "positive"}', "positive") == 1
    assert score('{"sentiment": "positive or negative"}', "positive") == 0


def test_repeating_the_prompt_is_no_answer():
    question = "Halve 10, and say how far that is above 5."
    assert score(question, 5, question) == 0
    assert score(f"{question} It is 5.", 5, question) == 1


@pytest.mark.parametrize(
    ("reply", "answer", "options", "expected"),
    [
        ("3.14", 3.14159, {}, 0),
        ("3.14", 3.14159, {"tolerance": 0.01}, 1),
        ("0.055", 0.05, {"tolerance": 0.01}, 1),
        ("0.333333", "1/3", {"tolerance": 0}, 0),
        ("7", "007", {"kind": "number"}, 1),
        ("7.0", "7", {"kind": "text"}, 0),
        ("I pick (K).", "k", {"kind": "choice"}, 1),
        ("It is positive.", "positive", {"kind": "choice"}, 1),
        ("Tom has 42 apples.", 42, {"kind": "math"}, 1),
    ],
)
def test_options(reply, answer, options, expected):
    assert score(reply, answer, **options) == expected


@pytest.mark.parametrize(
    "options", [{"kind": "maths"}, {"tolerance": -1}, {"tolerance": float("nan")}]
)
def test_a_bad_option_is_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        build_rewards([{"use": "correctness", "options": options}], None, max_steps=1)


PIECES = [
    *["<answer>", "</answer>", "<think>", "</think>", "\\boxed{", "}", "Answer: ", "#### ", "**"],
    *["the answer is ", " or ", " is ", "the ", "not ", ", ", ". ", "\n", " ", "(", ")", "=", "/"],
    *["12", "13", "-", "%", "0", "A", "B", "Paris", "London", "yes", "no", "one", "½", "\0"],
]
replies = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)


@given(st.lists(replies, min_size=20, max_size=20))
def test_no_reply_is_right_for_two_different_answers(batch):
    for reply in batch:
        for rivals in ((12, 13), ("A", "B"), ("Paris", "London"), (True, False)):
            assert sum(score(reply, answer) for answer in rivals) <= 1


@given(st.text(), st.sampled_from([42, "B", "Paris", True]))
def test_any_text_gets_a_score_and_a_one_line_reason(reply, answer):
    result = score(reply, answer)
    assert result in (0, 1)
    assert len(result.reason.splitlines()) == 1


@pytest.mark.parametrize(
    "piece", ["9", "1,", " ", "*", "\\boxed{", "<answer>", "Answer: ", "a is "]
)
def test_a_megabyte_of_junk_earns_nothing(piece):
    assert score(piece * (10**6 // len(piece)), [42, "B", "Paris", True]) == 0


def test_thousands_of_digits_are_compared_exactly():
    assert score("Answer: 1" + "0" * 5000, 10**5000) == 1
    assert score("Answer: 1" + "0" * 5000, 10**5000 + 1) == 0


WORDINGS = [
    "{working}\n#### {n}",
    "{working}\nThe answer is {n:,}.",
    "{working}\n\n**Answer:** ${n:,}",
    "{working}\nSo we get $\\boxed{{{n}}}$.",
    "<think>{working}</think>\n<answer>{n}</answer>",
    "{working}\nTherefore, there are {n:,} of them in all.",
]


@given(st.integers(-(10**15), 10**15), st.sampled_from(WORDINGS))
def test_every_integer_is_told_from_its_neighbours(n, wording):
    reply = wording.format(working="First, 2 + 2 = 4.", n=n)
    assert [score(reply, n + offset) for offset in (-1, 0, 1)] == [0, 1, 0]


def test_all_of_gsm8k(shared_data):
    lines = (shared_data / "gsm8k" / "train.jsonl").read_text().splitlines()
    assert len(lines) == 7473
    reward, failures = correctness(), []
    for row in map(json.loads, lines):
        task = Task(row["question"], row["answer"])
        working, final = re.sub("<<.*?>>", "", row["answer"]).split("\n#### ")
        n = int(final.replace(",", ""))
        expected = {row["answer"]: 1, row["question"]: 0}
        for index, wording in enumerate(WORDINGS):
            expected[wording.format(working=working, n=n)] = 1
            expected[wording.format(working=working, n=n + (-1) ** (index + n % 2))] = 0
        failures += [r for r, value in expected.items() if reward(Rollout.of(task, r)) != value]
    assert failures == []
