"""Thinking, in episodes, in `sft`, in `score` and through the API."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import art_unsloth as au
from art_unsloth.cli import main
from art_unsloth.cli.planning import describe_probe
from art_unsloth.rollout.api.protocol import ModelInfo, Token
from art_unsloth.rollout.api.replies import ReplyReader
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.types import Sample, Sampling, ToolCall
from tests.agents.playing import play_agent, say, trained_ids, user
from tests.deploy.serving import ADD, front
from tests.families.replies import REPLIES, THINKERS, lookup, sampled
from tests.runs_on_disk import read_rows, short_run
from tests.scripted import ScriptedSampler, call, play_script

HI = [user("Hi.")]


def chat_of(tiny, family, thinking=True):
    return ChatFormat.load(str(tiny(family)), thinking)


class Engine:
    """Gives one of its replies for each request."""

    def __init__(self, chat, replies):
        self.chat, self.replies, self.prompts = chat, iter(replies), []

    async def generate(self, generation):
        self.prompts.append(self.chat.text_of(generation.token_ids))
        for token in sampled(self.chat, next(self.replies))[: generation.max_tokens]:
            yield [Token(token)]

    def failure(self):
        return None


def serving(chat, engine, budget=None):
    return front(ModelInfo(chat, "trained", "base", None, Sampling(0), 4000, None, budget), engine)


@pytest.mark.parametrize(
    ("family", "usual", "sign_of_off"),
    [
        ("qwen3", True, "</think>"),
        ("qwen3_5", True, "</think>"),
        ("smollm3", True, "/no_think"),
        ("gemma4", False, "<bos><|turn>user"),
    ],
)
def test_the_switch(tiny, family, usual, sign_of_off):
    for asked, thinks in (("auto", usual), (True, True), (False, False)):
        job = au.check(short_run(tiny(family), model__thinking=asked)).require_job()
        assert (sign_of_off not in job.chat.prompt_text(HI)) == thinks


def test_a_switch_that_the_template_lacks_is_a_problem(tiny):
    (problem,) = au.check(short_run(tiny("gpt_oss"), model__thinking=False)).problems
    assert problem.key == "model.thinking"


def test_paying_for_thinking_that_is_off_is_a_problem(tiny):
    config = short_run(tiny("qwen3"), model__thinking=False, rewards=["correctness", "format"])
    assert "tags: [answer]" in au.check(config).problems[0].fix


def test_a_model_that_was_not_made_to_think_can_learn_to(tiny):
    chat, reply = chat_of(tiny, "qwen2"), {"role": "assistant", "content": "7"}
    (learned,) = chat.transcripts([*HI, reply | {"reasoning_content": "Hm."}])
    with serving(chat, Engine(chat, [chat.text_of(learned.completion_ids)])) as client:
        message = client.chat.completions.create(model="", messages=HI).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "7")


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", "gemma4"])
@pytest.mark.parametrize("thinking", [True, False])
def test_an_agent_that_drops_thinking_is_served_as_it_was_trained(tiny, family, thinking):
    def agent(_, client):
        talk, tools = (
            [*HI],
            [{"type": "function", "function": {"name": "lookup", "description": "?"}}],
        )
        for _ in range(3):
            reply = client.chat.completions.create(model="", messages=talk, tools=tools)
            (called,) = reply.choices[0].message.tool_calls
            talk += [{"role": "assistant", "tool_calls": [called]}]
            talk += [{"role": "tool", "tool_call_id": called.id, "content": "ok"}]

    chat = chat_of(tiny, family, thinking)
    reply = {
        "content": "",
        "reasoning_content": "Look.",
        "tool_calls": [ToolCall("lookup").as_dict()],
    }
    prompts = []

    def written(request):
        prompts.append(chat.text_of(request.token_ids))
        return chat.reply_ids(reply, request.token_ids)

    class Writing(Engine):
        def sample(self, requests, _):
            return [Sample(ids, [0.0] * len(ids), "stop") for ids in map(written, requests)]

        async def generate(self, generation):
            yield [*map(Token, written(generation))]

    (rollout,) = play_agent(chat, agent, Writing(chat, []))
    assert [m["content"] for m in rollout.completion if m["role"] == "tool"] == ["ok", "ok"]
    with serving(chat, Writing(chat, [])) as client:
        agent(None, client)
    assert prompts[:3] == prompts[3:] and prompts[2].count("Look.") == 2 * thinking


@pytest.mark.parametrize("family", ["qwen3", "qwen2"])
@pytest.mark.parametrize("closing", ["</think>No need.", ""])
def test_a_call_inside_thinking_is_no_call(tiny, family, closing):
    reply = f"<think>Maybe {call('lookup')}{closing}"
    (rollout,), _ = play_script(chat_of(tiny, family, "auto"), [reply], tools=[lookup])
    assert [m["content"] for m in rollout.completion] == [reply] and not rollout.tool_calls
    chat = chat_of(tiny, family, "auto")
    with serving(chat, Engine(chat, [reply])) as client:
        (choice,) = client.chat.completions.create(model="", messages=HI, tools=[ADD]).choices
    assert choice.finish_reason == "stop" and not choice.message.tool_calls


def test_the_reported_replies_score_as_they_should(tiny, shared_data, capfd):
    file = shared_data.parent / "reports" / "thinking_replies.jsonl"
    options = ["--model", str(tiny("qwen3_5")), "--set=rewards=correctness,format"]
    main(["score", "--preset=smol-demo", *options, "--input", str(file)])
    proper, doubled, cut_off = (
        json.loads(line)["scores"] for line in capfd.readouterr().out.splitlines()
    )
    assert proper == {"correctness": 1, "format": 1} and doubled["format"] < 1
    assert cut_off["correctness"] == 0


def test_an_episode_gets_the_tag_that_its_template_opened(tiny):
    job = au.check(short_run(tiny("qwen3_5"), rewards=["format"])).require_job()
    for reply, is_proper in (("Hm.", True), ("<think>Hm.", False)):
        replies = [f"{reply}\n</think>\n<answer>3</answer>"]
        (rollout,), _ = play_script(job.chat, replies, rewards=job.rewards)
        assert (rollout.scores["format"] == 1) == is_proper


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3"])
@pytest.mark.parametrize("thinking", [True, False])
def test_sft_teaches_one_closed_block_of_thinking(tiny, shared_data, family, thinking):
    file = shared_data.parent / "reports" / "thinking_transcripts.jsonl"
    config = short_run(tiny(family), sft__data=str(file), model__thinking=thinking)
    job = au.check(config).require_job()
    texts = [job.chat.text_of(x.prompt_ids + x.completion_ids) for x in job.sft_data.training]
    assert [(x.count("<think>"), x.count("</think>")) for x in texts] == [(1, 1)] * 3
    learned = [job.chat.text_of(x.completion_ids) for x in job.sft_data.training]
    assert any("Four and three make seven.\n</think>\n\n7" in x for x in learned) == thinking


@pytest.mark.parametrize("family", THINKERS)
def test_training_sees_the_context_that_serving_will(tiny, family):
    class Asking(au.Env):
        def step(self, reply):
            return au.Step("Sure?")

    chat, reply = chat_of(tiny, family), REPLIES[family][1]
    reply = "<|channel>thought\n" * (family == "gemma4") + reply
    (rollout,), sampler = play_script(chat, [reply] * 2, env=Asking, env__max_turns=2)
    assert len(rollout.segments) == 2 and trained_ids(rollout) == sampler.drawn[0] * 2

    with serving(chat, engine := Engine(chat, [reply] * 2)) as client:
        first = client.chat.completions.create(model="", messages=[user("Go.")]).choices[0].message
        client.chat.completions.create(model="", messages=[user("Go."), first, user("Sure?")])
    assert (first.reasoning_content, first.content) == ("Found.", "Bond.")
    assert engine.prompts == [chat.text_of(each.prompt_ids) for each in rollout.segments]
    assert "Found." not in engine.prompts[1]


@pytest.mark.parametrize("family", THINKERS)
def test_both_apis_stream_the_thinking_apart_from_a_call(tiny, family):
    chat = chat_of(tiny, family)
    text = {"type": "string", "description": "?"}
    function = {"name": "lookup", "description": "?", "parameters": {"properties": {"code": text}}}
    with serving(chat, engine := Engine(chat, [REPLIES[family][0]] * 3)) as client:
        tools = [{"type": "function", "function": function}]
        chunks = client.chat.completions.create(model="", messages=HI, tools=tools, stream=True)
        deltas = [chunk.choices[0].delta.model_dump() for chunk in chunks]
        asked = {"model": "", "tools": [{"type": "function", **function}]}
        with client.responses.stream(input="Hi.", **asked) as stream:
            response = stream.get_final_response()
        thought, called = response.output
        result = {"type": "function_call_output", "call_id": called.call_id, "output": "."}
        client.responses.create(input=[result], previous_response_id=response.id, **asked)
    assert "".join(x.get("reasoning_content") or "" for x in deltas) == "Look."
    assert not any(x["content"] for x in deltas) and any(x["tool_calls"] for x in deltas)
    assert thought.content[0].text == "Look."
    assert json.loads(called.arguments) == {"code": "007", "count": 2}
    assert ("Look." in engine.prompts[2]) == (family != "smollm3")


@given(st.lists(st.sampled_from(["<think>", "</think>", "<", "a", "\n", " ", call("add")])))
def test_thinking_does_not_depend_on_how_the_ids_arrive(tiny, pieces):
    chat = chat_of(tiny, "qwen3")
    ids = [token for char in "".join(pieces) for token in chat._encode(char)]

    def read(batches):
        reader = ReplyReader(chat, [], {"add": ADD}, [], [])
        parts = [*map(reader.add, batches), reader.finish(10**6)[:2]]
        return ["".join(each) for each in zip(*parts, strict=True)]

    assert read([[token] for token in ids]) == read([ids])


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", "gemma4", "gpt_oss"])
def test_the_budget_closes_the_thinking_with_tokens_that_are_not_trained(tiny, family):
    chat = chat_of(tiny, family)
    endless = chat.thinking.opening * (family != "qwen3_5") + "Hm. " * 50
    replies, limits = [endless, chat.thinking.answer + "42"], {"model__thinking_budget": 30}
    (rollout,), sampler = play_script(chat, replies, grpo__max_completion_length=100, **limits)
    assert rollout.stop_reason == "done" and rollout.text.rpartition("</think>")[2].strip() == "42"
    assert len(sampler.drawn[0]) == 30 and trained_ids(rollout) == sum(sampler.drawn, [])  # noqa: RUF017
    assert rollout.loss_mask.count(0) == len(chat._encode(chat.thinking.closing))

    (played,) = play_agent(
        chat,
        lambda _, x: say(x, "Go."),
        ScriptedSampler(chat, replies),
        task=au.Task("Go."),
        **limits,
    )
    assert (played.completion_ids, played.loss_mask) == (rollout.completion_ids, rollout.loss_mask)
    with serving(chat, Engine(chat, replies), budget=30) as client:
        assert say(client, "Go.") == "42"


def test_the_budget_leaves_a_long_answer_alone(tiny):
    replies = ["<think>Hm.</think>" + "a" * 25, "bc"]
    (rollout,), _ = play_script(chat_of(tiny, "qwen3"), replies, model__thinking_budget=20)
    assert rollout.text == "<think>Hm.</think>" + "a" * 15 + "bc" and all(rollout.loss_mask)


@pytest.mark.parametrize(
    ("family", "rest"),
    [
        ("qwen3_5", "1\n</parameter>\n</function>\n</tool_call>"),
        ("qwen3", " 1}}\n</tool_call>"),
        ("gemma4", "1}<tool_call|><|tool_response>"),
    ],
)
def test_a_demanded_call_or_json_is_not_lost_in_the_thinking(tiny, family, rest):
    chat = chat_of(tiny, family)
    with serving(chat, Engine(chat, [rest, "{}"])) as client:
        reply = client.chat.completions.create(
            model="", messages=HI, tools=[ADD], tool_choice="required"
        )
        assert reply.choices[0].message.tool_calls[0].function.arguments == '{"a": 1}'
        assert say(client, "Hi.", response_format={"type": "json_object"}) == "{}"


def test_probe_shows_the_cost_and_a_budget_holds_in_evaluation(tiny, tmp_path):
    """A random model never closes the thinking that this template opens."""
    changes = {"grpo__max_steps": 1, "grpo__rescue": "off", "data__max_samples": 8}
    found = au.probe(short_run(tiny("qwen3_5"), **changes))
    assert found["thinking"]["unfinished"] > 0.8 and "Thinking takes" in describe_probe(found)
    au.train(short_run(tiny("qwen3_5"), model__thinking_budget=4, **changes), output_dir=tmp_path)
    rows = json.loads((tmp_path / "evaluations" / "step-0.json").read_text())
    for some in (rows, read_rows(tmp_path / "rollouts.jsonl")):
        assert sum("</think>" in row["completion"][0]["content"] for row in some) > 0.7 * len(some)
