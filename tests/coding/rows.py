"""Problems written for these tests, one in each format."""

import base64
import json
import pickle
import zlib


def packed(tests):
    return base64.b64encode(zlib.compress(pickle.dumps(json.dumps(tests)))).decode()


def pairs(kind, *tests):
    return [{"input": given, "output": wanted, "testtype": kind} for given, wanted in tests]


STUB = {  # as HumanEval+
    "task_id": "Stub/0",
    "prompt": (
        "import math\n\n\ndef twice(n):\n    return 2 * n\n\n\n"
        'def grow(n: int) -> int:\n    """Add its root to 2n.\n    >>> grow(4)\n    10\n    """\n'
    ),
    "entry_point": "grow",
    "canonical_solution": "\n    return twice(n) + math.isqrt(n)\n",
    "base_input": [[4], [9], [16]],
    "plus_input": [[100], [10**30]],
    "contract": "",
    "atol": 0,
}
ASSERTED = {  # as MBPP+
    "task_id": "Asserted/2",
    "prompt": '"""\nPut the last item first.\nassert turn((1, 2, 3)) == (3, 1, 2)\n"""\n',
    "entry_point": "turn",
    "canonical_solution": "\ndef turn(items):\n  return (items[-1],) + items[:-1]\n",
    "base_input": [[[1, 2, 3]], [[4, 5]]],
    "plus_input": [[[7]], [[6, 7, 8, 9]]],
    "assertion": "\nassert turn((1, 2, 3)) == (3, 1, 2)\nassert turn((4, 5)) == (5, 4)\n",
    "contract": "",
    "atol": 0,
}
CONTEST = {  # as LiveCodeBench
    "question_id": "abc1_a",
    "question_content": "Print the sum of two numbers.",
    "starter_code": "",
    "public_test_cases": json.dumps(pairs("stdin", ("1 2\n", "3\n"))),
    "private_test_cases": packed(pairs("stdin", ("30 4\n", "34\n"), ("50 6\n", "56\n"))),
    "metadata": "{}",
}
METHOD = {
    "question_id": "77",
    "question_content": "Scale the numbers.\n\nInput: nums = [1,2], k = 2\nOutput: [2,4]",
    "starter_code": "class Solution:\n    def scale(self, nums: List[int], k: int) -> list:\n  ",
    "public_test_cases": pairs("functional", ("[1, 2]\n2", "[2, 4]")),
    "private_test_cases": json.dumps(pairs("functional", ("[3]\n5", "[15]"))),
    "metadata": '{"func_name": "scale"}',
}
OWN = {
    "prompt": "Write add(a, b). For instance add(1, 2) == 3.",
    "tests": ["assert add(1, 2) == 3", "assert add(20, 3) == 23", "assert add(-5, -6) == -11"],
    "solution": "def add(a, b):\n    return a + b",
}
SUM = "print(sum(map(int, input().split())))"
