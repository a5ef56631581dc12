"""What is trained is what was sampled, however a client sends its history back."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.grammar import JsonGrammar
from tests.agents.playing import Script, assistant, play_agent, say, trained_ids, user
from tests.deploy.serving import ADD
from tests.tiny_models import real_template

ODD_CALL = '<tool_call>{ "arguments":{"b":2,  "a":"\\u00e9"},"name":"add"}</tool_call>'


@pytest.fixture(scope="module")
def chat(smol):
    return ChatFormat.load(smol)


def test_reserialised_arguments_and_new_ids_still_continue_the_segment(chat):
    def agent(task, client):
        reply = client.chat.completions.create(model="", messages=task.prompt, tools=[ADD])
        (call,) = reply.choices[0].message.tool_calls
        arguments = json.dumps(json.loads(call.function.arguments), sort_keys=True, indent=2)
        calling = {"id": "mine", "function": {"name": "add", "arguments": arguments}}
        talk = [*task.prompt, assistant("Well. ") | {"tool_calls": [calling]}]
        say(client, [*talk, {"role": "tool", "tool_call_id": "mine", "content": "3"}], tools=[ADD])

    (rollout,) = play_agent(chat, agent, script := Script(chat, f"Well.\n{ODD_CALL}", "It is 3."))
    assert len(rollout.segments) == 1 and trained_ids(rollout) == [
        *script.drawn[0],
        *script.drawn[1],
    ]
    assert (
        rollout.prompt_ids + rollout.completion_ids
        == script.batches[1][0].token_ids + script.drawn[1]
    )
    assert [m["role"] for m in rollout.completion] == ["assistant", "tool", "assistant"]
    assert rollout.text == "It is 3." and rollout.tool_calls[0].arguments == {"a": "é", "b": 2}


def summary(client):
    say(client, [user("Hi."), assistant(say(client, "Hi.")), user("More.")])
    say(client, "So far: we said hello.")


def retry(client):
    say(client, "Hi.")
    say(client, "Hi.")


def sub_agent(client):
    first = say(client, "Hi.")
    say(client, [user("Hi."), assistant(first), user(say(client, "Help me."))])


def side_by_side(client):
    talk = [user("Hi."), assistant(say(client, "Hi."))]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda text: say(client, [*talk, user(text)]), "ab"))


def edit(client):
    say(client, [user("Hi."), assistant(say(client, "Hi.").upper()), user("More.")])


def stop(client):
    say(client, [user("Hi."), assistant(say(client, "Hi.", stop=".")), user("More.")])


@pytest.mark.parametrize(
    ("agent", "cause"),
    [
        (summary, "message 1 was the user's 'Hi.', and is now the user's 'So far"),
        (retry, "made again"),
        (sub_agent, "Help me."),
        (side_by_side, ""),
        (edit, "message 2 was the assistant's 'Hello.', and is now the assistant's 'HELLO.'"),
        (stop, "`stop`"),
    ],
)
def test_a_history_that_was_really_rewritten_begins_a_segment(chat, agent, cause):
    (rollout,) = play_agent(chat, lambda _, client: agent(client), script := Script(chat, "Hello."))
    assert not rollout.failure and len(rollout.segments) == 2 and cause in rollout.breaks[0]
    sampled = [ids[:-1] if agent is stop and n == 0 else ids for n, ids in enumerate(script.drawn)]
    assert trained_ids(rollout) == [token for ids in sampled for token in ids]
    held = [x.prompt_ids + x.completion_ids for x in rollout.segments]
    for asked in (request.token_ids for batch in script.batches for request in batch):
        assert any(ids[: len(asked)] == asked for ids in held)


@pytest.mark.parametrize(("template", "segments"), [("qwen3.jinja", 2), ("qwen2_5.jinja", 1)])
def test_thinking_is_kept_unless_the_template_drops_it(tiny_qwen, template, segments):
    chat = ChatFormat(ChatFormat.load(str(tiny_qwen)).tokenizer, real_template(template), {})

    def forgetting(_, client):
        answer = say(client, "Hi.").rpartition("</think>")[2]
        say(client, [user("Hi."), assistant(answer), user("More.")])

    script = Script(chat, "<think>\nA secret.\n</think>\n\nHello.")
    (rollout,) = play_agent(chat, forgetting, script)
    assert len(rollout.segments) == segments
    assert ("A secret." in chat.text_of(script.batches[1][0].token_ids)) == (segments == 1)


def test_the_start_of_a_demanded_call_is_not_trained(chat):
    def agent(task, client):
        client.responses.create(
            model="",
            input="Hi.",
            tools=[{"type": "function", **ADD["function"]}],
            tool_choice="required",
        )

    (rollout,) = play_agent(chat, agent, [" 1}}\n</tool_call>"])
    assert rollout.tool_calls[0].arguments == {"a": 1}
    assert chat.reply_text(trained_ids(rollout)) == " 1}}\n</tool_call>"


def test_of_a_constrained_reply_only_the_choices_are_trained(tiny_qwen, portable):
    fields = {"mood": {"enum": ["glad", "glum"]}, "kind": {"const": "verdict"}}
    schema = {
        "type": "object",
        "properties": fields,
        "required": [*fields],
        "additionalProperties": False,
    }

    def agent(_, client):
        shape = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        return json.loads(say(client, "Hi.", response_format=shape))["mood"]

    with (sampler := portable(tiny_qwen)[1].sampler).session():
        group = play_agent(tiny_qwen, agent, sampler, size=8)
    chat = ChatFormat.load(str(tiny_qwen))
    assert {(r.text, chat.text_of(trained_ids(r))) for r in group} == {("glad", "a"), ("glum", "u")}


def test_calls_that_overlap_draw_what_they_would_draw_alone(tiny_qwen, portable):
    def playing(workers):
        def agent(_, client):
            with ThreadPoolExecutor(workers) as threads:
                return [*threads.map(lambda text: say(client, text, max_tokens=6), "abc")]

        with sampler.session():
            return [rollout.text for rollout in play_agent(tiny_qwen, agent, sampler, size=2)]

    sampler = portable(tiny_qwen)[1].sampler
    assert (alone := playing(1)) == playing(3) and alone[0] != alone[1]


@pytest.mark.parametrize("value", ["no", "none"])
def test_a_choice_is_trained_also_where_one_value_begins_the_other(smol, value):
    chat = ChatFormat.load(smol)
    schema = {"properties": {"verdict": {"enum": ["no", "none"]}}, "required": ["verdict"]}
    grammar = JsonGrammar(chat, schema | {"type": "object", "additionalProperties": False})
    ids = chat.tokenizer.encode(json.dumps({"verdict": value})).ids
    free = [chat.text_of([x]) for x, was in zip(ids, grammar.were_free(ids), strict=True) if was]
    assert free == (["none"] if value == "none" else ['"}'])
