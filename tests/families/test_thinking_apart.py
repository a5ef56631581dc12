"""The thinking is no part of the answer, for rewards, environments, stops and the warm start."""

import shutil

import pytest

import art_unsloth as au
from art_unsloth.rewards.formatting import formatting
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.training.rescue.stages import data_from_references
from tests.agents.playing import assistant, say
from tests.families.replies import lookup
from tests.families.test_thinking import HI, Engine, chat_of, serving
from tests.runs_on_disk import short_run
from tests.scripted import call, play_script
from tests.tiny_models import real_template


@pytest.mark.parametrize(
    ("options", "reply", "score"),
    [
        ({"tags": ["answer"]}, "Hm.</think><answer>3</answer>", 1),
        ({"tags": ["answer"]}, "I must use <answer> tags.</think><answer>3</answer>", 1),
        ({}, "I must use <answer> tags.</think><answer>3</answer>", 1),
        ({"pattern": r"\d+"}, "Hm.</think>3", 1),
        ({"pattern": r"\d+"}, "1 and 2.</think>no idea", 0),
        ({"pattern": r"\d+"}, "1 and 2", 0),
        ({"pattern": r"<think>.+</think>\d"}, "Hm.</think>3", 1),
        ({"json_schema": {"required": ["a"]}}, 'Hm.</think>{"a": 3}', 1),
    ],
)
def test_format(options, reply, score):
    assert formatting(**options)(au.Rollout.of(au.Task("?"), f"<think>{reply}")) == score


def test_a_call_that_is_only_thought_of_leaves_the_answer_right(tiny):
    job = au.check(short_run(tiny("qwen3"), rewards=["correctness"])).require_job()
    rollout = au.Rollout.of(au.Task("?", "3"), f"<think>{call('lookup')}? No.</think>It is 3.")
    rollout.tools = [{"function": {"name": "lookup"}}]
    assert job.rewards[0]([rollout]) == [1]


def test_an_environment_gets_the_answer_alone(tiny):
    class Guess(au.Env):
        def step(self, reply):
            is_apart = (reply["reasoning_content"], reply["content"]) == ("Not 3.", "7")
            return au.Step(reward=is_apart, done=True)

    (rollout,), _ = play_script(chat_of(tiny, "qwen3_5"), ["Not 3.\n</think>\n\n7"], env=Guess)
    assert rollout.env_return == 1 and "Not 3." in rollout.text


def test_a_stop_string_counts_only_in_the_answer(tiny):
    chat = chat_of(tiny, "qwen3")
    with serving(chat, Engine(chat, ["<think>\nOne.\nTwo.\n</think>\n\nYes.\nMore."])) as client:
        assert say(client, "Hi.", stop=["\n"]) == "Yes."


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", "gemma4"])
def test_the_automatic_warm_start_does_not_teach_to_skip_the_thinking(tiny, family):
    tasks = [{"question": f"Text {n}", "answer": ["red", "blue"][n % 2]} for n in range(60)]
    config = short_run(tiny(family), rewards=["correctness"], **{"model.thinking": True})
    job = au.check(config, tasks=tasks).require_job()
    talk = data_from_references(job).training[0]
    learned = [
        x for x, is_learned in zip(talk.completion_ids, talk.loss_mask, strict=True) if is_learned
    ]
    assert job.chat.reply_text(learned) in ("red", "blue")
    assert job.chat.content(talk.prompt_ids, talk.completion_ids).split()[0] == "<think>"
    assert len(talk.logprobs) == len(talk.loss_mask)


def test_an_answer_may_speak_of_the_closing_tag(tiny):
    chat, text = chat_of(tiny, "qwen3", False), "End it with </think> and go on."
    assert chat.reply_text(chat.transcripts([*HI, assistant(text)])[0].completion_ids) == text


@pytest.mark.parametrize("revision", ["", "_v2", "_v3", "_v4"])
def test_every_revision_of_gemma_4s_template_thinks(tiny, tmp_path, revision):
    folder = shutil.copytree(tiny("gemma4"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(real_template(f"gemma4{revision}.jinja"))
    reply = "<|channel>thought\n<|tool_call>call:lookup{}<tool_call|>?\n<channel|>Bond."
    (rollout,), _ = play_script(ChatFormat.load(str(folder), True), [reply], tools=[lookup])
    assert rollout.text.endswith("</think>Bond.") and not rollout.tool_calls


def test_check_minds_whether_the_model_will_think(tiny):
    assert au.check(short_run(tiny("qwen3"), model__thinking=False, model__thinking_budget=999)).ok
    assert "not made to think" in str(
        au.check(short_run(tiny("qwen2"), model__thinking=True)).notes
    )
