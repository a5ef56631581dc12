"""Runs the model's programs on inputs, to get (input, program, output) triples.

A triple says what the program really does, whether or not the program solves the problem. Inputs
and outputs are held as the text that the model sees, and are read back without running anything.
"""

import ast
import itertools
import random
import re
import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from art_unsloth.coding.assertions import expression, parse
from art_unsloth.coding.problems import Statement
from art_unsloth.coding.programs import passes_example, run_program
from art_unsloth.coding.sandbox import Outcome, Sandbox
from art_unsloth.config import Config
from art_unsloth.config.adapt_schema import AdaptSettings
from art_unsloth.thinking import after_thinking

Input = tuple[Any, ...]

_LONGEST_WRITTEN = 200  # characters; a model could not work out a longer value in its head
_LONGEST_READ = 2000
_UNREADABLE = (SyntaxError, ValueError, TypeError, MemoryError, RecursionError, OverflowError)
_FENCED = re.compile(r"```[\w+-]*[ \t]*\n(.*?)(?:```|\Z)", re.DOTALL)
_LEAD_IN = re.compile(r"^.*(?:==|->|=>|\b(?:is|be|returns?)\b:?|\b[Oo]utput:|\b[Aa]nswer:)\s*")
Item = TypeVar("Item")
Result = TypeVar("Result")
_DOCUMENTED = (ast.Module, ast.FunctionDef, ast.ClassDef)
_IN_A_ROW = 3  # triples per program and turn; induction shows some and holds some back


def write_input(statement: Statement, given: Input) -> str | None:
    """Writes it as a call, or as the text of standard input. Returns None if it cannot."""
    if statement.function is None:
        return _if_short(given[0])
    listed = _literal(list(given))
    return listed and f"{statement.function}({listed[1:-1]})"


def write_output(statement: Statement, value: Any) -> str | None:
    """Also returns None for no output at all, which a program that does nothing would give."""
    if statement.function is None:
        return _if_short(value.strip())
    return None if value is None else _literal(value)


def read_input(statement: Statement, text: str) -> Input | None:
    """Reads an answer as standard input, as a call, or else as bare arguments."""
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
    """Returns None if the answer holds no value."""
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
    """The text in the last answer tags, or else after the thinking, without its code fence."""
    answer = after_thinking(reply).rpartition("<answer>")[2].partition("</answer>")[0]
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
            tree = expression(text)
        has_ellipsis = any(getattr(node, "value", None) is ... for node in ast.walk(tree))
        return None if has_ellipsis else ast.literal_eval(tree)
    except _UNREADABLE:
        return None


def _literal(value: Any) -> str | None:
    """Returns None unless the value has a short literal that reads back as the same value."""
    try:
        text = _if_short(repr(value))
    except _UNREADABLE:  # an integer of thousands of digits
        return None
    if not text or _value(text) != value:
        return None
    tree = expression(text)
    for node in ast.walk(tree):
        if isinstance(node, ast.Set):  # a set's order differs from one process to the next
            node.elts.sort(key=ast.unparse)
    return ast.unparse(tree)


def _if_short(text: str) -> str | None:
    return text if text.strip() and len(text) <= _LONGEST_WRITTEN else None


def without_comments(program: str) -> str:
    """Drops comments and docstrings, whose examples would give a task's answer away."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = parse(program)
        for node in ast.walk(tree):
            if isinstance(node, _DOCUMENTED) and ast.get_docstring(node):
                node.body = node.body[1:] or [ast.Pass()]
        return ast.unparse(tree)
    except _UNREADABLE:
        return program


class Executor:
    """Runs programs in the sandbox, with the time limit and the worker count of `adapt`."""

    def __init__(self, config: Config) -> None:
        self._settings = config.adapt
        self.sandbox = Sandbox(config.sandbox)
        self._second_sandbox = Sandbox(config.sandbox, hash_seed=1)

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        with ThreadPoolExecutor(self._settings.max_workers) as pool:
            return list(pool.map(function, items))

    def run(
        self, statement: Statement, program: str, inputs: Sequence[Input], other_seed: bool = False
    ) -> list[Outcome]:
        """After one timeout, the remaining inputs count as timeouts without being run."""
        sandbox = self._second_sandbox if other_seed else self.sandbox
        seconds = self._settings.python_executor_timeout
        outcomes = list(run_program(sandbox, statement, program, inputs, seconds))
        return outcomes + outcomes[-1:] * (len(inputs) - len(outcomes))


@dataclass(frozen=True)
class Triple:
    input: str
    program: str
    output: str


class Candidates:
    """A problem's programs so far, and all that can be known of them without the hidden tests."""

    def __init__(self, statement: Statement, executor: Executor) -> None:
        self._statement, self._executor = statement, executor
        self._inputs: dict[str, Input] = {}  # by their text
        self._outputs: dict[str, dict[str, str | None]] = {}  # by program, then by input
        self._sampled: list[str] = []
        self._passed: dict[str, float] = {}  # each program's share of the prompt's examples
        self.add([], [case.input for case in statement.examples])

    def add(self, programs: Iterable[str | None], inputs: Iterable[Input] = ()) -> None:
        """When this returns, every program has been run on every input."""
        for given in inputs:
            if text := write_input(self._statement, given):
                self._inputs.setdefault(text, given)
        for program in filter(None, programs):
            self._sampled.append(program)
            self._outputs.setdefault(program, {})
        self._executor.map(self._run_new_inputs, self._outputs)

    def passes_examples(self, program: str) -> bool:
        return self._passed[program] == 1

    def visible_score(self, tries: Sequence[str | None]) -> float:
        """The mean share of the examples passed or, with no examples, the mean agreement."""
        measure = 0 if self._statement.examples else 1
        return statistics.fmean(self._rank(each)[measure] if each else 0.0 for each in tries)

    def best(self) -> str | None:
        """If several programs rank the same, the latest wins."""
        return max(dict.fromkeys(reversed(self._sampled)), key=self._rank, default=None)

    def triples(
        self, programs: Iterable[str | None], settings: AdaptSettings, rng: random.Random
    ) -> list[Triple]:
        """Takes distinct triples from each program in turn, starting with the best program."""
        distinct: dict[str, str] = {}
        for program in sorted(dict.fromkeys(filter(None, programs)), key=self._rank, reverse=True):
            distinct.setdefault(without_comments(program), program)
        queues: list[Iterator[Triple]] = []
        for program in distinct.values():
            outputs = self._outputs[program].items()
            own = [Triple(text, program, output) for text, output in outputs if output]
            rng.shuffle(own)
            queues.append(filter(self._repeats, own) if settings.validate_triples else iter(own))
        triples: list[Triple] = []
        while queues and len(triples) < settings.max_ipo_triples:
            queue = queues.pop(0)
            triples += (taken := list(itertools.islice(queue, _IN_A_ROW)))
            if len(taken) == _IN_A_ROW:
                queues.append(queue)
        return triples[: settings.max_ipo_triples]

    def _rank(self, program: str) -> tuple[float, float]:
        """The share of the examples that it passes, then its agreement with the other samples."""
        counts, own = Counter(self._sampled), self._outputs[program]
        votes = sum(
            counts[other]
            for text, output in own.items()
            for other, theirs in self._outputs.items()
            if output is not None and theirs[text] == output
        )
        return self._passed[program], votes / (len(self._sampled) * len(own) or 1)

    def _repeats(self, triple: Triple) -> bool:
        """A second run, alone and with another hash seed, exposes kept state and set order."""
        return self._run(triple.program, [triple.input], other_seed=True) == [triple.output]

    def _run_new_inputs(self, program: str) -> None:
        statement, known = self._statement, self._outputs[program]
        if program not in self._passed:
            cases = statement.examples
            outcomes = self._executor.run(statement, program, [case.input for case in cases])
            passed = sum(map(passes_example, [statement] * len(cases), cases, outcomes))
            self._passed[program] = passed / max(1, len(cases))
        if new := [text for text in self._inputs if text not in known]:
            known.update(zip(new, self._run(program, new), strict=True))

    def _run(self, program: str, texts: list[str], other_seed: bool = False) -> list[str | None]:
        statement, inputs = self._statement, [self._inputs[text] for text in texts]
        outcomes = self._executor.run(statement, program, inputs, other_seed)
        return [write_output(statement, o.value) if o.status == "ok" else None for o in outcomes]
