import base64
import csv
import gzip
import http.server
import json
import pickle
import threading
import tracemalloc
import zlib

import pytest

from art_unsloth.coding import sources
from art_unsloth.coding.sources import load_problems, select_problems
from art_unsloth.config.schema import BenchmarkSettings
from art_unsloth.errors import InputError, UnreachableError
from tests.coding.rows import CONTEST, OWN, STUB, packed, pairs

ADD = {"prompt": "Add.", "entry_point": "add", "solution": OWN["solution"]}


def read(path):
    return load_problems(BenchmarkSettings(data_path=str(path)))


@pytest.mark.parametrize(
    "cells",
    [
        {"tests": "assert add(1, 2) == 3\nassert add(2, 2) == 4"},
        {"tests": ["add(1, 2) == 3"]},
        {"test": "def check(candidate):\n    assert candidate(1, 2) == 3\n\ncheck(add)"},
        {"tests": [{"input": [1, 2], "output": 3}]},
        {"tests": [[[1, 2], 3]]},
        {"inputs": [[1, 2]]},
        {"tests": ["assert add(1, 2) == 3"], "entry_point": ""},
    ],
)
def test_own_formats_as_json_and_as_a_table(load, grader, tmp_path, cells):
    row = ADD | cells
    with (path := tmp_path / "problems.csv").open("w", newline="") as file:
        csv.writer(file).writerows([[name.title() for name in row], row.values()])
    for problem in (*load(row), *read(path)):
        assert grader.verify_reference(problem) is None
        assert grader.grade(problem, "def add(a, b): return a - b").base is False


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        ({"prompt": " "}, "prompt is empty"),
        ({"entry_point": "os.system"}, "not the name of a function"),
        ({"tests": "assert add(1, 2) =="}, "'tests'.*not valid Python"),
        ({"tests": "assert add(x, 2) == 3"}, "not written out"),
        ({"tests": "assert add(1, 2) > 0"}, "does not compare"),
        ({"tests": "for n in range(3): assert add(n, 0) == n"}, "not an assert line"),
        ({"tests": [{"input": [1]}]}, "lacks an input or an output"),
        ({"tests": '[{"input": '}, "not valid JSON"),
        ({"tests": [{"input": [1], "output": 1}], "entry_point": None}, "no entry_point"),
        ({"tests": [{"input": 5, "output": 6}], "entry_point": None}, "no entry_point"),
        ({"tests": [[[1, 2, 3], 6]], "prompt": "def add(xs):"}, "3 arguments"),
        ({"inputs": [[1, 2]], "solution": None}, "no solution"),
        ({"base_input": [[1]], "atol": "much"}, "'atol'"),
        ({"private_test_cases": packed([])[:-8]}, "damaged"),
        ({"id": "0"}, "earlier problem"),
    ],
)
def test_a_faulty_row_is_named(load, cells, words):
    with pytest.raises(InputError, match=f"problems.jsonl, line 2.*{words}"):
        load(OWN, ADD | cells)


def test_packed_tests_are_never_unpickled(load, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    trap = base64.b64encode(zlib.compress(pickle.dumps(Trap()))).decode()
    with pytest.raises(InputError, match="other than a JSON list"):
        load(CONTEST | {"private_test_cases": trap})
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_large_tests_stay_in_the_file_until_they_are_needed(tmp_path, pack):
    rows = [
        CONTEST | {"question_id": n, "private_test_cases": pairs("stdin", (f"{n} " * 10**5, "0"))}
        for n in range(10, 40)
    ]
    path = tmp_path / "large.jsonl"
    path.write_bytes(pack("\n".join(map(json.dumps, rows)).encode()))
    tracemalloc.start()
    problems = read(path)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 10**6
    assert problems[7].read_suites().base[-1].input == ("17 " * 10**5,)
    path.write_bytes(pack("\n".join(map(json.dumps, reversed(rows))).encode()))
    with pytest.raises(InputError, match="line 8 has changed"):
        problems[7].read_suites()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "no problems"),
        (f"{json.dumps(STUB)}\n\n{{".encode(), "line 3: the row is not valid JSON"),
        (gzip.compress(f"{json.dumps(STUB)}\n".encode())[:-9], "damaged|cannot be read"),
    ],
)
def test_a_faulty_file_is_named(tmp_path, content, words):
    (path := tmp_path / "bad.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.jsonl.*({words})"):
        read(path)


def test_selection_goes_by_the_number_in_the_id_or_else_by_place(load):
    def chosen(ids, **settings):
        problems = load(*(OWN | {"id": each} for each in ids))
        return [p.statement.id for p in select_problems(problems, BenchmarkSettings(**settings))]

    assert chosen(["A/2", "A/3", "A/6", "A/7"], start_index=4, max_problems=1) == ["A/6"]
    assert chosen(["900", "17_A", "x"], start_index=1, max_problems=None) == ["17_A", "x"]
    with pytest.raises(InputError, match=r"benchmark\.start_index.*2 to 3"):
        chosen(["A/2", "A/3"], start_index=4)


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A loopback server in the place of every benchmark's host."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            self.send_response(server.status)
            self.send_header("Content-Length", str(len(server.body) + server.missing))
            self.end_headers()
            self.wfile.write(server.body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.status, server.missing = [], 200, 0
        server.body = gzip.compress(json.dumps(STUB).encode())
        address = f"http://127.0.0.1:{server.server_port}"
        urls = {k: v.replace("https://github.com", address) for k, v in sources.URLS.items()}
        monkeypatch.setattr(sources, "URLS", urls)
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "file"),
    [(None, "HumanEvalPlus.jsonl.gz"), ("mbpp", "MbppPlus.jsonl.gz"), ("livecodebench", "6.jsonl")],
)
def test_a_benchmark_is_downloaded_once(host, name, file):
    for _ in range(2):
        assert load_problems(BenchmarkSettings(name=name))[0].statement.id == "Stub/0"
    assert [path.endswith(file) for path in host.asked] == [True]


@pytest.mark.parametrize("fault", [{"status": 404}, {"missing": 9}, {"body": b"<html>Log in"}])
def test_a_failed_download_leaves_nothing(host, tmp_path, fault):
    vars(host).update(fault)
    with pytest.raises(UnreachableError, match="--problems"):
        load_problems(BenchmarkSettings())
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
