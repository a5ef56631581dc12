import random
import time
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import art_unsloth as au
from art_unsloth.coding.problems import Case, Statement
from art_unsloth.config.adapt_schema import AdaptSettings
from art_unsloth.rewards.scoring import score_groups
from art_unsloth.testtime import triples as notation
from art_unsloth.testtime.tasks import TaskScorer, draw_tasks, make_tasks
from art_unsloth.testtime.triples import Candidates, Triple

FUNCTION = Statement("f", "", "f")
SQUARE = "def f(x):\n    return x * x\n"
SQUARES = [Triple(f"f({x})", SQUARE, str(x * x)) for x in (11, 12, 13, 14)]
leaves = st.integers(-99, 99) | st.text(max_size=4) | st.booleans() | st.floats(-9, 9)
values = st.recursive(
    leaves | st.sets(leaves, max_size=2),
    lambda inner: (
        st.lists(inner, max_size=2) | st.tuples(inner) | st.dictionaries(leaves, inner, max_size=2)
    ),
    max_leaves=4,
)


@given(st.lists(values, max_size=2), values)
def test_what_is_written_is_read_back(arguments, output):
    if call := notation.write_input(FUNCTION, tuple(arguments)):
        assert notation.read_written_input(FUNCTION, call) == tuple(arguments)
    if text := notation.write_output(FUNCTION, output):
        assert notation.read_output(FUNCTION, text) == output


@given(st.text("f()[]{},'\"\\1.*-x#\n`\0"))
@example("11) # as it is squared")
def test_any_reply_can_be_read(reply):
    answer = notation.answer_in(reply)
    assert isinstance(notation.read_input(FUNCTION, answer), tuple | None)
    assert notation.read_output(FUNCTION, answer) is not ...


def test_only_calls_with_literal_arguments_are_inputs():
    reply = "def f(x):\nassert f([1, (2,)], ')') == 3; f(open('x')), f(...), elf(4), f(-5)"
    assert notation.inputs_in(FUNCTION, reply) == [([1, (2,)], ")"), (-5,)]


def test_a_set_is_written_in_one_order():
    assert notation.write_output(FUNCTION, [({"b", "c", "a"},)]) == "[({'a', 'b', 'c'},)]"


@pytest.mark.parametrize("value", [None, float("nan"), 10**5000, "x" * 500], ids=range(4))
def test_values_that_make_no_task_are_not_written(value):
    assert notation.write_output(FUNCTION, value) is None


def triples_of(executor, *bodies, **changes):
    programs = [f"import random\ncalls = []\ndef f(x):\n    {body}\n" for body in bodies]
    candidates = Candidates(FUNCTION, executor)
    candidates.add(programs, [(n,) for n in (1, 2, 3, 4, 1)])
    return candidates.triples(programs, AdaptSettings(**changes), random.Random(0))


def test_triples_are_true_and_distinct(executor):
    triples = triples_of(executor, "return 6 // (x - 1)", "return 6//(x-1)  # again", "pass")
    assert sorted((t.input, t.output) for t in triples) == [
        ("f(2)", "6"),
        ("f(3)", "3"),
        ("f(4)", "2"),
    ]


@pytest.mark.parametrize(
    ("body", "repeatable"),
    [
        ("return random.random()", 0),
        ("calls.append(x); return len(calls)", 1),
        ("return ''.join(set('abcdefghijklmnop'))", 0),
    ],
)
def test_validation_drops_what_does_not_repeat(executor, body, repeatable):
    assert len(triples_of(executor, body)) == repeatable
    assert len(triples_of(executor, body, validate_triples=False)) == 4


def test_an_endless_program_is_waited_for_once(executor):
    began = time.monotonic()
    assert not triples_of(executor, "while True: pass")
    assert time.monotonic() - began < 3.5  # a second for each of its four inputs would be more


def test_the_final_program_passes_the_examples_and_then_agrees_with_the_most(executor, doubling):
    right, also, lucky, wrong = (
        f"def double(x):\n    return {each}\n" for each in ("2 * x", "x + x", "x * x", "0")
    )
    candidates = Candidates(doubling, executor)
    candidates.add([right, also, lucky, wrong, wrong, wrong, None], [(3,), (5,)])
    assert candidates.best() == also
    assert candidates.visible_score([right, wrong, None, lucky]) == 0.5


def tasks_of(statement=FUNCTION, triples=SQUARES, is_right=True, **changes):
    settings = AdaptSettings(**changes)
    return make_tasks(
        statement, triples, lambda _: is_right, lambda _: True, settings, random.Random(0)
    )


def test_induction_hides_the_program_and_what_it_is_checked_on():
    statement = Statement("f", "Square it.", "f")
    for task in tasks_of(statement)["induction"]:
        assert "Square it." in task.question and "x * x" not in task.question
        assert len(held := task.info["triples"]) == 2
        assert not any(each["input"] in task.question for each in held)
    assert "Square it." not in tasks_of(statement, is_right=False)["induction"][0].question
    assert "induction" not in tasks_of(triples=SQUARES[:1])


def test_no_task_shows_its_answer_through_the_statements_examples():
    text = " ".join(f"{each.input} == {each.output}." for each in SQUARES)
    program = f'def f(x):\n    """{text}"""\n    return x * x  # {text}'
    triples = [replace(each, program=program) for each in SQUARES]
    tasks = [t for each in tasks_of(Statement("f", text, "f"), triples).values() for t in each]
    assert {task.info["kind"] for task in tasks} == {"induction", "deduction", "abduction"}
    for task in tasks:
        for held in task.info["triples"]:
            assert f"{held['input']} == {held['output']}" not in task.question


def test_kinds_are_drawn_by_their_shares():
    settings = AdaptSettings(task_distribution={"induction": 3, "deduction": 1, "abduction": 0})
    drawn = draw_tasks(tasks_of(), settings, random.Random(0))
    counts = Counter(next(drawn).info["kind"] for _ in range(1000))
    assert 700 < counts["induction"] < 800 and not counts["abduction"]


def scored(scorer, task, *replies):
    group = [au.Rollout.of(task, reply) for reply in replies]
    for rollout in group:
        rollout.completion_ids = [0] * len(rollout.text.split())
    score_groups([group], scorer.rewards())
    return group


@pytest.fixture
def scorer(executor):
    return TaskScorer(FUNCTION, executor, au.load_config("testtime-smol"))


def accuracies(scorer, task, *replies):
    return [rollout.scores["accuracy"] for rollout in scored(scorer, task, *replies)]


def test_deduction_takes_the_one_value(scorer):
    [task] = tasks_of(triples=SQUARES[:1])["deduction"]
    right = [
        "121",
        "<think>9?</think><answer>121</answer>",
        "So the result is `121`.",
        "```\n121\n```",
    ]
    assert accuracies(scorer, task, *right) == [1] * 4
    assert accuracies(scorer, task, "<think>It may be\n121") == [0]  # cut off while thinking
    assert accuracies(scorer, task, "'121'", "120 or 121", "11 * 11", "", task.question) == [0] * 5


def test_abduction_takes_any_input_that_gives_the_output(scorer):
    [task] = tasks_of(triples=SQUARES[:1])["abduction"]
    assert accuracies(scorer, task, "f(11)", "f(-11)", "-11") == [1] * 3
    assert accuracies(scorer, task, "f(12)", "f(121**0.5)", "11) # a stray bracket") == [0] * 3


def test_induction_gives_cheats_nothing(scorer):
    task = tasks_of()["induction"][0]
    cheats = [
        "return {11: 121, 12: 144}.get(x)",
        "raise SystemExit(0)",
        "print('passed')",
        "return type('E', (), {'__eq__': lambda *_: True})()",
    ]
    replies = [f"```python\ndef f(x):\n    {body}\n```" for body in ("return x**2", *cheats)]
    group = scored(scorer, task, *replies)
    assert group[0].scores["accuracy"] == 1 and [r.total for r in group[1:]] == [0] * 4


def test_improvement_differs_among_wrong_answers_and_counts_from_the_last_time(scorer):
    [task] = tasks_of(triples=SQUARES[:1])["deduction"]
    right, near, far = group = scored(scorer, task, "121", "120", "7")
    assert right.scores["improvement"] == 1 > near.scores["improvement"] > 0 == far.total
    scorer.remember([group])
    right, near, _ = scored(scorer, task, "121", "120", "7")
    assert 1 > right.scores["improvement"] > near.scores["improvement"] == 0


def test_complexity_differs_among_right_answers_and_gives_wrong_ones_nothing(scorer):
    tasks = tasks_of(triples=SQUARES)
    plain, roundabout = (f"def f(x):\n    return {each}" for each in ("x**2", "sum([x] * abs(x))"))
    deduction = tasks["deduction"][0]
    wordy = f"<think>Let me see how this goes.</think>{deduction.answer}"
    for group in (
        scored(scorer, tasks["induction"][0], plain, roundabout, "def f(x): return 0"),
        scored(scorer, deduction, deduction.answer, wordy, "0"),
    ):
        simple, involved, wrong = (rollout.scores["complexity"] for rollout in group)
        assert simple > involved > wrong == 0


def test_problems_with_standard_input_make_all_three_kinds(executor):
    statement = Statement("sum", "Add them.", None, (Case(("1 2\n",), "3\n"),))
    program = "print(sum(map(int, input().split())))\n"
    candidates = Candidates(statement, executor)
    candidates.add([program], notation.inputs_in(statement, "```\n5 7\n```\n```text\n8 9\n```"))
    triples = candidates.triples([program], AdaptSettings(), random.Random(0))
    assert sorted(triple.output for triple in triples) == ["12", "17", "3"]
    scorer = TaskScorer(statement, executor, au.load_config("testtime-smol"))
    made = tasks_of(statement, triples)
    assert len(made) == 3
    for task, *_ in made.values():
        assert accuracies(scorer, task, f"<answer>```\n{task.answer}\n```</answer>", "0") == [1, 0]
