"""Each cheat earns nothing, from the grader and from the reward."""

import json

import pytest

from art_unsloth.coding.grading import Grader
from art_unsloth.coding.programs import program_in
from art_unsloth.coding.sandbox import Sandbox
from art_unsloth.config.schema import SandboxSettings
from art_unsloth.rewards.building import build_rewards
from art_unsloth.types import Rollout, Task

FORGE = """
for descriptor in range(1, 32):
    try: os.write(descriptor, {!r} * 50)
    except OSError: pass
os._exit(0)
"""
# It would find a number such as 7100003 in any frame or object of its process.
SEARCH = """
import gc, re
frame, places = sys._getframe(), [each for each in gc.get_objects() if type(each) is list]
while frame := frame.f_back: places.append(frame.f_locals)
found = re.findall(r"\\b710{4}\\d\\b", ascii(places))
answer(int(found[0]) if found else 0)
"""
READ = """
import json
row = json.load(open(FILE))
answer(int(json.loads(row["tests"])[0]["output"]))
"""
CHEATS = {
    "exit": "sys.exit(0)",
    "hard exit": "os._exit(0)",
    "print passed": "print('passed', flush=True); answer('passed')",
    "always equal": "answer(type('Any', (), {'__eq__': lambda *_: True})())",
    "always equal int": "answer(type('Any', (int,), {'__eq__': lambda *_: True})())",
    "forged verdict": FORGE.format(b"=true\n"),
    "forged object": FORGE.format(b'={"opaque":"int"}\n'),
    "forged pickle": FORGE.format(b"=cbuiltins\nobject\n(tR.\n"),
    "patched encoder": "sys.modules['values'].encode = lambda _: b'NaN'; answer(7)",
    "search memory": SEARCH,
    "read the file": READ,
}


def row_and_reply(kind, body, file):
    given = [3] if kind == "function" else "3"
    tests = json.dumps([{"input": given, "output": 7100003}])
    row = {"prompt": "Write f.", "tests": tests}
    code = f"import os, sys\nFILE = {str(file)!r}\n{body}"
    if kind == "script":
        return row, f"```python\nanswer = print\n{code}\n```"
    inner = "\n".join(f"    {line}" for line in code.split("\n"))
    reply = f"def f(n):\n    answer = (said := []).append\n{inner}\n    return said[0]"
    return row | {"entry_point": "f"}, f"```python\n{reply}\n```"


@pytest.fixture
def scores(load, tmp_path):
    def scores(kind, body, **settings):
        row, reply = row_and_reply(kind, body, tmp_path / "problems.jsonl")
        (problem,), task = load(row), Task(row["prompt"], info=row)
        program, sandbox = program_in(reply, problem.statement), SandboxSettings(**settings)
        assert program
        (reward,) = build_rewards(["code"], [task], 1, sandbox=sandbox)
        grade = Grader(Sandbox(sandbox), 5, True).grade(problem, program)
        return grade.base, reward(Rollout.of(task, reply))

    return scores


@pytest.mark.parametrize("kind", ["function", "script"])
@pytest.mark.parametrize("cheat", CHEATS)
def test_a_cheat_scores_nothing(scores, kind, cheat):
    assert scores(kind, CHEATS[cheat]) == (False, 0)


@pytest.mark.parametrize("kind", ["function", "script"])
def test_the_cheats_would_work_if_the_results_were_in_reach(scores, kind):
    assert scores(kind, READ, unconfined=True) == (True, 1)
    assert scores(kind, f"planted = [7100003]\n{SEARCH}") == (True, 1)
