"""Episodes overlap, and code that is unsafe in threads gives the right result all the same.

A barrier only opens if all its callers wait at once, so no test here depends on a clock.
"""

import asyncio
import functools
import random
import signal
import sqlite3
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

import art_unsloth as au
from art_unsloth.envs.building import build_env
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.episodes import EpisodeConfig, play
from art_unsloth.threads import Worker, together
from art_unsloth.types import Sample, Sampling, StreamingSampler
from art_unsloth.user_code.calling import Caller
from tests.scripted import call

PATIENCE = 30


class Parrot:
    """Always says "4", and notes which episodes were in each batch."""

    def __init__(self, chat):
        self.ids, self.batches = chat.transcripts(TALK)[0].completion_ids, []

    def sample(self, requests, _sampling):
        self.batches.append([request.episode for request in requests])
        return [Sample(self.ids, [0.0] * len(self.ids), "stop") for _ in requests]


TALK = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "4"}]


@pytest.fixture(scope="module")
def played(tiny_qwen):
    chat = ChatFormat.load(str(tiny_qwen))

    def run(env="single_turn", rewards=(), sampler=Parrot, seed=0, **settings):
        spec = build_env(au.load_config({"env": settings}), env, [])
        tasks, sampler = [au.Task("2 + 2?", "4", seed=n) for n in (5, 6)], sampler(chat)
        config = EpisodeConfig(chat, spec, rewards, 500, 3000)
        return play(tasks, 4, config, sampler, Sampling(), seed), sampler.batches

    return run


def scores(groups, name):
    return [[rollout.scores[name] for rollout in group] for group in groups]


@pytest.mark.parametrize("is_async", [False, True])
def test_every_method_of_an_environment_and_every_reward_overlaps(played, is_async):
    barrier, met = threading.Barrier(8, timeout=PATIENCE), []
    all_there = asyncio.Barrier(8)

    def meeting(name, result):
        async def awaited():
            await asyncio.wait_for(all_there.wait(), PATIENCE)
            met.append(name)
            return result

        if is_async:
            return awaited()
        barrier.wait()
        met.append(name)
        return result

    class Slow(au.Env):
        def reset(self, task):
            self.is_open = True
            return meeting("reset", "Go.")

        def step(self, reply):
            return meeting("step", au.Step(done=True))

        def get_reward(self):
            return meeting("get_reward", 1.0)

        def close(self):
            return hasattr(self, "is_open") and meeting("close", None)

    groups, _ = played(Slow, [au.reward(lambda _: meeting("reward", 1.0), name="slow")])
    assert scores(groups, "slow") == [[1.0] * 4] * 2
    assert met == [x for x in ("reset", "step", "get_reward", "reward", "close") for _ in range(8)]


def test_one_slow_call_holds_up_neither_other_turns_nor_another_groups_score(played):
    scored, is_first = threading.Event(), iter([True])

    class Stuck(au.Env):
        max_turns = 3

        def reset(self, task):
            self.seed = task.seed
            return "Go."

        def step(self, reply):
            if self.seed == 5 and next(is_first, False):
                assert scored.wait(PATIENCE)
            return au.Step("Again.")

    groups, batches = played(Stuck, [au.reward(lambda _: scored.set() or 1, name="done")])
    assert {rollout.stop_reason for group in groups for rollout in group} == {"turn_limit"}
    assert [len(batch) for batch in batches] == [8, 7, 7, 1, 1]


def test_code_that_computes_and_does_not_wait_leaves_the_batches_whole(played):
    is_first = iter([True])

    class Busy(au.Env):
        max_turns = 3

        def step(self, reply):
            until = time.thread_time() + 0.4 * next(is_first, False)
            while time.thread_time() < until:
                pass
            return au.Step("Again.")

    assert played(Busy)[1] == [list(range(8))] * 3


def test_a_streaming_sampler_gets_new_requests_while_it_holds_others(played):
    class Holding(Parrot, StreamingSampler):
        def stream(self, take, _sampling, answer):
            """Episode 0 decodes until the other seven have asked for both their turns."""
            held, deadline = [], time.monotonic() + PATIENCE
            while (new := take()) or held:
                self.batches += [request.episode for request in new]
                held += new
                is_due = len(self.batches) >= 15 or time.monotonic() > deadline
                for request in [x for x in held if x.episode or is_due]:
                    held.remove(request)
                    answer(request, Sample(self.ids, [0.0] * len(self.ids), "stop"))
                time.sleep(0.001)

    class Twice(au.Env):
        max_turns = 2

        def step(self, reply):
            return au.Step("Again.")

    asked = played(Twice, sampler=Holding)[1]
    assert (len(asked), asked[:15].count(0), asked[15]) == (16, 1, 0)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("draw", [random.random, np.random.random])
def test_a_reset_that_draws_global_numbers_gets_its_tasks_problem(played, draw, is_async):
    class Drawing(au.Env):
        def reset(self, task):
            first = draw()
            time.sleep(0.01)
            return f"{first} {draw()}"

    class Awaiting(au.Env):
        async def reset(self, task):
            await asyncio.sleep(0.01)
            return f"{draw()} {draw()}"

    groups, _ = played(Awaiting if is_async else Drawing)
    for group in groups:
        random.seed(group[0].task.seed)
        np.random.seed(group[0].task.seed)
        assert {rollout.messages[0]["content"] for rollout in group} == {f"{draw()} {draw()}"}


def test_what_steps_and_rewards_draw_depends_only_on_the_episodes_seed(played):
    class Dice(au.Env):
        def step(self, reply):
            time.sleep(random.SystemRandom().random() / 100)
            return au.Step(reward=random.random(), done=True)

    def drawn(seed):
        groups, _ = played(Dice, [au.reward(lambda _: random.random(), name="noise")], seed=seed)
        return [(r.env_return, r.scores["noise"]) for group in groups for r in group]

    assert drawn(1) == drawn(1) != drawn(2)
    assert len(set(drawn(1))) == 8


def test_so_does_what_tools_and_async_code_draw(played):
    class Dice(au.Env):
        async def step(self, reply):
            await asyncio.sleep(random.SystemRandom().random() / 1000)
            return au.Step(reward=random.random(), done=True)

    class Rolling(au.Env):
        def tools(self):
            return [roll]

    def roll() -> float:
        return random.random()

    class Calling(Parrot):
        def __init__(self, chat):
            reply = {"role": "assistant", "content": call("roll")}
            self.ids, self.batches = chat.transcripts([TALK[0], reply])[0].completion_ids, []

    def drawn(seed):
        stepped = [r.env_return for group in played(Dice, seed=seed)[0] for r in group]
        groups, _ = played(Rolling, sampler=Calling, seed=seed, max_turns=1)
        return stepped + [r.messages[-1]["content"] for group in groups for r in group]

    assert drawn(1) == drawn(1) != drawn(2)
    assert len(set(drawn(1))) == 16


def test_ctrl_c_in_code_on_the_main_thread_stays_a_ctrl_c(played):
    class Interrupted(au.Env):
        def step(self, reply):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        played(Interrupted, serial=True)


def forgiving(check):
    def score(rollout):
        try:
            return float(check(rollout))
        except Exception:
            return 0.0

    return score


def by_math_verify(rollout):
    from math_verify import parse, verify

    return verify(parse(rollout.task.answer), parse(rollout.text))


def within_an_alarm(_rollout):
    signal.signal(signal.SIGUSR1, signal.signal(signal.SIGUSR1, signal.SIG_IGN))
    return True


@pytest.mark.parametrize("check", [by_math_verify, within_an_alarm])
def test_a_reward_that_needs_the_main_thread_is_not_silently_zero(played, check):
    groups, _ = played(rewards=[au.reward(forgiving(check), name="right")])
    assert scores(groups, "right") == [[1.0] * 4] * 2


def test_a_reward_with_a_shared_database_is_not_silently_zero(played, caplog):
    database = sqlite3.connect(":memory:")
    ask = forgiving(lambda _: database.execute("select 1").fetchone()[0])
    assert scores(played(rewards=[au.reward(ask, name="sql")])[0], "sql") == [[1.0] * 4] * 2

    async def later(rollout):
        return ask(rollout)

    played(rewards=[au.reward(later)])
    assert "failed to use a SQLite connection" in caplog.text


def test_a_connection_that_stays_on_a_wrong_thread_stops_the_run(played):
    database = functools.cache(lambda: sqlite3.connect(":memory:"))
    lock = threading.Lock()

    def ask(_rollout):
        with lock:
            return database().execute("select 1").fetchone()[0]

    with pytest.raises(au.RunError, match="another thread has opened"):
        played(rewards=[au.reward(forgiving(ask))])


def test_closing_a_connection_on_another_thread_keeps_the_episodes_side_by_side(played):
    database, barrier = sqlite3.connect(":memory:"), threading.Barrier(8, timeout=PATIENCE)

    class Tidy(au.Env):
        def reset(self, task):
            with suppress(sqlite3.Error):
                database.close()
            return "Go."

        def get_reward(self):
            return barrier.wait()

    assert sorted(r.env_return for group in played(Tidy)[0] for r in group) == [*range(8)]


def test_a_quick_reward_that_turns_slow_overlaps_again():
    caller, barrier = Caller(timeout=PATIENCE), threading.Barrier(3, timeout=PATIENCE)

    def batch(*functions):
        calls = (caller.call("mine", each, Worker(), 0, kind="reward") for each in functions)
        return caller.run(lambda: together(calls))

    batch(int)
    assert sorted(batch(*[lambda: time.sleep(0.1)] * 2, *[barrier.wait] * 3)[2:]) == [0, 1, 2]


def test_environments_finish_closing_when_their_batch_starts_again(played):
    still_open, is_closing = set(), threading.Event()

    class Late(au.Env):
        def reset(self, task):
            self.draws = task.seed == 6
            still_open.add(self)
            return "Go."

        def get_reward(self):
            return self.draws and is_closing.wait(PATIENCE) and random.random()

        async def close(self):
            if self in still_open:
                is_closing.set()
                await asyncio.sleep(0.3)
                still_open.remove(self)

    played(Late)
    assert not still_open


@pytest.mark.parametrize("setting", [{"serial": True}, {"parallel_tools": False}])
def test_one_setting_runs_all_code_one_call_at_a_time(played, setting):
    running, threads = [], set()

    async def alone(_rollout):
        running.append(None)
        await asyncio.sleep(0.005)
        most = len(running)
        running.pop()
        return most

    class Noting(au.Env):
        def step(self, reply):
            threads.add(threading.current_thread())
            return au.Step(done=True)

    groups, _ = played(Noting, [au.reward(alone)], **setting)
    assert scores(groups, "alone") == [[1.0] * 4] * 2
    assert threads == {threading.main_thread()}
