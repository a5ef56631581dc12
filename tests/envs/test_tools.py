import asyncio
import datetime
import threading
import time
from typing import Literal

import numpy as np
import pytest
from pydantic import Field
from transformers.utils import get_json_schema

import art_unsloth as au
from art_unsloth.envs.tools import Tool, as_result
from art_unsloth.rewards.building import build_rewards
from art_unsloth.training.metrics import rollout_metrics
from tests.scripted import call, play_script


def convert(amount: float, unit: Literal["km", "mi"], title: list[str]) -> dict:
    """Convert a distance.

    Args:
        amount: How far.
        unit: What to convert it to.
        title: Words for the result.
    """
    return {"amount": amount, "unit": unit}


def divide(a: int, b: int = 1):
    return a / b


def spin():
    while True:
        pass


async def dawdle():
    await asyncio.sleep(60)


def leave():
    raise SystemExit(3)


def test_the_schema_is_the_one_that_transformers_makes():
    wanted = get_json_schema(convert)
    del wanted["function"]["return"]
    assert Tool.of(convert).schema == wanted


@pytest.mark.parametrize("bad", [lambda x: x, int, "nothing", len])
def test_what_cannot_be_a_tool_is_refused(tiny_qwen, bad):
    with pytest.raises(au.InputError, match=r"env\.tools"):
        play_script(tiny_qwen, [], tools=[bad])


@pytest.mark.parametrize(
    ("reply", "kind", "words"),
    [
        ("<tool_call>divide(1)</tool_call>", "malformed", "JSON"),
        (call("multiply"), "unknown", "divide, spin"),
        (call("divide", '{"a": "x", "c": 1}'), "arguments", "c: Extra"),
        (call("divide", '{"a": 1, "b": 0}'), "exception", "ZeroDivisionError"),
        (call("leave"), "exception", "SystemExit"),
        (call("spin"), "timeout", "0.5 seconds"),
        (call("dawdle"), "timeout", "0.5 seconds"),
    ],
)
def test_a_failed_call_is_shown_counted_and_recovered_from(tiny_qwen, reply, kind, words):
    play_script(tiny_qwen, ["Hi."])  # which starts the threads that last
    threads = set(threading.enumerate())
    group, _ = play_script(
        tiny_qwen,
        [reply, call("divide", '{"a": "6", "b": 4}'), "1.5"],
        tools=[divide, spin, dawdle, leave],
        size=2,
        env__tool_timeout=0.5,
    )
    _, failed, _, worked, _ = group[0].completion
    assert failed["content"].startswith("Error: ")
    assert words in failed["content"]
    assert (worked["content"], group[0].stop_reason) == ("1.5", "done")
    metrics = rollout_metrics([group])
    assert (metrics["tools/calls"], metrics["tools/errors"], metrics[f"tools/errors/{kind}"]) == (
        2,
        1,
        1,
    )
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
        assert not thread.is_alive()


def test_results_are_json_and_capped(tiny_qwen):
    def flood() -> str:
        return "x" * 10**6

    both = call("flood") + call("convert", '{"amount": 2, "unit": "km", "title": []}')
    (rollout,), _ = play_script(
        tiny_qwen, [both, "."], tools=[flood, convert], env__max_result_length=40
    )
    assert rollout.completion[1]["content"] == "x" * 40 + " [cut: 999960 more characters]"
    assert rollout.completion[2]["content"] == '{"amount": 2.0, "unit": "km"}'


@pytest.mark.parametrize("is_async", [False, True])
def test_the_tools_of_different_episodes_run_side_by_side(tiny_qwen, is_async):
    """No call returns until all eight have begun."""
    threads, tasks = threading.Barrier(8), asyncio.Barrier(8)

    def meet():
        threads.wait(20)

    async def meet_async():
        await tasks.wait()

    tool = meet_async if is_async else meet
    group, sampler = play_script(tiny_qwen, [call(tool.__name__), "."], tools=[tool], size=8)
    assert not any(rollout.tool_errors for rollout in group)
    assert [len(batch) for batch in sampler.batches] == [8, 8]


def test_one_episodes_calls_keep_their_order(tiny_qwen):
    seen = []

    def note(text: str, wait: float):
        time.sleep(wait)
        seen.append(text)

    both = call("note", '{"text": "a", "wait": 0.1}') + call("note", '{"text": "b", "wait": 0}')
    play_script(tiny_qwen, [both, "."], tools=[note])
    assert seen == ["a", "b"]


def test_tools_can_be_kept_on_the_main_thread(tiny_qwen):
    def where():
        return threading.current_thread().name

    replies = [call("where"), "."]
    (rollout,), _ = play_script(tiny_qwen, replies, tools=[where], env__parallel_tools=False)
    assert rollout.completion[1]["content"] == "MainThread"


def test_llama_may_call_twice_in_one_reply(tiny_llama):
    one = '{"name": "divide", "parameters": {"a": 4}}'
    (rollout,), _ = play_script(tiny_llama, [f"<|python_tag|>{one}; {one}", "4"], tools=[divide])
    assert [m["content"] for m in rollout.completion] == ["", "4.0", "4.0", "4"]


@pytest.mark.parametrize(
    ("reply", "errors"),
    [
        ('{"parameters": {"a": 4}, "name": "divide"}', []),
        ('{"name": "divide"}', ["arguments"]),
        ('{"name": "divide" "parameters": {}}', ["malformed"]),
    ],
)
def test_for_llama_any_object_that_names_a_tool_is_a_call(tiny_llama, reply, errors):
    (rollout,), _ = play_script(tiny_llama, [reply, "4"], tools=[divide])
    assert (len(rollout.completion), rollout.tool_errors) == (3, errors)


def test_field_defaults_nulls_and_rich_results():
    def day(city: str = None, offset: int = Field(3, description="Days.")):  # noqa: RUF013
        return {"on": datetime.date(2026, 1, offset), "n": np.int64(2), "city": city}

    result = as_result(Tool.of(day).bind({"city": None})(), 100)
    assert result == '{"on": "2026-01-03", "n": 2, "city": null}'


def test_a_broken_call_is_no_answer(tiny_qwen):
    rewards = build_rewards(["correctness"], None, 1)
    reply, task = '<tool_call>{"a": 17', au.Task("?", answer="17")
    (rollout,), _ = play_script(
        tiny_qwen, [reply], tools=[divide], task=task, rewards=rewards, env__max_turns=1
    )
    assert rollout.total == 0
