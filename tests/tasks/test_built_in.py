import hashlib
import re
from fractions import Fraction

import pytest

import art_unsloth as au
from art_unsloth.config.schema import DataSettings
from art_unsloth.envs.builtin_tools import evaluate
from art_unsloth.envs.tasks import BUILT_IN_TASKS
from art_unsloth.rewards.building import build_rewards

DIGESTS = {
    "addition": "1e01ae1141b9",
    "calculator": "8e5e9a482861",
    "countdown": "c30d2226bffd",
    "frozenlake": "f9a8b5ff25dd",
    "letters": "3e7a2c32f88b",
    "seeds": "f9a8b5ff25dd",
    "sql": "3338531b6403",
    "sums": "222bc36a6d0d",
    "tetris": "f9a8b5ff25dd",
}


def questions(name, seed, held_out=False):
    tasks = BUILT_IN_TASKS[name].generate(300, DataSettings(seed=seed), held_out)
    return [task.question or task.seed for task in tasks]


@pytest.mark.parametrize("name", BUILT_IN_TASKS)
def test_tasks_are_seeded_distinct_and_never_on_both_sides(name):
    training = questions(name, 0)
    assert training == questions(name, 0) != questions(name, 1)
    assert len(set(training)) == 300
    assert not {*training} & {*questions(name, 0, True), *questions(name, 1, True)}


@pytest.mark.parametrize("name", sorted(BUILT_IN_TASKS.keys() - {"seeds", "frozenlake", "tetris"}))
def test_the_answer_scores_1_and_the_question_0(name):
    built_in = BUILT_IN_TASKS[name]
    tasks = built_in.generate(100, DataSettings(), held_out=False)
    (reward,) = build_rewards(built_in.rewards(None), tasks, max_steps=1)
    for task in tasks:
        assert reward(au.Rollout.of(task, f"<answer>{task.answer}</answer>")) == 1
        assert reward(au.Rollout.of(task, task.question)) == 0


@pytest.mark.parametrize("name", DIGESTS)
def test_the_tasks_never_change_as_old_runs_resume_on_them(name):
    sides = [
        BUILT_IN_TASKS[name].generate(50, DataSettings(seed=1), held) for held in (False, True)
    ]
    assert hashlib.sha256(repr(sides).encode()).hexdigest()[:12] == DIGESTS[name]


def test_letters_are_counted_in_the_phrase_that_is_shown():
    for task in BUILT_IN_TASKS["letters"].generate(100, DataSettings(), held_out=False):
        letter, phrase, _ = re.findall('"(.*?)"', task.question)
        assert int(task.answer) == sum(each == letter for each in phrase) > 0


def test_a_countdown_puzzle_has_one_spelling():
    for task in BUILT_IN_TASKS["countdown"].generate(20, DataSettings(), held_out=False):
        assert ", ".join(map(str, sorted(task.info["numbers"]))) in task.question


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        ("(2 + 3) * 4 + 5", 1),
        ("(2 + 3) * 4 + 5.", 1),
        ("5 + 4 × (3 + 2) = 25", 1),
        ("25 = 5 + 4 x (3 + 2)", 1),
        (r"$\left(2 + 3\right) \cdot 4 + 5$", 1),
        ("\n(2 + 3) * 4\n + 5\n", 1),
        ("25", 0),
        ("2 + 3 + 4 + 5 = 25", 0),
        ("5 * (2 + 3)", 0),
        ("5 * 5", 0),
        ("5 * (2 + 3) # 4", 0),
        ("2_4 + 5 - 3 - True", 0),
        ("5 ** 2 * (4 - 3)", 0),
        ("(2 + 3) * 4 + 5 or 2 + 3 + 4 + 5", 0),
        ("", 0),
    ],
)
@pytest.mark.parametrize("numbers", [[2, 3, 4, 5], "[2, 3, 4, 5]"])
def test_countdown_takes_any_right_expression_and_no_shortcut(answer, score, numbers):
    task = au.Task("Make 25.", info={"numbers": numbers, "target": "25"})
    (reward,) = BUILT_IN_TASKS["countdown"].rewards(None)
    assert reward(au.Rollout.of(task, f"<answer>{answer}</answer>")) == score


def test_arithmetic_is_exact():
    assert evaluate("8 / (3 - 8 / 3)") == 24
    assert evaluate("−0.1 ÷ 3") == Fraction(-1, 30)


@pytest.mark.parametrize(
    "text", ["1 / 0", "9 ** 9", "7 // 2", "2e2", "2_3", "1 # 2", "2(3)", "...", "()", "1+" * 200]
)
def test_anything_but_plain_arithmetic_is_refused(text):
    with pytest.raises(ValueError, match=r"^(it|only) "):
        evaluate(text)
