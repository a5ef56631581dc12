import pytest
from hypothesis import given
from hypothesis import strategies as st

from art_unsloth.coding.assertions import expression, value_of
from art_unsloth.coding.problems import Case
from art_unsloth.coding.programs import passes_example
from art_unsloth.coding.sandbox import Outcome
from art_unsloth.coding.sandbox.values import Opaque
from art_unsloth.coding.statements import statement_of
from tests.coding.rows import ASSERTED, CONTEST, METHOD, STUB, packed, pairs


def stub(docstring):
    return statement_of("id", f'def f(xs, k):\n    """{docstring}\n    """\n', "f", ())


@pytest.mark.parametrize(
    "written",
    [
        ">>> f([1, 2], 'a)')\n    (3, True)",
        ">>> f([1, 2], 'a)') == (3, True)",
        "\n    assert f([1, 2], k='a)') == (3, True), 'a message'",
        "f([1, 2], 'a)') ➞ (3, True)",
        "* f([1,\n  2], 'a)') => (1 + 2, true)  # why",
        "f([1, 2], 'a)') should return (3, True).",
        "Input: xs = [1, 2], k = 'a)'\n    Output: (3, True)",
        "For xs = [1, 2], k = 'a)', the result should be (3, True)",
        "\n    For example:\n    f([], '') = 0\n    Examples:\n    f([1, 2], 'a)') = (3, True)",
        "f([], '') = 0\n    Examples:\n    f([1, 2], 'a)') -> (3, True)",
    ],
)
def test_notations_of_an_example(written):
    assert stub(written).examples == (Case(([1, 2], "a)"), (3, True)),)


@pytest.mark.parametrize(
    "written",
    [
        "f(xs, k) == 3",
        "f(1, 2) = 1 + n",
        "f(1, 2) returns it",
        "f(1, 2) == 2**10",
        "f(1, 2) == [0] * 3",
    ],
)
def test_what_is_no_example(written):
    assert stub(written).examples == ()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Input:\n2\n1 2\nOutput:\n3\n\nBe quick.", [("2\n1 2\n", "3\n")]),
        ("Input: 1\nOutput: 2\nInput: a\nOutput: b", [("1\n", "2\n"), ("a\n", "b\n")]),
        ("Sample Input 1:\n```\nto be\n```\nSample Output 1:\n```\n2\n```", [("to be\n", "2\n")]),
        ("Input: N\nOutput: 2N\nExample:\nInput: 1\nOutput: 2\nNote: so", [("1\n", "2\n")]),
        ("Input: two numbers\nOutput: their sum", []),
    ],
)
def test_examples_of_standard_input(text, expected):
    examples = statement_of("id", f"Do it.\n{text}", None, ()).examples
    assert [(case.input[0], case.expected) for case in examples] == expected


@pytest.mark.parametrize(
    ("line", "right", "wrong"),
    [
        ("set(f(1)) == set((4, 5))", [5, 4], [4]),
        ("sorted(f(1)) == [4, 5]", [5, 4], [4, 4, 5]),
        ("math.isclose(f(1), 100.0, rel_tol=0.01)", 100.5, 102),
        ("abs(f(1) - 2) < 0.1", 2.05, 2.2),
        ("round(f(1), 1) == 0.5", 0.52, 0.56),
        ("f(1)", Opaque("Match"), Opaque("Any")),
        ("not f(1)", None, 1),
        ("f(1) is None", None, 0),
        ("(1, 2) == f(1)", (1, 2), [1, 2]),
    ],
)
def test_a_visible_assert_is_honoured_as_written(line, right, wrong):
    statement = statement_of("id", f"Do it.\nassert {line}", "f", ())
    (case,) = statement.examples
    passed = [passes_example(statement, case, Outcome("ok", got)) for got in (right, wrong)]
    assert passed == [True, False]
    assert not passes_example(statement, case, Outcome("error", right))


@pytest.mark.parametrize("row", [STUB, ASSERTED, CONTEST, METHOD])
def test_nothing_hidden_shapes_the_statement(load, row):
    hidden = {
        "base_input": [[5]],
        "plus_input": [],
        "contract": "assert complex",
        "assertion": "assert other(1) == 2",
        "atol": 0.5,
        "canonical_solution": "import os",
        "private_test_cases": packed(pairs("stdin", ("9", "9"))),
    }
    (before,), (after,) = load(row), load({k: hidden.get(k, v) for k, v in row.items()})
    assert before.statement == after.statement
    assert before.digest != after.digest


def test_the_request_shows_each_example_once(load):
    contest, method = (problem.statement for problem in load(CONTEST, METHOD))
    assert "Input:\n1 2\nOutput:\n3" in contest.request
    assert (method.function, [case.input for case in method.examples]) == ("scale", [([1, 2], 2)])
    assert "class Solution" in method.request
    assert "Examples" not in method.request


@pytest.mark.parametrize(
    "source", ["open('x')", "9**9**9", "[[0] * 9999] * 9999", "list(range(10**12))", "1 / 0"]
)
def test_a_value_is_never_run_and_never_huge(source):
    with pytest.raises(ValueError, match=r"written out|too large|division"):
        value_of(expression(source))


@given(st.lists(st.sampled_from([*"f()[]'\",1\n\0", "assert ", ">>> ", " == ", "Input: "])))
def test_any_text_makes_a_statement(pieces):
    assert all(isinstance(case.input, tuple) for case in stub("".join(pieces)).examples)
