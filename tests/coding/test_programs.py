import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from art_unsloth.coding.assertions import parsed
from art_unsloth.coding.problems import Statement
from art_unsloth.coding.programs import agrees, program_in, run_program
from art_unsloth.coding.sandbox.values import Opaque
from art_unsloth.coding.statements import statement_of
from tests.coding.rows import STUB, SUM

FUNCTION = statement_of("id", STUB["prompt"], "grow", ())
SCRIPT = Statement("id", "Add them.", None)
BODY = "    root = math.isqrt(n)\n    return twice(n) + root"
RIGHT = f"def grow(n):\n{BODY}"
WRONG = "def grow(n):\n    return 0"


def fenced(code, language="python"):
    return f"```{language}\n{code}\n```"


@pytest.mark.parametrize(
    "reply",
    [
        RIGHT,
        fenced(RIGHT, ""),
        fenced(RIGHT).replace("\n", "\r\n"),
        f"Sure, here's one:\n\n{RIGHT}\n\nIt doubles n, and that's all.",
        f"Here: ```python\n{RIGHT}```",
        f"```python\n{RIGHT}\n\nprint(grow(",
        f"{RIGHT}\n```\nThat is it.",
        "1. Write it:\n" + "\n".join(f"   {line}" for line in fenced(RIGHT).split("\n")),
        f"<think>{fenced(WRONG)}</think>\n<answer>{fenced(RIGHT)}</answer>",
        f"<answer>{RIGHT}</answer>",
        f"{fenced(RIGHT)}\n<answer>See above.</answer>",
        f"{fenced(WRONG)}\nNo, rather:\n{fenced(RIGHT)}",
        f"{fenced(RIGHT)}\nUse:\n{fenced('print(grow(4))')}\n{fenced('$ python a.py', 'sh')}",
        BODY,
        BODY.strip(),
        fenced("return twice(n) + math.isqrt(n)"),
        f"{STUB['prompt']}{BODY}",
        fenced(f"from __future__ import annotations\nimport pytest\n{RIGHT}"),
        fenced(f"{RIGHT}\nassert grow(1) == 99\nx = grow(int(input()))\ny = x + 1\nprint(y)"),
        fenced(f"{RIGHT}\ndef main():\n    print(grow(-1))\nmain()\n>>> grow(4)\n10"),
        fenced(f"{RIGHT}\nif __name__ == '__main__':\n    raise SystemExit"),
        fenced("T = []\nfor i in range(10):\n    T.append(i + 12)\ndef grow(n):\n    return T[n]"),
        fenced("import functools\n@functools.cache\n" + RIGHT),
        fenced("def m(input): return input + 12\nT = [m(9)]\ndef grow(n): return T[0]"),
        fenced("def m():\n    grow = 21\n    return grow\nT = m()\ndef grow(n): return T"),
        fenced("grow = lambda n: 21"),
        fenced("def more(n):\n    return 21") + "\n" + fenced("def grow(n):\n    return more(n)"),
        fenced("def twice(n):\n    return 21\ndef grow(n):\n    return twice(n)"),
        fenced("class Solution:\n    def grow(self, n):\n        return 21\nSolution().grow()"),
    ],
)
def test_a_function_is_found_and_runs(sandbox, reply):
    program = program_in(reply, FUNCTION)
    assert [o.value for o in run_program(sandbox, FUNCTION, program, [(9,)], 5)] == [21]


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "I do not know.",
        STUB["prompt"],
        FUNCTION.request,
        fenced("def other(n):\n    return n"),
        fenced("def grow(n):\n    if n: return 21\n    return (("),
        f"<think>{fenced(RIGHT)}</think>No idea.",
        f"<think>{fenced(RIGHT)}\nBut wait",
        "(" * 5000,
    ],
)
def test_a_reply_without_a_function(reply):
    assert program_in(reply, FUNCTION) is None


@pytest.mark.parametrize(
    "reply",
    [
        SUM,
        f"Like so:\n{SUM}\nThat's all.",
        f"{fenced(SUM)}\nIt prints:\n{fenced('3', '')}\n{fenced('print(1)')}",
        f"```python\ndef main():\n    {SUM}\nif __name__ == '__main__':\n    main()",
    ],
)
def test_a_script_is_found_and_runs(sandbox, reply):
    outcomes = run_program(sandbox, SCRIPT, program_in(reply, SCRIPT), [("1 2",), ("3 4",)], 5)
    assert [outcome.value for outcome in outcomes] == ["3\n", "7\n"]


@pytest.mark.parametrize("reply", ["passed", "3", fenced(f"{SUM}\nif")])
def test_a_reply_without_a_script(reply):
    assert program_in(reply, SCRIPT) is None


PIECES = [
    "```",
    "python",
    "\n",
    "    ",
    RIGHT,
    "return 1",
    "<answer>",
    "</think>",
    "(",
    "x=1;",
    "\0",
]


@given(st.lists(st.sampled_from(PIECES)), st.sampled_from([FUNCTION, SCRIPT]))
def test_any_reply_gives_valid_python_or_nothing(pieces, statement):
    program = program_in("".join(pieces), statement)
    assert program is None or parsed(program)


@pytest.mark.parametrize(
    ("statement", "expected", "got", "is_same"),
    [
        (FUNCTION, [0.3, {"a": (0.3,)}], [0.1 + 0.2, {"a": (0.1 + 0.2,)}], True),
        (FUNCTION, math.nan, math.nan, True),
        (FUNCTION, 2, 2.0, True),
        (FUNCTION, 0.3, 0.301, False),
        (FUNCTION, 10**20, 10**20 + 1, False),
        (FUNCTION, 1.0, 10**400, False),
        (FUNCTION, [1], (1,), False),
        (FUNCTION, [1], [1, 2], False),
        (FUNCTION, "a", "a ", False),
        (FUNCTION, Opaque("x"), Opaque("x"), False),
        (SCRIPT, "1 2\n3\n", " 1  2 \r\n3", True),
        (SCRIPT, "0.5000000\n", "0.50000001", True),
        (SCRIPT, "1234567.50", "1234568.50", False),
        (SCRIPT, "3.10", "3.1", True),
        (SCRIPT, "3.10", "sNaN", False),
        (SCRIPT, "1 2", "12", False),
        (SCRIPT, "1\n2", "1", False),
        (SCRIPT, "100000000000000000001", "100000000000000000000", False),
    ],
)
def test_agreement(statement, expected, got, is_same):
    assert agrees(statement, expected, got) is is_same
