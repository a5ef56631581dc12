import pytest

import art_unsloth as au
from art_unsloth.rewards.rule_based import length, tool_usage
from art_unsloth.training.job.workload import score_completions
from tests.scripted import call, play_script


@pytest.mark.parametrize(
    ("options", "scores"),
    [({"limit": 4}, [0, 1, 1, 0.5, 0]), ({"target": 4}, [0, 0.5, 1, 0.5, 0])],
)
def test_length(options, scores):
    reward = length(unit="words", **options)
    assert [reward(au.Rollout.of(au.Task("?"), "a " * n)) for n in (0, 2, 4, 6, 20)] == scores


def test_length_counts_the_sampled_tokens_alone(tiny_qwen):
    (rollout,), sampler = play_script(tiny_qwen, [ADD, "2"], tools=[add])
    assert length(target=sum(map(len, sampler.drawn)))(rollout) == 1


def add(a: int, b: int = 0):
    return a + b


ADD, OTHER = call("add", '{"a": 1, "b": 1}'), call("add", '{"a": 5}')


@pytest.mark.parametrize(
    ("replies", "expected", "score", "words"),
    [
        ([], None, 0, "calls no tool"),
        ([], [], 1, "needs no tool"),
        ([ADD], [], 0, "needlessly"),
        ([ADD, OTHER], None, 1, "worked"),
        ([ADD], " ", 1, "worked"),
        ([ADD], float("nan"), 1, "worked"),  # an empty cell of a data frame
        ([ADD, ADD], None, 0.5, "repeated"),
        (["<tool_call>x</tool_call>" + ADD, call("nope"), call("add")], None, 0.25, "malformed"),
        ([ADD], "add, search", 0.5, "no call of search"),
        ([ADD], [{"name": "add", "arguments": {"a": 5}}], 0, "no call of add {'a': 5}"),
        ([OTHER, ADD], '["add", {"name": "add", "arguments": {"a": "5"}}]', 1, "worked"),
    ],
)
def test_tool_usage(tiny_qwen, replies, expected, score, words):
    task = au.Task("?", info={"expected_tools": expected})
    (rollout,), _ = play_script(tiny_qwen, [*replies, "Done."], tools=[add], task=task)
    got = tool_usage()(rollout)
    assert (got, words in got.reason) == (score, True)


def test_calls_in_written_text_are_scored_too():
    rollouts = [au.Rollout.of(au.Task("?"), text) for text in (ADD, "<tool_call>{", ADD + ADD)]
    score_completions(au.load_config({"rewards": ["tool_usage"]}), rollouts)
    assert [rollout.total for rollout in rollouts] == [1, 0, 0.5]
