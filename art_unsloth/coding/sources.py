"""The problems that the settings ask for."""

import dataclasses
import functools
import gzip
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from art_unsloth.coding.cells import read_json
from art_unsloth.coding.download import benchmark_file
from art_unsloth.coding.examples import shown_in
from art_unsloth.coding.formats import TESTS, TEXTS, problem_from
from art_unsloth.coding.problems import Problem, Suites
from art_unsloth.config.schema import BenchmarkSettings
from art_unsloth.data.files import iter_rows
from art_unsloth.data.rows import Row
from art_unsloth.errors import InputError, excerpt

_BENCHMARK_COLUMNS = {"base_input", "private_test_cases"}
_MOST_KEPT = 2**16  # bytes of a line; a longer one's tests stay in the file until they are needed
_LONGEST_LINE = 2**30


def load_problems(settings: BenchmarkSettings) -> list[Problem]:
    """Every problem of the file, or of the named benchmark."""
    if settings.data_path is None:
        path = benchmark_file(settings.name or "humaneval")
    else:
        path = Path(settings.data_path)
    problems: dict[str, Problem] = {}
    for where, problem in _streamed(path) if _is_benchmark(path) else _from_table(path):
        if problems.setdefault(problem.statement.id, problem) is not problem:
            cause = f"{where}: an earlier problem has the id {excerpt(problem.statement.id)} too."
            raise InputError(cause, "Give each an id of its own.")
    if not problems:
        fix = "Add at least one. A table needs a header row above it."
        raise InputError(f"{path} holds no problems.", fix)
    return list(problems.values())


def select_problems(problems: Sequence[Problem], settings: BenchmarkSettings) -> list[Problem]:
    found = [re.fullmatch(r".+/([0-9]{1,18})", problem.statement.id) for problem in problems]
    numbers = [int(each[1]) for each in found if each] if all(found) else range(len(problems))
    chosen = [p for p, n in zip(problems, numbers, strict=True) if n >= settings.start_index]
    if not chosen:
        raise InputError(
            f"No problem is left from {settings.start_index} on: the {len(problems)} problems are "
            f"numbered {min(numbers, default=0)} to {max(numbers, default=0)}.",
            "Lower it.",
            "benchmark.start_index",
        )
    return chosen[: settings.max_problems]


def has_hidden_tests(problem: Problem) -> bool:
    """Whether any test has an input that the prompt does not show. It runs no program."""
    suites, is_shown = problem.read_suites(), shown_in(problem.statement)
    return not all(is_shown(case.input) for case in (*suites.base, *(suites.plus or ())))


def _from_table(path: Path) -> Iterator[tuple[str, Problem]]:
    for place, row in enumerate(iter_rows(path, expected=(*TEXTS, *TESTS))):
        problem = problem_from(row, place)
        problem.read_suites()  # so that a faulty test is reported before a model loads
        yield row.where, problem


def _is_benchmark(path: Path) -> bool:
    """Their files and rows outgrow what the reader of tables takes, which holds a whole file."""
    try:
        if not path.is_file():
            return False
        with _opened(path) as file:
            first = read_json(file.readline(_LONGEST_LINE))
    except (InputError, ValueError, OSError):  # the reader of tables says what is wrong
        return False
    return isinstance(first, dict) and bool(_BENCHMARK_COLUMNS & first.keys())


def _streamed(path: Path) -> Iterator[tuple[str, Problem]]:
    with _opened(path) as file:
        place = 0
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), b""), 1):
            if line.isspace():
                continue
            where = f"{path.name}, line {number}"
            problem = problem_from(_row(line, where), place)
            if len(line) <= _MOST_KEPT:
                problem.read_suites()
            else:
                spot = (path.resolve(), file.tell() - len(line), where, place, problem.digest)
                problem = dataclasses.replace(
                    problem, read_suites=functools.partial(_read_again, *spot)
                )
            place += 1
            yield where, problem


def _read_again(path: Path, offset: int, where: str, place: int, digest: str) -> Suites:
    with _opened(path) as file:
        file.seek(offset)
        problem = problem_from(_row(file.readline(_LONGEST_LINE), where), place)
    if problem.digest != digest:
        raise InputError(f"{where} has changed since it was read.", "Run the command again.")
    return problem.read_suites()


def _row(line: bytes, where: str) -> Row:
    fix = "Keep each problem on one line, as a JSON object. A file cut short needs a new download."
    try:
        values = read_json(line)
    except ValueError as error:
        raise InputError(f"{where}: the row is not valid JSON ({error}).", fix) from None
    if not isinstance(values, dict):
        raise InputError(f"{where}: the row is not a JSON object.", fix)
    return Row(values, where)


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes] | gzip.GzipFile]:
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    except (OSError, EOFError, zlib.error) as error:
        fix = "Check that it is still there, or download it again."
        raise InputError(f"{path} cannot be read: {error}.", fix) from error
