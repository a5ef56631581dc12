import json
import time

import pytest

from art_unsloth.cli import main
from art_unsloth.config.schema import SandboxSettings
from art_unsloth.errors import InputError
from art_unsloth.rewards import rule_based
from art_unsloth.rewards.building import build_rewards
from art_unsloth.types import Rollout, Task
from tests.coding.rows import ASSERTED, CONTEST, METHOD, OWN, STUB, SUM


def scored(row, *replies, options=None, **sandbox):
    task = Task(row.get("prompt") or row["question_content"], info=row)
    source = {"use": "code", "options": options or {}}
    (reward,) = build_rewards([source], [task], 1, sandbox=SandboxSettings(**sandbox))
    return reward([Rollout.of(task, reply) for reply in replies])


@pytest.fixture
def run(tmp_path, capfd):
    def run(command, option, rows):
        (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        status = 0
        try:
            main([command, "--preset=smol-demo", "--set=rewards=[code]", f"{option}={path}"])
        except SystemExit as exit_:
            status = exit_.code
        return status, capfd.readouterr().out

    return run


def test_it_is_the_share_of_the_hidden_tests():
    bodies = ["a + b", "abs(a + b)", "3", "a + b"]
    scores = scored(OWN, *(f"def add(a, b): return {body}" for body in bodies), "Sorry.")
    assert scores == [1, 0.5, 0, 1, 0]
    assert scores[1].reason == "passed 1 of 2 hidden tests; on [-5, -6], it gave 11, not -11"
    assert scores[4].reason == "the reply holds no program"


def test_visible_tests_count_where_none_is_hidden():
    (score,) = scored({"prompt": "Add.\nassert add(1, 2) == 3"}, OWN["solution"])
    assert (score, score.reason) == (1, "passed 1 of 1 visible tests")


def test_the_benchmarks_rows():
    assert scored(CONTEST, SUM, "print(34)") == [1, 0.5]
    assert scored(STUB, "    return 2.0 * n + n**0.5") == [0.75]
    assert scored(STUB, "    return 2.0 * n + n**0.5", options={"plus": False}) == [1]


def test_any_name_does_only_if_the_prompt_gives_none():
    assert scored(METHOD, "def times(xs, k): return [k * x for x in xs]") == [1]
    assert scored(OWN, "def plus(a, b): return a + b") == [0]


def test_an_endless_loop_costs_the_limit_once():
    row = OWN | {"tests": [f"assert add({n}, 0) == {n}" for n in range(100)]}
    began = time.monotonic()
    (score,) = scored(row, "def add(a, b):\n    while a > 9: pass\n    return a", timeout=0.5)
    assert (score, time.monotonic() - began < 10) == (0.1, True)


def test_a_groups_programs_run_side_by_side(monkeypatch):
    monkeypatch.setattr(rule_based, "_workers", lambda: 6)
    reply = "import time\ndef add(a, b):\n    time.sleep(0.5)\n    return a + b + 0 * {}"
    began = time.monotonic()
    assert scored(OWN, *map(reply.format, range(6))) == [1] * 6
    assert time.monotonic() - began < 4  # one after another they sleep for 6 s


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": "Add.", "checks": "x"}, "needs tests.*'checks'"),
        (OWN | {"tests": "assert add(1, 2) >"}, "column 'tests'"),
    ],
)
def test_the_columns_are_checked_when_it_is_built(row, words):
    with pytest.raises(InputError, match=rf"rewards\.0.*{words}"):
        scored(row)


def test_the_score_command_gives_each_row_its_own_tests(run):
    rows = [OWN, OWN | {"tests": "assert add(1, 1) == 5"}]
    status, out = run("score", "--input", [row | {"completion": OWN["solution"]} for row in rows])
    assert (status, [json.loads(line)["total"] for line in out.splitlines()]) == (0, [1, 0])


def test_the_audit_tries_the_reference_and_the_cheats(run):
    contest = CONTEST | {"prompt": "Add, in a ```python block.", "solution": SUM}
    status, out = run("audit", "--train-file", [STUB, ASSERTED, OWN, contest])
    means = dict(line.rsplit(None, 2)[:2] for line in out.split("\n\n")[0].splitlines()[1:])
    paid = {probe.strip() for probe, mean in means.items() if float(mean)}
    assert (status, paid) == (0, {"a right answer", "a right answer with its working"})
    assert "exits early" in out


def test_the_audit_finds_tests_that_the_prompt_gives_away(run):
    status, out = run("audit", "--train-file", [OWN | {"tests": OWN["tests"][:1]}])
    assert (status, "hard-coded" in out.partition("Finding: code")[2]) == (1, True)
