"""How inputs and outputs are written for a model, and read from its replies. Nothing is run."""

import ast
import re
import warnings
from typing import Any

from art_unsloth.coding.problems import Statement

Input = tuple[Any, ...]

_LONGEST_WRITTEN = 200  # characters; a longer value makes no task that a model can do in its head
_LONGEST_READ = 2000
_UNREADABLE = (SyntaxError, ValueError, TypeError, MemoryError, RecursionError, OverflowError)
_FENCED = re.compile(r"```[\w+-]*[ \t]*\n(.*?)(?:```|\Z)", re.DOTALL)
_LEAD_IN = re.compile(r"^.*(?:==|->|=>|\b(?:is|be|returns?)\b:?|\b[Oo]utput:|\b[Aa]nswer:)\s*")


def write_input(statement: Statement, given: Input) -> str | None:
    """As a call, or as the text of standard input. None if it cannot be shown."""
    if statement.function is None:
        return _if_short(given[0])
    listed = _literal(list(given))
    return listed and f"{statement.function}({listed[1:-1]})"


def write_output(statement: Statement, value: Any) -> str | None:
    """None also for no output at all, which is what a program that does nothing gives."""
    if statement.function is None:
        return _if_short(value.strip())
    return None if value is None else _literal(value)


def read_input(statement: Statement, text: str) -> Input | None:
    """An answer as standard input, or its last call, or else its bare arguments."""
    if statement.function is None:
        return (f"{text}\n",)
    if found := inputs_in(statement, text):
        return found[-1]
    bare = _value(f"({text},)")
    return bare if isinstance(bare, tuple) else None  # `1) #` would be read as a number


def read_written_input(statement: Statement, text: str) -> Input:
    """The reverse of `write_input`."""
    return (text,) if statement.function is None else inputs_in(statement, text)[0]


def read_output(statement: Statement, text: str) -> Any:
    """None if it is no value."""
    if statement.function is None:
        return text
    last_line = "".join(text.splitlines()[-1:])
    for each in (text, last_line, _LEAD_IN.sub("", last_line[-_LONGEST_READ:])):
        if (value := _value(each.strip().removesuffix(".").strip("`"))) is not None:
            return value
    return None


def inputs_in(statement: Statement, reply: str) -> list[Input]:
    """Every call with literal arguments, or every fenced block of standard input."""
    if statement.function is None:
        return [(block,) for block in _FENCED.findall(reply) if block.strip()]
    opening = re.compile(rf"(?<!\w){re.escape(statement.function)}\(")
    calls = (_arguments(reply[m.end() :][:_LONGEST_READ]) for m in opening.finditer(reply))
    return [arguments for arguments in calls if arguments is not None]


def answer_in(reply: str) -> str:
    """What stands in the last answer tags or else after the thinking, without its fence."""
    answer = reply.rpartition("</think>")[2].rpartition("<answer>")[2].partition("</answer>")[0]
    return (_FENCED.findall(answer) or [answer])[-1].strip()


def _arguments(after_bracket: str) -> Input | None:
    """The call ends at the first bracket up to which it can be read."""
    listed = (
        _value(f"[{after_bracket[: end.start()]}]") for end in re.finditer(r"\)", after_bracket)
    )
    return next((tuple(each) for each in listed if type(each) is list), None)


def _value(text: str) -> Any:
    if len(text) > _LONGEST_READ:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # such as for an unknown escape
            value = ast.literal_eval(text)
    except _UNREADABLE:
        return None
    return None if _has_ellipsis(value) else value


def _has_ellipsis(value: Any) -> bool:
    if isinstance(value, dict):
        return _has_ellipsis(list(value.items()))
    return value is ... or (
        isinstance(value, list | tuple | set) and any(map(_has_ellipsis, value))
    )


def _literal(value: Any) -> str | None:
    """Only text that reads back as the same value."""
    try:
        text = _if_short(repr(value)) and _in_order(value)
    except _UNREADABLE:  # an integer of thousands of digits
        return None
    return text if text and _value(text) == value else None


def _in_order(value: Any) -> str:
    """`repr`, but for sets, whose order differs from one process to the next."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_in_order(k)}: {_in_order(v)}' for k, v in value.items())}}}"
    if not value or not isinstance(value, list | tuple | set):
        return repr(value)
    items = [_in_order(item) for item in value]
    if isinstance(value, set):
        return f"{{{', '.join(sorted(items))}}}"
    if isinstance(value, tuple):
        return f"({', '.join(items)}{',' * (len(items) == 1)})"
    return f"[{', '.join(items)}]"


def _if_short(text: str) -> str | None:
    return text if text.strip() and len(text) <= _LONGEST_WRITTEN else None
