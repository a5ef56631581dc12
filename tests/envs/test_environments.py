import asyncio
import random
import sqlite3

import pytest

import art_unsloth as au
from art_unsloth.rewards.scoring import assign_advantages
from tests.runs_on_disk import short_run
from tests.scripted import call, play_script


class Counting(au.Env):
    opened = closed = 0

    def reset(self, task):
        Counting.opened += 1
        task.prompt.append({"role": "user", "content": f"Draw {random.random()}"})
        return task.prompt

    async def step(self, reply):
        said = reply["content"]
        if said == "crash":
            return 1 / 0
        error = "the server is down" if said == "error" else None
        return au.Step("Go on.", reward=0.25, done=said == "stop", error=error)

    def close(self):
        Counting.closed += 1


class Stock:
    """As TRL's documentation has them."""

    def reset(self, start, **kwargs):
        self.connection = sqlite3.connect(":memory:")  # bound to the thread that made it
        self.count = int(start)
        return f" You have {start}."

    def add(self, amount: int) -> int:
        """Add to the stock.

        Args:
            amount: How many.
        """
        ((self.count,),) = self.connection.execute("SELECT ? + ?", (self.count, amount))
        return self.count

    def get_reward(self):
        return float(self.count == 5)

    def _hidden(self):
        pass


@pytest.mark.parametrize(
    ("replies", "changes", "reason", "earned"),
    [
        (["a", "stop"], {}, "done", 0.5),
        (["a", "b", "c"], {"env__max_turns": 3}, "turn_limit", 0.75),
        (["a" * 50], {"grpo__max_completion_length": 20}, "token_limit", 0.25),
        (["a"], {"grpo__max_completion_length": 20}, "token_limit", 0.25),
        (["a" * 50, "stop"], {"env__max_reply_length": 5}, "done", 0.5),
        (["error"], {}, "error", 0.25),
        ([], {"context": 4001}, "error", 0),
    ],
)
def test_each_rollout_says_why_it_stopped(tiny_qwen, replies, changes, reason, earned):
    (rollout,), sampler = play_script(tiny_qwen, replies, env=Counting, **changes)
    assert (rollout.stop_reason, rollout.env_return) == (reason, earned)
    assert len(sampler.batches) == len(replies)
    assert sum(rollout.loss_mask) == sum(map(len, sampler.drawn))


def test_a_group_starts_alike_and_its_task_is_left_unchanged(tiny_qwen):
    task = au.Task("Go.", seed=7)
    group, _ = play_script(tiny_qwen, ["stop"], env=Counting, task=task, size=3)
    (other,), _ = play_script(tiny_qwen, ["stop"], env=Counting, task=au.Task("Go.", seed=8))
    assert group[0].prompt_ids == group[2].prompt_ids != other.prompt_ids
    assert len(task.prompt) == 1


def test_a_bug_names_the_environment_and_the_task_and_all_are_closed(tiny_qwen):
    Counting.opened = Counting.closed = 0
    with pytest.raises(au.InputError, match=r"'Counting' failed on the task 'Go.'.*ZeroDivision"):
        play_script(tiny_qwen, ["a", "crash"], env=Counting, size=3)
    assert Counting.closed == Counting.opened + 1 > 3  # and the one that was tried


def test_an_episode_that_failed_is_neither_helped_nor_hurt(tiny_qwen):
    outcomes = iter([au.Step(reward=1), au.Step(error="down"), au.Step()])

    class Flaky(au.Env):
        def step(self, reply):
            return next(outcomes)

    rewards = [au.reward(lambda rollout: rollout.env_return, name="env")]
    group, _ = play_script(tiny_qwen, ["a"], env=Flaky, size=3, rewards=rewards)
    assign_advantages([group], "none")
    # The episodes step side by side, so any of them may get any outcome.
    assert {r.scores["env"]: r.advantage for r in group} == {1: 0.5, None: 0, 0: -0.5}


@pytest.mark.parametrize("env", [Stock, lambda: Stock(), {"stock": Stock}])
@pytest.mark.parametrize("spelled", [str.lower, str.title])
def test_a_class_written_for_trl_works_unchanged(tiny_qwen, env, spelled):
    seen = []
    rewards = [au.reward(lambda rollout: seen.append(rollout.env.count), name="look")]
    task = au.Task("Get to 5.", info={spelled("start"): "2", spelled("environment"): "stock"})
    replies = [call("add", '{"amount": 3}'), "Done."]
    group, _ = play_script(tiny_qwen, replies, env=env, task=task, size=2, rewards=rewards)
    assert group[0].messages[0]["content"] == "Get to 5. You have 2."
    assert [tool["function"]["name"] for tool in group[0].tools] == ["add"]
    assert ([rollout.env_return for rollout in group], seen) == ([1, 1], [5, 5])


@pytest.mark.parametrize(
    ("rewards", "answer", "names", "metric"),
    [
        (None, None, ["env"], "env"),
        (None, "1", ["correctness", "env"], "correctness"),
        (["format"], None, ["format", "env"], "env"),
        ([{"use": "env", "weight": 2}], "1", ["env"], "env"),
    ],
)
def test_the_return_counts_as_a_reward(tiny_qwen, rewards, answer, names, metric):
    tasks = [au.Task("The same prompt.", answer, seed=seed) for seed in range(20)]
    job = au.check(short_run(tiny_qwen), tasks=tasks, env=Counting, rewards=rewards).require_job()
    assert ([reward.name for reward in job.rewards], job.metric) == (names, metric)
    assert len(job.eval_tasks) == 4
    assert not {task.seed for task in job.eval_tasks} & {task.seed for task in job.tasks}


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("class E(au.Env):\n def __init__(self, size): ...", "env.options"),
        ("class E(au.Env):\n def reset(self, task): return task.info['level']", "KeyError"),
        ("class E(au.Env):\n def reset(self, task): ...", "neither text nor"),
        ("class E:\n def reset(self, task): ...", "Subclass au.Env"),
        ("E = au.Env()", "the class itself"),
    ],
)
def test_check_finds_a_broken_environment(tiny_qwen, tmp_path, source, words):
    (tmp_path / "mine.py").write_text(f"import art_unsloth as au\n{source}\n")
    (problem,) = au.check(short_run(tiny_qwen, env__use=f"{tmp_path}/mine.py:E")).problems
    assert words in str(problem)


def test_a_preset_names_tools_and_options_from_its_own_folder(tiny_qwen, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import art_unsloth as au\n"
        "def now(): return 'noon'\n"
        "class E(au.Env):\n def __init__(self, turns): self.max_turns = turns\n"
    )
    (tmp_path / "job.yaml").write_text(
        "extends: smol-demo\n"
        "env: {use: 'mine.py:E', options: {turns: 3}, tools: ['mine.py:now', calculator]}\n"
    )
    env = au.check(au.load_config(tmp_path / "job.yaml", model=str(tiny_qwen))).job.env
    assert (env.max_turns, [tool.name for tool in env.tools]) == (3, ["now", "calculator"])


@pytest.mark.parametrize(("hang", "earned"), [("while True: pass", 1), ("time.sleep(2)", None)])
def test_a_timeout_never_ends_the_run_of_a_thread_bound_environment(tiny_qwen, hang, earned):
    class Slow(Stock):
        def wait(self):
            exec(f"import time\n{hang}")

        def get_reward(self):
            return self.connection.execute("SELECT 1").fetchone()[0]

    task, rewards = (
        au.Task("Go.", info={"start": 2}),
        [au.reward(lambda r: r.env_return, name="env")],
    )
    (rollout,), _ = play_script(
        tiny_qwen, [call("wait"), "."], env=Slow, task=task, rewards=rewards, env__tool_timeout=0.2
    )
    assert (rollout.tool_errors, rollout.scores["env"]) == (["timeout"], earned)


def test_a_tool_bound_to_the_main_thread_is_moved_there(tiny_qwen):
    connection = sqlite3.connect(":memory:")

    def look():
        return connection.execute("SELECT 1").fetchall()

    (rollout,), _ = play_script(tiny_qwen, [call("look"), "."], tools=[look])
    assert rollout.completion[1]["content"] == "[[1]]"


def test_async_steps_run_side_by_side(tiny_qwen):
    barrier = asyncio.Barrier(4)

    class Waiting(au.Env):
        async def step(self, reply):
            await asyncio.wait_for(barrier.wait(), 20)
            return au.Step(reward=1)

    assert [r.env_return for r in play_script(tiny_qwen, ["."], env=Waiting, size=4)[0]] == [1] * 4


def test_a_role_that_templates_would_drop_is_refused(tiny_qwen):
    class Odd(au.Env):
        def step(self, reply):
            return au.Step([{"role": "environment", "content": "Go on."}])

    with pytest.raises(au.InputError, match="not a chat role"):
        play_script(tiny_qwen, ["."], env=Odd)
