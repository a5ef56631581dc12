import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from art_unsloth.coding import sandbox as sandbox_module
from art_unsloth.coding.grading import Grader
from art_unsloth.coding.programs import program_in
from art_unsloth.coding.sources import has_hidden_tests, load_problems
from art_unsloth.config.schema import BenchmarkSettings
from tests.coding.rows import ASSERTED, CONTEST, METHOD, OWN, STUB, SUM

CHECK = "def check(candidate):\n    assert candidate(9) == 21\n"


def verdicts(grader, problem, reply):
    grade = grader.grade(problem, program_in(reply, problem.statement))
    return grade.base, grade.plus


@pytest.fixture(autouse=True)
def _logs_reach_caplog(monkeypatch):
    monkeypatch.setattr(logging.getLogger("art_unsloth"), "propagate", True)


@pytest.fixture
def sent(monkeypatch):
    """Every line that goes into a sandbox."""
    lines, exchange = [], sandbox_module._Child.exchange
    monkeypatch.setattr(
        sandbox_module._Child,
        "exchange",
        lambda c, line, s: lines.append(line) or exchange(c, line, s),
    )
    return lines


@pytest.mark.parametrize(
    ("row", "reply", "expected"),
    [
        (STUB, "    return 2 * n + math.isqrt(n)", (True, True)),
        (STUB, "    return 2.0 * n + n**0.5", (True, False)),
        (STUB, "    return {4: 10}[n]", (False, False)),
        (STUB, "    return 0 if n == 4 else 2 * n + math.isqrt(n)", (False, False)),
        (STUB, "No idea.", (False, False)),
        (STUB | {"plus_input": {}}, "    return 2.0 * n + n**0.5", (True, True)),
        (STUB | {"base_input": [[4]]}, "    return 10", (None, False)),
        (STUB | {"base_input": [[4]], "plus_input": [[4]]}, "    return 10", (None, None)),
        (STUB | {"atol": 0.1}, "    return 2 * n + math.isqrt(n) + 0.05", (True, True)),
        (ASSERTED, "def turn(t): return t[-1:] + t[:-1]", (True, True)),
        (ASSERTED, "def turn(t): return [t[-1], *t[:-1]]", (False, False)),
        (CONTEST, SUM, (True, None)),
        (CONTEST, "print(3)", (False, None)),
        (CONTEST, f"{SUM}; 1 / 0", (False, None)),
        (METHOD, METHOD["starter_code"] + "      return tuple(k * n for n in nums)", (True, None)),
        (METHOD, "def scale(nums, k): return [2, 4]", (False, None)),
        (OWN, OWN["solution"], (True, None)),
        (OWN | {"tests": OWN["tests"][:1]}, "def add(a, b): return 3", (None, None)),
    ],
)
def test_verdicts(load, grader, row, reply, expected):
    assert verdicts(grader, *load(row), reply) == expected


def test_without_the_plus_tests(load, sandbox):
    assert verdicts(Grader(sandbox, 5, False), *load(STUB), "    return 2.0*n + n**0.5") == (
        True,
        None,
    )


def test_it_stops_at_the_first_failure_and_says_why(load, sandbox, sent):
    grade = Grader(sandbox, 0.3, True).grade(*load(STUB), "def grow(n):\n    while True: pass")
    assert grade.reason == "base test 1 of 3 fails: on [4], it ran out of time"
    assert sent[-1] == b"[4]"


def test_the_reference_runs_once_for_many_threads(load, grader, sent):
    (problem,) = load(STUB)
    programs = ["def grow(n): return 2 * n + int(n**0.5)", "def grow(n): return 10"] * 4
    with ThreadPoolExecutor(8) as pool:
        grades = list(pool.map(lambda program: grader.grade(problem, program).base, programs))
    assert grades == [True, False] * 4
    assert sum(b"isqrt" in line for line in sent) == 2  # for the base inputs, and the plus inputs


def test_no_expected_result_enters_a_sandbox(load, grader, sent):
    (problem,) = load(OWN | {"tests": "assert add(700000, 12345) == 712345"})
    assert grader.grade(problem, OWN["solution"]).base
    assert [b"700000" in b"".join(sent), b"712345" in b"".join(sent)] == [True, False]


def test_types_that_json_lost_follow_the_assertions(load):
    row = ASSERTED | {
        "assertion": "assert turn([(1, 2)], {3}, (1, (2,)), {'a': (1,)}, 1j, [[1]]) == 0",
        "contract": "assert isinstance(z, complex)",
        "base_input": [[[[1], []], [1, 2], [[[[3]]]], {"b": [2]}, "(1+2j)", [[2]]]],
    }
    (case,) = load(row)[0].read_suites().base
    assert case.input == ([(1,), ()], {1, 2}, ((((3,),),),), {"b": (2,)}, 1 + 2j, [[2]])


def test_integers_of_many_thousand_digits(tmp_path, grader):
    line = json.dumps(STUB | {"plus_input": [[123]]}).replace("123", "7" * 9000)
    (path := tmp_path / "long.jsonl").write_text(line)
    (problem,) = load_problems(BenchmarkSettings(data_path=str(path)))
    assert grader.verify_reference(problem) is None
    off_by_one = problem.reference.rstrip() + " + (n > 99)"
    assert "an integer of 29,898 bits" in grader.grade(problem, off_by_one).reason


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (CONTEST, "no reference"),
        (CONTEST | {"solution": "print(3)"}, "test 2 of 3 fails"),
        (OWN | {"solution": "def add(a, b): return abs(a + b)"}, "it gave 11, not -11"),
        (STUB | {"canonical_solution": "    return ("}, "not valid Python"),
        (STUB | {"canonical_solution": "    return 0", "test": CHECK}, "written assertion"),
        (
            STUB | {"canonical_solution": "    return 10 if n == 4 else [0] * 2**40"},
            "no result for 4",
        ),
        (STUB | {"canonical_solution": "    return {4: 10}[n]"}, "no result for 4.*KeyError"),
        (STUB | {"canonical_solution": "    return 10 if n == 4 else iter([])"}, "be compared"),
        (
            STUB | {"canonical_solution": "    import os; return 10 if n == 4 else os.urandom(9)"},
            "test 2 of 5 fails",
        ),
        (ASSERTED | {"canonical_solution": "def turn(t): return 3, 1, 2"}, "written assertion"),
    ],
)
def test_a_broken_reference_does_not_verify(load, grader, row, words):
    assert re.search(words, grader.verify_reference(*load(row)))


def test_an_input_that_the_reference_fails_on_is_no_test(load, grader, caplog):
    (problem,) = load(STUB | {"plus_input": [[-1], [25]]})
    assert grader.grade(problem, problem.reference).reason == "passed all 4 tests"
    assert "1 of 2 inputs are left out" in caplog.text


@pytest.mark.parametrize("heavy", ["while n > 999: pass", "n > 999 and bytes(2**40)"])
def test_an_input_beyond_the_limits_is_a_note(load, sandbox, caplog, heavy):
    (problem,) = load(STUB | {"canonical_solution": f"    {heavy}{STUB['canonical_solution']}"})
    assert Grader(sandbox, 0.3, True).verify_reference(problem) is None
    assert "Stub/0: note: 1 of 2 inputs are left out" in caplog.text


def test_a_reference_must_agree_with_the_prompts_examples(load, grader):
    fault = grader.verify_reference(*load(OWN | {"prompt": "Add. add(7, 7) == 15"}))
    assert "in the prompt fails: on [7, 7], it gave 14, not 15" in fault


def test_a_reference_may_return_a_match(load, grader):
    row = ASSERTED | {
        "prompt": "Find an a.\nassert turn('a')",
        "canonical_solution": "import re\ndef turn(text): return re.search('a', text)",
        "base_input": [["ba"], ["b"]],
        "plus_input": [],
        "assertion": "",
    }
    assert grader.verify_reference(*load(row)) is None


PAIR = [{"input": 5, "output": 6}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "def f(x):\n    raise NotImplementedError", "tests": PAIR},
        {"prompt": "def f(x):\n    raise NotImplementedError('to do')", "tests": PAIR},
        {"prompt": "def f(x):\n    pass", "private_test_cases": PAIR},
        {"prompt": "Add one.", "private_test_cases": ["assert f(5) == 6"]},
        {"prompt": "def f(x, *rest):", "tests": [{"input": [5, 0, 0], "output": 6}]},
        {"prompt": "Add one.", "tests": ["assert round(f(5.2)) == 6"]},
        {"prompt": "Add one.", "tests": ["assert Solution().f(5) == 6"]},
        {"prompt": "Add one.", "tests": ["assert f(1) == 2"], "hidden_tests": PAIR},
    ],
)
def test_rows_that_ask_for_a_function(load, grader, row):
    (problem,) = load(row)
    replies = ("def f(x, *rest): return x + 1", "def f(x, *rest): return 2")
    assert [verdicts(grader, problem, reply)[0] for reply in replies] == [True, False]


def test_whether_any_test_is_hidden(load):
    bare = {"prompt": OWN["prompt"], "entry_point": "add"}
    rows = (
        OWN,
        STUB,
        CONTEST,
        bare | {"unit_tests": OWN["tests"]},
        bare | {"tests": [[[1, 2], 3]]},
    )
    assert [has_hidden_tests(*load(row)) for row in rows] == [True, True, True, False, False]
