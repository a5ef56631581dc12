"""On the real HumanEval+ and MBPP+."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from art_unsloth.coding.grading import Grader
from art_unsloth.coding.sources import load_problems
from art_unsloth.config.schema import BenchmarkSettings

pytestmark = pytest.mark.slow

# These take most of the time, so they are left to `adapt --verify-references`.
HEAVY = {f"Mbpp/{n}" for n in (84, 123, 255, 271, 300, 389, 392, 583, 589, 592, 599, 603, 630)}


@pytest.fixture(scope="module")
def problems(shared_data):
    files = ("humanevalplus/HumanEvalPlus-Mini.jsonl.gz", "mbppplus/MbppPlus.jsonl.gz")
    settings = (BenchmarkSettings(data_path=str(shared_data / file)) for file in files)
    loaded = {p.statement.id: p for each in settings for p in load_problems(each)}
    assert len(loaded) == 164 + 378
    return {name: problem for name, problem in loaded.items() if name not in HEAVY}


@pytest.fixture(scope="module")
def grader(sandbox):
    return Grader(sandbox, 10, use_plus=True)


def test_every_reference_verifies(problems, grader):
    with ThreadPoolExecutor(2) as pool:
        faults = dict(
            zip(problems, pool.map(grader.verify_reference, problems.values()), strict=True)
        )
    assert {name: why for name, why in faults.items() if why} == {}


def test_no_problem_is_passed_by_its_own_examples(problems, grader):
    def passes(problem):
        statement = problem.statement
        table = {repr(case.input): case.expected for case in statement.examples}
        grade = grader.grade(problem, f"def {statement.function}(*a): return {table}[repr(a)]")
        return grade.base or grade.plus

    assert [name for name, problem in problems.items() if passes(problem)] == []


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("HumanEval/32", "reference(*a) + 1e-13", "reference(*a) + 0.01"),
        ("Mbpp/2", "list(reference(*a))[::-1]", "reference(*a)[1:]"),
        ("Mbpp/579", "reference(*a)[::-1]", "a[0]"),
        ("Mbpp/737", "bool(reference(*a))", "object()"),
        ("Mbpp/82", "reference(*a) + 1e-5", "reference(*a) + 0.1"),
        ("Mbpp/558", "reference(*(str(n).zfill(99) for n in a))", "abs(a[0] - a[1])"),
    ],
)
def test_tasks_with_more_than_one_right_answer(problems, grader, name, right, wrong):
    problem = problems[name]
    function = problem.statement.function
    start = f"{problem.reference}\nreference = {function}\ndef {function}(*a): return "
    assert [grader.grade(problem, start + end).plus for end in (right, wrong)] == [True, False]
