"""What may go wrong during a night's run costs an episode, or else stops the run and says why."""

import asyncio
import itertools
import json
import re
import signal
import sqlite3
import subprocess
import sys
import time

import pytest

import art_unsloth as au
from art_unsloth.backends.portable.sampler import TreeSampler
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.types import Sample
from tests.judge_server import JudgeServer, Raw
from tests.runs_on_disk import letters, read_rows, short_run, step_rows
from tests.scripted import call

QUIET = {"health__audit": False, "eval__retention": False, "eval__size": 0}


@pytest.fixture
def train(tiny_qwen, tmp_path):
    def run(steps=3, rewards=(letters,), env=None, tasks=None, **changes):
        config = short_run(tiny_qwen, **{"grpo__max_steps": steps, **QUIET, **changes})
        rewards, folder = list(rewards), tmp_path / "run"
        return au.train(config, rewards=rewards, env=env, tasks=tasks, output_dir=folder)

    return run


def rollouts(folder):
    return read_rows(folder / "rollouts.jsonl")


def alarms(folder):
    return {row["name"]: row for row in read_rows(folder / "alarms.jsonl")}


def faulty(where, fault, is_due):
    """An environment and a reward, of which the call `where` meets the fault when it is due."""
    counts = itertools.count(1)

    def meet(name):
        return fault() if name == where and is_due(next(counts)) else None

    class Flaky(au.Env):
        def reset(self, task):
            self.is_open = True
            return meet("reset") or task.prompt

        def step(self, reply):
            return meet("step") or au.Step(done=True)

        def close(self):
            return hasattr(self, "is_open") and meet("close")

    @au.reward
    def main(rollout):
        return meet("reward") or letters(rollout)

    return {"env": Flaky, "rewards": [main]}


def sleep_for_ever():
    time.sleep(10**6)


async def wait_for_ever():
    await asyncio.Event().wait()


def break_down():
    raise ConnectionError("reset by peer")


@pytest.mark.parametrize(
    ("where", "hang", "serial"),
    [
        ("reward", sleep_for_ever, False),
        ("step", sleep_for_ever, False),
        ("step", sleep_for_ever, True),
        ("reward", wait_for_ever, False),
    ],
)
def test_a_call_that_never_returns_costs_one_episode(train, where, hang, serial):
    result = train(**faulty(where, hang, lambda n: n == 5), env__timeout=2, env__serial=serial)
    [lost] = [row for row in rollouts(result.folder) if "error" in row]
    assert (
        f"2 seconds (test_long_runs.py, line {hang.__code__.co_firstlineno + 1})" in lost["error"]
    )
    assert (set(lost["scores"].values()), lost["advantage"]) == ({None}, pytest.approx(0))


def run_away():
    re.match(r"(a+)+$", "a" * 60 + "b")


def query_for_ever():
    sqlite3.connect(":memory:").execute(f"with recursive c(x) as ({ENDLESS}) select max(x) from c")


ENDLESS = "select 1 union all select x + 1 from c"


@pytest.mark.parametrize("hang", [run_away, query_for_ever])
@pytest.mark.parametrize(("where", "serial"), [("reward", False), ("step", True)])
def test_a_runaway_regular_expression_or_query_costs_one_episode(train, where, serial, hang):
    parts = faulty(where, hang, lambda n: n == 13)
    parts["env"] = parts["env"] if serial else None
    result = train(**parts, env__timeout=2, env__serial=serial)
    [lost] = [row for row in rollouts(result.folder) if "error" in row]
    assert f"test_long_runs.py, line {hang.__code__.co_firstlineno + 1}" in lost["error"]


@pytest.mark.slow
def test_one_that_freezes_another_thread_ends_the_process_and_is_named(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import re\ndef frozen(completions, **_):\n    re.match('(a+)+$', 'a' * 60 + 'b')\n"
    )
    program = (
        "import sys, runpy; from art_unsloth.user_code.calling import Caller\n"
        "from art_unsloth.threads import Worker; caller = Caller(timeout=1)\n"
        "frozen = runpy.run_path(sys.argv[1])['frozen']\n"
        "caller.run(lambda: caller.call('frozen', lambda: frozen([]), Worker(), 0))"
    )
    command = [sys.executable, "-c", program, tmp_path / "mine.py"]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert ended.returncode == -signal.SIGVTALRM
    assert 'mine.py", line 3 in frozen' in ended.stderr


DEAF = """import asyncio, sys, time
from art_unsloth.threads import Worker
from art_unsloth.user_code.calling import Caller
def plain():
    while True:
        try: time.sleep(100)
        except: pass
async def awaiting():
    while True:
        try: await asyncio.sleep(100)
        except: pass
caller = Caller(timeout=0.5, is_serial=True)
caller.run(lambda: caller.call("deaf", globals()[sys.argv[1]], Worker(), 0))
"""


@pytest.mark.slow
def test_a_call_that_swallows_its_time_limit_ends_the_process_and_is_named(tmp_path):
    (script := tmp_path / "mine.py").write_text(DEAF)
    started = {
        line: subprocess.Popen([sys.executable, script, name], stderr=subprocess.PIPE, text=True)
        for name, line in [("plain", 6), ("awaiting", 10)]
    }
    for line, process in started.items():
        assert f"(mine.py, line {line}) has passed" in process.communicate(timeout=120)[1]
        assert process.returncode == 1


def test_async_code_that_blocks_all_other_code_stops_the_run_and_is_named(train):
    async def block():
        sleep_for_ever()

    with pytest.raises(au.RunError, match=r"blocked all episodes .*test_long_runs.py, line"):
        train(**faulty("step", block, lambda n: n == 5), env__timeout=1)


@pytest.mark.parametrize("where", ["reset", "step", "close", "reward"])
def test_a_rare_exception_is_counted_and_the_run_goes_on(train, where):
    result = train(steps=5, **faulty(where, break_down, lambda n: n == 30))
    assert result.summary["failed_episodes"] == 1
    errors = [row["error"] for row in rollouts(result.folder) if "error" in row]
    assert len(errors) == (where != "close")  # which comes after the scores
    assert "reset by peer (test_long_runs.py" in (result.folder / "run.log").read_text()


def time_out_as_libraries_do():
    raise type("FunctionTimedOut", (BaseException,), {})


async def await_a_cancelled_task():
    (task := asyncio.create_task(asyncio.sleep(9))).cancel()
    await task


@pytest.mark.parametrize("fault", [time_out_as_libraries_do, await_a_cancelled_task])
def test_so_is_one_that_is_no_exception(train, fault):
    rewards = faulty("reward", fault, lambda n: n in (13, 21))["rewards"]
    assert train(rewards=rewards).summary["failed_episodes"] == 2


def test_one_in_an_evaluation_is_named(train):
    result = train(1, **faulty("reward", break_down, lambda n: n == 2), eval__size=4)
    assert re.search("1 of the 4 held-out .* by peer", (result.folder / "run.log").read_text())


def test_one_while_the_run_reads_the_openings_is_tried_again(train):
    result = train(1, **faulty("reset", break_down, lambda n: n == 3))
    assert result.summary["steps"] == 1


def test_a_reward_that_always_fails_on_one_of_two_groups_stops_the_run(train):
    def picky(prompts, **_):
        return [{"good": 1.0}[prompt[-1]["content"]] for prompt in prompts]

    with pytest.raises(au.InputError, match="KeyError"):
        train(steps=8, rewards=[picky], tasks=["good", "bad"])


def test_episodes_that_steadily_end_in_an_error_raise_an_alarm(train):
    errors = itertools.cycle(["server is down", None, None])

    class Shaky(au.Env):
        def step(self, reply):
            return au.Step(error=next(errors), done=True)

    assert alarms(train(steps=5, env=Shaky).folder)["episodes_fail"]["step"] == 5


@pytest.mark.parametrize(
    ("is_due", "steps_taken"),
    [(lambda n: n % 2, 0), (lambda n: n > 8, 1), (lambda n: n > 8 and n % 4 == 0, 3)],
    ids=["from the first calls", "on every call", "steadily"],
)
def test_an_early_or_steady_exception_stops_the_run_with_its_traceback(
    train, tmp_path, is_due, steps_taken
):
    with pytest.raises(au.InputError, match="reset by peer"):
        train(steps=6, **faulty("reward", break_down, is_due))
    assert "in break_down" in (tmp_path / "run" / "run.log").read_text()
    assert len([*(tmp_path / "run").glob(f"checkpoints/*-{steps_taken}")]) == bool(steps_taken)


RUBRIC = [{"use": "rubric", "options": {"criteria": "Be brief."}}]


@pytest.mark.parametrize("status", [429, 500])
def test_a_busy_judge_is_waited_for(train, status):
    calls, busy = itertools.count(), Raw(status, headers={"retry-after-ms": "1"})

    def answer(_material):
        return busy if 8 <= next(calls) < 8 + 8 * 4 + 2 * 4 else {"score": 0.5}

    with JudgeServer(answer) as judge:
        result = train(rewards=RUBRIC, **judge.settings)
    assert {row["scores"]["rubric"] for row in rollouts(result.folder)} == {0.5}
    assert "Waiting up to 300 s for the judge" in (result.folder / "run.log").read_text()


def test_a_judge_that_stays_busy_stops_the_run_once_it_is_saved(train, tmp_path):
    calls, busy = itertools.count(), Raw(503, headers={"retry-after-ms": "1"})
    with JudgeServer(lambda _: busy if next(calls) >= 8 else {"score": 0.5}) as judge:
        began = time.monotonic()
        with pytest.raises(au.RunError, match="The judge has failed"):
            train(rewards=RUBRIC, judge__max_wait=2, **judge.settings)
    assert time.monotonic() - began > 2
    assert (tmp_path / "run" / "checkpoints" / "checkpoint-1").is_dir()


def test_a_judge_that_hangs_in_an_evaluation_gets_only_a_few_requests(train):
    limits = {"judge__timeout": 0.2, "judge__max_retries": 0, "eval__size": 64}
    with JudgeServer(lambda _: Raw(delay=2)) as judge, pytest.raises(au.RunError, match="judge"):
        train(rewards=RUBRIC, data__max_samples=400, **limits, **judge.settings)
    assert 10 <= len(judge.requests) <= 10 + 8  # the limit, and those that were in flight


SIDE = au.reward(lambda rollout: letters(rollout), name="side", weight=0.1)


class PaysNothing(au.Env):
    def step(self, reply):
        return au.Step(done=True)


@pytest.mark.parametrize("env", [None, PaysNothing])
def test_side_rewards_alone_do_not_train_once_the_main_one_stops_scoring(train, tmp_path, env):
    main = au.reward(lambda r: None if r.step >= 2 else letters(r), name="main")
    with pytest.raises(au.RunError, match="main, has stopped giving scores"):
        train(steps=20, rewards=[SIDE, main], env=env)
    folder = tmp_path / "run"
    assert "unscored/main" in alarms(folder)
    assert [row["grad_norm"] > 0 for row in step_rows(folder)] == [True] * 2 + [False] * 5
    with pytest.raises(au.RunError, match="has stopped giving scores"):  # it is still remembered
        au.train(resume=folder, rewards=[SIDE, main], env=env)


def test_nor_do_they_if_the_main_one_still_knows_its_earlier_verdicts(train, tmp_path):
    known = {}

    @au.reward
    def main(rollout):
        key = rollout.task.question, rollout.text
        return known.setdefault(key, letters(rollout)) if rollout.step < 4 else known.get(key)

    with pytest.raises(au.RunError, match="main, has stopped giving scores"):
        train(steps=20, rewards=[SIDE, main])
    assert [row["grad_norm"] for row in step_rows(tmp_path / "run")][6:] == [0] * 5
    with pytest.raises(au.RunError, match="has stopped giving scores"):
        au.train(resume=tmp_path / "run", rewards=[SIDE, main])
    assert not any(row["grad_norm"] for row in step_rows(tmp_path / "run")[6:])


def test_tasks_to_which_the_main_reward_does_not_apply_still_train(train):
    tasks = [au.Task(f"Say {n}.", info={"is_graded": n % 3 == 0}) for n in range(12)]
    main = au.reward(lambda r: letters(r) if r.task.info["is_graded"] else None, name="main")
    result = train(steps=6, rewards=[main, SIDE], tasks=tasks)
    others = [row for row in rollouts(result.folder) if not row["info"]["is_graded"]]
    assert not result.summary["alarms"].count("unscored/main")
    assert all("error" not in row for row in others)
    assert all(row["grad_norm"] > 0 for row in step_rows(result.folder))


def test_a_tool_that_always_raises_teaches_nothing(tiny_qwen, tmp_path, monkeypatch):
    def lookup():
        raise ConnectionError(f"the database is gone, at {time.monotonic()}")

    def calling(self, requests, sampling, sample=TreeSampler.sample):
        if requests[0].max_tokens != 200:  # the sampler is being checked
            return sample(self, requests, sampling)
        return [Sample(ids, [0.0] * len(ids), "stop") for _ in requests]

    talk = [{"role": "user", "content": "?"}, {"role": "assistant", "content": call("lookup")}]
    ids = ChatFormat.load(str(tiny_qwen)).transcripts(talk)[0].completion_ids
    monkeypatch.setattr(TreeSampler, "sample", calling)
    lengths = {"grpo__max_completion_length": 200, "env__max_turns": 1}
    places = itertools.cycle([0.0, 1.0, 1.0])
    result = au.train(
        short_run(tiny_qwen, grpo__max_steps=2, **QUIET, **lengths),
        tasks=["?"],
        tools=[lookup],
        rewards=[
            au.reward(lambda _: 0, name="main"),
            au.reward(lambda _: next(places), weight=0.1),
        ],
        output_dir=tmp_path / "run",
    )
    assert "the database is gone" in alarms(result.folder)["tool_fails/lookup"]["cause"]
    assert [row["grad_norm"] for row in step_rows(result.folder)] == [0, 0]


def test_episodes_that_all_end_in_an_error_are_not_called_too_hard(train, tmp_path):
    class Down(au.Env):
        def step(self, reply):
            return au.Step(error="server is down")

    with pytest.raises(au.RunError, match="for 5 steps: server is down"):
        train(steps=30, env=Down)
    assert set(alarms(tmp_path / "run")) == {"episodes_fail", "nothing_scored"}


def test_the_summarys_seconds_are_those_of_the_whole_run(train, tiny_qwen):
    folder = train(steps=1).folder
    record = json.loads((folder / "run.json").read_text())
    assert record["seconds"] > 0
    (folder / "run.json").write_text(json.dumps(record | {"seconds": 5000}))
    config = short_run(tiny_qwen, grpo__max_steps=2, **QUIET)
    assert 5000 < au.train(config, rewards=[letters], resume=folder).summary["seconds"] < 5600
