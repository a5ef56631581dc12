"""Each limit, on files, servers and processes that the tests set up themselves."""

import collections
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import art_unsloth as au
from art_unsloth.coding import sandbox as sandbox_module
from art_unsloth.coding.sandbox import Sandbox, values
from art_unsloth.config.schema import SandboxSettings
from art_unsloth.rollout.tool_calls import TAGGED
from art_unsloth.types import ToolCall
from tests.scripted import play_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sandbox needs Linux")

ATOMS = (
    st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.floats(allow_nan=False)
)
VALUES = st.recursive(
    ATOMS | st.frozensets(ATOMS) | st.sets(ATOMS),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(ATOMS, inner),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def sandbox():
    return Sandbox(SandboxSettings(memory_mib=256, output_mib=8))


@pytest.fixture(scope="module")
def unconfined():
    return Sandbox(SandboxSettings(unconfined=True))


def returned(sandbox, body, *arguments, **options):
    (outcome,) = sandbox.call(
        f"import os, sys\ndef f(*a):\n    {body}", "f", [arguments], **options
    )
    return outcome


@given(VALUES)
def test_values_come_back_as_they_went(sandbox, value):
    back = returned(sandbox, "return a[0]", value).value
    assert (back, type(back)) == (value, type(value))


@given(
    st.lists(
        st.sampled_from(['{"int":', '{"set":', '{"dict":', '{"x":', "[", "]", "}", '"f"', "1", ","])
    )
)
def test_any_line_gives_a_value_or_a_value_error(pieces):
    try:
        value = values.decode("".join(pieces).encode())
    except ValueError:
        return
    assert values.decode(values.encode(value)) == value


def test_large_results_and_the_standard_library(sandbox):
    assert returned(sandbox, "return a[0] * 7, 'x' * 5_000_000", 10**9000).value == (
        7 * 10**9000,
        "x" * 5_000_000,
    )
    body = "import collections, decimal, hashlib, statistics; return collections.Counter('aab')"
    assert returned(sandbox, body).value == collections.Counter("aab")


def test_a_script_reads_its_input_and_may_use_threads_and_its_scratch_folder(sandbox):
    code = (
        "import threading\n"
        "def main():\n"
        "    with open('note', 'w') as f: f.write(open(0).read().upper())\n"
        "    print(open('note').read())\n"
        "threading.Thread(target=main).start()"
    )
    assert sandbox.run(code, stdin="é") == sandbox_module.Outcome("ok", "É\n")
    assert sandbox.run("open('note')").status == "error"


REFUSED = [
    "open(a[0]).read()",
    "open(a[0], 'a').write('x')",
    "open(a[0] + '.new', 'w')",
    "os.listdir(os.path.dirname(a[0]))",
    "os.open(a[0], os.O_RDONLY | os.O_TRUNC)",
    "os.truncate(a[0], 0)",
    "os.chmod(a[0], 0o600)",
    "os.link(a[0], 'link')",
    "os.remove(a[0])",
    "import socket; socket.create_connection(('127.0.0.1', a[1]))",
    "os.fork() or os._exit(0)",
    "import subprocess; subprocess.run(['/bin/true'])",
    "os.kill(a[2], 0)",
    "open(f'/proc/{a[2]}/environ').read()",
]


@pytest.mark.parametrize("body", REFUSED)
def test_what_works_unconfined_is_refused(sandbox, unconfined, tmp_path, body):
    (file := tmp_path / "secret").write_text("secret")
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander,
    ):
        arguments = (str(file), server.getsockname()[1], bystander.pid)
        assert "PermissionError" in returned(sandbox, body, *arguments).error
        assert [path.read_text() for path in tmp_path.iterdir()] == ["secret"]
        assert returned(unconfined, body, *arguments).status == "ok"


def test_the_environment_stays_outside(monkeypatch):
    monkeypatch.setenv("A_SECRET", "1")
    assert "A_SECRET" not in returned(Sandbox(), "return list(os.environ)").value


LIMITS = [
    ("while True: pass", "timeout", "time"),
    ("import time; time.sleep(60)", "timeout", "time"),
    ("return len(bytearray(2**29))", "error", "MemoryError"),
    ("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "error", "Error"),
    ("return 'x' * 2**24", "too much output", "8 MiB"),
    ("open('big', 'wb').write(bytes(2**24))", "error", "too large"),
    ("sys.exit(0)", "error", "SystemExit"),
    ("print('passed', flush=True); os._exit(0)", "error", "without an answer"),
]


@pytest.mark.parametrize(("body", "status", "words"), LIMITS)
def test_a_limit_or_an_early_exit_costs_one_input(sandbox, body, status, words):
    code = f"import os, sys\ndef f(bad):\n    if not bad: return 1\n    {body}"
    first, second, third = sandbox.call(code, "f", [[False], [True], [False]], seconds=1.5)
    assert (second.status, words in second.error) == (status, True)
    assert (first.value, third.value) == (1, 1)


@pytest.mark.parametrize(
    "code",
    [
        "print(1); exit(); print(2)",
        "import atexit; atexit.register(print, 1)",
        "import sys; print(1); sys.stdout.close()",
        "import sys; one = 1; print(sys.modules[__name__].one)",
    ],
)
def test_a_script_ends_as_it_would_outside(sandbox, code):
    outcome = sandbox.run(code)
    assert (outcome.status, outcome.value) == ("ok", "1\n")


def test_a_function_may_use_a_dataclass_that_names_itself(sandbox):
    code = "import dataclasses\n@dataclasses.dataclass\nclass N:\n    n: 'N' = 1\nf = lambda: N().n"
    assert [outcome.value for outcome in sandbox.call(code, "f", [[]])] == [1]


def test_a_set_has_the_same_order_in_every_sandbox():
    first, second = (returned(Sandbox(), "return list(set('abcdefghijklm'))") for _ in range(2))
    assert (first.status, first.value) == ("ok", second.value)


def test_a_scratch_folder_is_removed_even_if_its_program_locked_it(sandbox):
    scratch = returned(sandbox, "os.mkdir('shut', 0); return os.getcwd()").value
    assert not Path(scratch).exists()


def test_all_of_it_holds_for_an_unprivileged_user():
    command = [sys.executable, "-m", "tests.sandbox.unprivileged"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert re.fullmatch(r"all held for user [1-9]\d*\n", done.stdout), done.stderr


@pytest.mark.parametrize("base", ["object", "int", "str", "list"])
def test_an_object_that_equals_everything_equals_nothing_outside(sandbox, base):
    body = f"return type('Any', ({base},), {{'__eq__': lambda *_: True}})()"
    assert returned(sandbox, body).value not in (42, "42", [42])


def test_it_refuses_where_it_cannot_confine(monkeypatch):
    monkeypatch.setattr(
        sandbox_module, "_seccomp_filter", lambda: bytes(8)
    )  # the kernel rejects this
    with pytest.raises(au.InputError, match=r"sandbox\.unconfined.*seccomp"):
        Sandbox()


def test_the_python_tool(tiny_qwen):
    codes = ["print(6 * 7)", "x = 1", "1 / 0", "while True: pass"]
    replies = [TAGGED.write(ToolCall("python", {"code": code})) for code in codes]
    (rollout,), _ = play_script(tiny_qwen, [*replies, "."], tools=["python"], sandbox__timeout=1)
    worked, silent, failed, endless = (m["content"] for m in rollout.completion[1::2])
    assert (worked, rollout.tool_errors) == ("42", ["exception"] * 2)
    assert ("print()" in silent, "ZeroDivision" in failed, "out of time" in endless) == (True,) * 3
