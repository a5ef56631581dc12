"""The script behind maths.py: a JSON line in; true, false or null (out of time) out."""

import json
import logging
import os
import re
import resource
import signal
import sys
from dataclasses import replace
from typing import Any

MEMORY_BYTES = 2 << 30


class _OutOfTime(BaseException):
    """Not an Exception, since math-verify and SymPy swallow those."""


def _interrupt(*_: object) -> None:
    raise _OutOfTime


def forbid_evaluation() -> None:
    """SymPy hands any string that it meets to eval. Let it read numerals and nothing else."""
    import sympy
    import sympy.physics.units  # simplify() needs it, and it reads strings as it loads
    from sympy.parsing import sympy_parser

    def read_numeral(text: str, *_: object, **__: object) -> Any:
        if re.fullmatch(r"[-+]?\d+", text):
            return sympy.Integer(int(text))
        if re.fullmatch(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", text):
            return sympy.Float(text)
        raise ValueError("not a numeral")

    def refuse(*_: object, **__: object) -> Any:
        raise ValueError("evaluation is switched off")

    sympy_parser.parse_expr = read_numeral
    sympy_parser.eval_expr = refuse


def are_equivalent(expected: str, given: str, tolerance: float = 0) -> bool:
    import sympy
    from math_verify import LatexExtractionConfig, parse, verify

    # LaTeX only: the library's reader of plain expressions is built on eval. Its list of units
    # holds single letters, and would make 2m equal to 2.
    config = LatexExtractionConfig(boxed_match_priority=0)
    config = replace(config, normalization_config=replace(config.normalization_config, units=False))
    gold, target = (
        parse(f"$${text}$$", [config], "no_fallback", "first_match", parsing_timeout=0)
        for text in (expected, given)
    )
    pair = [*gold[:1], *target[:1]]
    if [isinstance(each, sympy.Expr) and each.is_number for each in pair] == [True, True]:
        size, gap = (abs(complex(x.evalf(30))) for x in (pair[0], pair[0] - pair[1]))
        if 0 < size < 1e-3 and gap > size / 100:  # the library takes all tiny numbers for 0
            return False
        if gap <= tolerance and any(each.has(sympy.Float) for each in pair):
            return True
    is_equal = verify(gold, target, numeric_precision=100, timeout_seconds=None)
    # The library compares two equations by their real roots, even if neither has any.
    if is_equal and all(isinstance(each, sympy.Eq) for each in pair) and not sympy.solve(pair[0]):
        return sympy.simplify((pair[0].lhs - pair[0].rhs) / (pair[1].lhs - pair[1].rhs)).is_number
    return bool(is_equal)


def _within(seconds: float, *request: Any) -> bool | None:
    try:
        try:
            signal.setitimer(signal.ITIMER_PROF, seconds, 0.1)
            signal.setitimer(signal.ITIMER_VIRTUAL, 5 * seconds)  # ends the process if that cannot
            return are_equivalent(*request)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except (_OutOfTime, MemoryError):
        return None
    except (ArithmeticError, TypeError, ValueError, NotImplementedError):  # SymPy's, on nonsense
        return False


def main() -> None:
    verdicts, sys.stdout = sys.stdout, sys.stderr
    logging.disable()  # math-verify warns that its own time limit is off
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # in case SymPy loads NumPy: threads reserve memory
    try:
        forbid_evaluation()
        are_equivalent(r"\frac{x}{2} + \sin(x)", "0.5x")  # loading must not count against a reply
    except ImportError as error:
        print(json.dumps({"failure": str(error)}), file=verdicts, flush=True)
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_DATA)[0] < 0:
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, _interrupt)
    for line in sys.stdin:
        print(json.dumps(_within(*json.loads(line))), file=verdicts, flush=True)


if __name__ == "__main__":
    main()
