"""Loads the coding problems of a file or of a named benchmark, which is downloaded once."""

import dataclasses
import functools
import gzip
import http.client
import os
import re
import sys
import tempfile
import urllib.request
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from art_unsloth.coding.formats import TESTS, TEXTS, problem_from, read_json
from art_unsloth.coding.problems import CodingProblem, Suites
from art_unsloth.coding.statements import shown_in
from art_unsloth.config.schema import BenchmarkSettings
from art_unsloth.data.files import iter_rows
from art_unsloth.data.rows import Row
from art_unsloth.errors import InputError, UnreachableError, describe, excerpt

_BENCHMARK_COLUMNS = {"base_input", "private_test_cases"}
_MOST_KEPT = 2**16  # bytes of a line; a longer one's tests stay in the file until they are needed
_LONGEST_LINE = 2**30
_RELEASES = "https://github.com/evalplus/{}_release/releases/download/{}"
URLS = {
    "humaneval": _RELEASES.format("humanevalplus", "v0.1.10/HumanEvalPlus.jsonl.gz"),
    "mbpp": _RELEASES.format("mbppplus", "v0.2.0/MbppPlus.jsonl.gz"),
    # Only release 6, which is the likeliest to be new to a model. All six would take gigabytes.
    "livecodebench": "{hub}/datasets/livecodebench/code_generation_lite/resolve/main/test6.jsonl",
}
_DOWNLOAD_TIMEOUT = 30
_GZIP = b"\x1f\x8b"


def load_problems(settings: BenchmarkSettings) -> list[CodingProblem]:
    """Every problem of the file, or of the named benchmark."""
    if settings.data_path is None:
        path = _benchmark_file(settings.name or "humaneval")
    else:
        path = Path(settings.data_path)
    problems: dict[str, CodingProblem] = {}
    for where, problem in _streamed(path) if _is_benchmark(path) else _from_table(path):
        if problems.setdefault(problem.statement.id, problem) is not problem:
            cause = f"{where}: an earlier problem has the id {excerpt(problem.statement.id)} too."
            raise InputError(cause, "Give each problem an id of its own.")
    if not problems:
        fix = "Add at least one. A table needs a header row above it."
        raise InputError(f"{path} holds no problems.", fix)
    return list(problems.values())


def select_problems(
    problems: Sequence[CodingProblem], settings: BenchmarkSettings
) -> list[CodingProblem]:
    found = [re.fullmatch(r".+/([0-9]{1,18})", problem.statement.id) for problem in problems]
    numbers = [int(each[1]) for each in found if each] if all(found) else range(len(problems))
    chosen = [p for p, n in zip(problems, numbers, strict=True) if n >= settings.start_index]
    if not chosen:
        raise InputError(
            f"No problem is left from {settings.start_index} on: the {len(problems)} problems are "
            f"numbered {min(numbers, default=0)} to {max(numbers, default=0)}.",
            "Set a lower start index.",
            "benchmark.start_index",
        )
    return chosen[: settings.max_problems]


def has_hidden_tests(problem: CodingProblem) -> bool:
    """Whether any test has an input that the prompt does not show. It runs no program."""
    suites, is_shown = problem.read_suites(), shown_in(problem.statement)
    return not all(is_shown(case.input) for case in (*suites.base, *(suites.plus or ())))


def _from_table(path: Path) -> Iterator[tuple[str, CodingProblem]]:
    for place, row in enumerate(iter_rows(path, expected=(*TEXTS, *TESTS))):
        problem = problem_from(row, place)
        problem.read_suites()  # so that a faulty test is reported before a model loads
        yield row.where, problem


def _is_benchmark(path: Path) -> bool:
    """Benchmark files are streamed, because they are too large for the usual table reader."""
    try:
        if not path.is_file():
            return False
        with _opened(path) as file:
            first = read_json(file.readline(_LONGEST_LINE))
    except (InputError, ValueError, OSError):  # the table reader will say what is wrong
        return False
    return isinstance(first, dict) and bool(_BENCHMARK_COLUMNS & first.keys())


def _streamed(path: Path) -> Iterator[tuple[str, CodingProblem]]:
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
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP else file
    except (OSError, EOFError, zlib.error) as error:
        fix = "Check that it is still there, or download it again."
        raise InputError(f"{path} cannot be read: {error}.", fix) from error


def _benchmark_file(name: str) -> Path:
    hub = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
    url = URLS[name].replace("{hub}", hub.rstrip("/"))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache / "art-unsloth" / "problems" / "-".join([name, *url.split("/")[-2:]])
    if path.exists():
        return path
    try:
        content = _download(url, path.parent)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise UnreachableError(
            f"{name} cannot be downloaded ({describe(error)}).",
            f"Fetch {url} some other way, and pass the file with --problems.",
            "benchmark.name",
        ) from error
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (partial := Path(folder) / path.name).write_bytes(content)
            partial.replace(path)
    except OSError as error:
        raise InputError(
            f"{path.parent} cannot be written to: {error.strerror or error}.",
            "Set XDG_CACHE_HOME to another folder, or pass a file with --problems.",
            "benchmark.name",
        ) from error
    return path


def _download(url: str, folder: Path) -> bytes:
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        raise OSError("HF_HUB_OFFLINE is set")
    print(f"Downloading {url} to {folder}", file=sys.stderr)
    with urllib.request.urlopen(url, timeout=_DOWNLOAD_TIMEOUT) as response:
        content: bytes = response.read()  # this raises if the download is cut short
    if not content.startswith((_GZIP, b'{"')):  # a proxy's login page must not be cached
        raise ValueError("the server did not send a file of problems")
    return content
