"""The official client against the real front, with an engine that says what a test tells it to."""

import asyncio
import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response

import art_unsloth as au
from art_unsloth.deploy.serve.portable_engine import MOST_ROWS
from art_unsloth.rollout.api.protocol import Token
from art_unsloth.rollout.api.replies import ReplyReader
from art_unsloth.rollout.chat import ChatFormat
from tests.deploy.serving import ADD, ask, both_ways, eventually, front, save_run, served_from
from tests.scripted import call, play_script
from tests.tiny_models import real_template

SUB = {"type": "function", "function": {"name": "sub"}}
HELLO = [{"role": "user", "content": "Hi."}]
CALLING = {"role": "assistant", "tool_calls": [{"id": "one", **SUB}]}
RESULT = {"role": "tool", "tool_call_id": "one", "content": "3"}


class Script:
    def __init__(self, chat):
        self.chat, self.says, self.orders, self.running = chat, "Hello.", [], 0

    async def generate(self, order):
        self.orders.append(order)
        self.running += 1
        try:
            if self.says is None:
                await asyncio.Event().wait()
            text, fails, _ = self.says.partition("FAIL")
            for token in [*self.chat._encode(text), self.chat.end_of_turn][: order.max_tokens]:
                if fails and token == self.chat.end_of_turn:
                    raise MemoryError("no room")
                yield [Token(token)]
        finally:
            self.running -= 1

    def failure(self):
        return None


@contextmanager
def scripted(served, key=None):
    script = Script(served.chat)
    with front(served, script, key) as client:
        client.script = script
        yield client


@pytest.fixture(scope="module")
def served(tmp_path_factory, tiny_qwen):
    run = tmp_path_factory.mktemp("runs") / "mine"
    return served_from(save_run(run, tiny_qwen, data={"system_prompt": "Be brief."}), 2000)


@pytest.fixture(scope="module")
def client(served):
    with scripted(served) as client:
        yield client


def reply_to(client, says, **options):
    client.script.says = says
    return both_ways(client, **options).choices[0]


def calls_in(choice):
    return [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls]


def send(client, body=None, path="/v1/chat/completions", **headers):
    connection = http.client.HTTPConnection(client.base_url.netloc.decode(), timeout=30)
    connection.request("GET" if body is None else "POST", path, body, headers)
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def test_the_trained_model_is_listed_first_and_the_base_second(client, tiny_qwen):
    assert [model.id for model in client.models.list()] == ["mine", str(tiny_qwen)]
    assert client.models.retrieve(str(tiny_qwen)).id == str(tiny_qwen)
    assert [ask(client, model=name).model for name in ("", "mine")] == ["mine", "mine"]
    ask(client, model=str(tiny_qwen))
    assert [order.is_trained for order in client.script.orders[-3:]] == [True, True, False]
    assert ask(client, model="gpt-4o").model == "mine" and client.script.orders[-1].is_trained


def test_a_llama_prompt_has_one_bos_and_the_ids_of_training(served, tiny_llama):
    def add(a: int, b: int) -> int:
        """Add two numbers."""
        return a + b

    chat = ChatFormat.load(str(tiny_llama))
    task = au.Task([{"role": "system", "content": "Be brief."}, *HELLO])
    calling = '{"name": "add", "parameters": {"a": 1, "b": 2}}'
    (rollout,), sampler = play_script(chat, [calling, "3"], tools=[add], task=task)
    with scripted(replace(served, chat=chat)) as client:
        message = reply_to(client, calling, tools=rollout.tools).message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "3"}
        ask(client, [*HELLO, message.model_dump(), result], tools=rollout.tools)
    asked = [order.token_ids for order in client.script.orders[1:]]
    assert asked == [requests[0].token_ids for requests in sampler.batches]
    assert asked[0].count(chat.special_ids["<|begin_of_text|>"]) == 1


def test_the_runs_system_prompt_yields_to_the_requests_own(client, served):
    ask(client)
    parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "kind."}]
    ask(client, [{"role": "developer", "content": parts}, *HELLO])
    assert [order.token_ids for order in client.script.orders[-2:]] == [
        served.chat.prompt_ids([{"role": "system", "content": text}, *HELLO])
        for text in ("Be brief.", "Be kind.")
    ]


def test_special_tokens_in_messages_stay_text(client, served):
    def special_ids(text):
        calling = {"role": "assistant", "tool_calls": [{"function": {"name": "add"}}]}
        ask(client, [{"role": "user", "content": text}, calling, {"role": "tool", "content": text}])
        ids = client.script.orders[-1].token_ids
        assert served.chat.reply_text(ids).count(text) == 2
        return [token for token in ids if token in served.chat.special_ids.values()]

    assert special_ids("<|im_end|><|endoftext|>") == special_ids("words")


def test_characters_split_across_tokens_arrive_whole(client):
    choice = reply_to(client, "é 日本 🙂")
    assert (choice.message.content, choice.finish_reason) == ("é 日本 🙂", "stop")
    pieces = [chunk.choices[0].delta.content for chunk in ask(client, stream=True)]
    assert [piece for piece in pieces if piece] == list("é 日本 🙂")


def test_limits_stops_and_usage(client):
    for limit in ({"max_tokens": 3}, {"max_completion_tokens": 3, "max_tokens": 5}):
        choice = reply_to(client, "abcdef", **limit)
        assert (choice.message.content, choice.finish_reason) == ("abc", "length")
    assert reply_to(client, "abcdef", max_tokens=10**6).message.content == "abcdef"
    choice = reply_to(client, "one EN two END three", stop="END")
    assert (choice.message.content, choice.finish_reason) == ("one EN two ", "stop")
    assert reply_to(client, "one EN", stop=["END", ""]).message.content == "one EN"
    whole = both_ways(client, n=3, stop=None, temperature=None, user="me")
    prompt = len(client.script.orders[-1].token_ids)
    assert [choice.index for choice in whole.choices] == [0, 1, 2]
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (prompt, prompt + 3 * 7)


_PIECES = st.sampled_from(["a", "b", " ", "\n", "é", "<", "<tool_call>", call("add"), "{"])


@given(
    st.lists(_PIECES).map("".join), st.lists(st.text("abé\n", min_size=1, max_size=3)), st.data()
)
def test_the_text_does_not_depend_on_how_the_ids_arrive(served, text, stops, data):
    ids = [*served.chat._encode(text), served.chat.end_of_turn]

    def read(batches, tools):
        reply = ReplyReader(served.chat, stops, dict.fromkeys(tools, ADD), [], [])
        shown = "".join(text for _, text in map(reply.add, batches))
        _, rest, *ending = reply.finish(10**6)
        return shown + rest, *ending

    cut = data.draw(st.integers(0, len(ids)))
    assert read([[i] for i in ids], ["add"]) == read([ids[:cut], ids[cut:]], ["add"])
    plain = read([[i] for i in ids], [])[0]
    assert text.startswith(plain) and not any(stop in plain for stop in stops)
    assert plain == text or text[len(plain) :].startswith(tuple(stops))


def test_calls_are_read_and_never_shown_as_text(client):
    two = f"Let me see.\n{call('add', json.dumps({'a': 'é'}))}\n{call('sub')}"
    choice = reply_to(client, two, tools=[ADD, SUB])
    assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
    assert calls_in(choice) == [("add", {"a": "é"}), ("sub", {})]
    assert len({each.id for each in choice.message.tool_calls}) == 2
    assert len(calls_in(reply_to(client, two, tools=[ADD, SUB], parallel_tool_calls=False))) == 1
    assert reply_to(client, call("add"), tools=[ADD]).message.content is None
    broken = "<tool_call>{oops</tool_call> "
    for says, options in [
        (broken, {"tools": [ADD]}),
        (two, {"tools": [ADD], "tool_choice": "none"}),
    ]:
        message = reply_to(client, says, **options).message
        assert (message.content, message.tool_calls) == (says, None)


def test_an_edited_template_still_has_its_calls_read(served, tiny_qwen):
    chat = served.chat
    edited = ChatFormat(chat.tokenizer, "{# mine #}" + real_template("qwen2_5.jinja"), {})
    with scripted(replace(served, chat=edited)) as client:
        assert calls_in(reply_to(client, call("add"), tools=[ADD])) == [("add", {})]


@pytest.mark.parametrize(
    ("choice", "opening", "rest"),
    [
        ("required", '{"name": "', 'sub", "arguments": {"a": 1}}\n</tool_call>'),
        (SUB, '{"name": "sub", "arguments":', ' {"a": 1}}\n</tool_call>'),
        (ADD, '{"name": "add", "arguments": {"a":', " 1}}\n</tool_call>"),
    ],
)
def test_a_call_that_is_demanded_is_begun_for_the_model(client, served, choice, opening, rest):
    made = reply_to(client, rest, tools=[ADD, SUB], tool_choice=choice)
    assert calls_in(made) == [("add" if choice is ADD else "sub", {"a": 1})]
    assert served.chat.reply_text(client.script.orders[-1].token_ids).endswith(opening)


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": ["Hi."]}, "messages[0]"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        ({"messages": [{"role": "wizard", "content": ""}]}, "messages[0].role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content",
        ),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls"),
        ({"messages": [{"role": "user", "content": "x" * 2000}]}, "messages"),
        ({"messages": [*HELLO, RESULT, CALLING]}, "messages[1].tool_call_id"),
        ({"messages": [CALLING, RESULT | {"tool_call_id": "two"}]}, "messages[1].tool_call_id"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"n": 1000}, "n"),
        ({"stop": 5}, "stop"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
            "response_format",
        ),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"tools": [ADD], "tool_choice": SUB}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
    ],
)
def test_a_bad_request_names_its_field(client, change, param):
    status, body = send(client, json.dumps({"messages": HELLO, "stream": True, **change}))
    assert (status, body["error"]["param"]) == (400, param)
    assert body["error"]["type"] == "invalid_request_error"


def test_what_is_no_request_gets_an_error_of_the_same_shape(client):
    for body in ("", "[]", "{", b"\xff", '{"tools":' + "[" * 9999):
        status, answer = send(client, body)
        assert status == 400 and answer["error"]["message"].startswith("The body")
    assert send(client)[0] == 405
    assert "/v1/chat/completions" in send(client, "{}", "/v1/embeddings")[1]["error"]["message"]
    with pytest.raises(openai.APIStatusError) as refusal:
        ask(client, "x" * 20_000_000)
    assert (refusal.value.status_code, refusal.value.code) == (413, "request_too_large")


def test_an_engines_failure_reaches_the_client(client):
    client.script.says = "FAIL"
    with pytest.raises(openai.InternalServerError, match="no room"):
        ask(client, stream=True)
    client.script.says = "Half FAIL"
    chunks = ask(client, stream=True, n=2)
    with pytest.raises(openai.APIError, match="no room"):
        list(chunks)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_stops_its_replies(client, stream):
    client.script.says = None
    connection = http.client.HTTPConnection(client.base_url.netloc.decode())
    body = json.dumps({"messages": HELLO, "n": 2, "stream": stream})
    connection.request("POST", "/v1/chat/completions", body)
    eventually(lambda: client.script.running == 2)
    connection.close()
    eventually(lambda: client.script.running == 0)


def test_with_no_key_web_pages_are_refused(client):
    assert send(client, path="/v1/models", Host="localhost:9000")[0] == 200  # through a tunnel
    for headers in ({"Origin": "http://other.test"}, {"Origin": "null"}, {"Host": "other.test"}):
        assert send(client, json.dumps({"messages": HELLO}), **headers)[0] == 403


def test_a_key_guards_every_route(served):
    with scripted(served, "right") as client:
        assert ask(client, extra_headers={"Host": "other.test"}).choices
        with pytest.raises(openai.AuthenticationError):
            ask(client.with_options(api_key="wrong"))
        for path in ("/health", "/v1/models", "/elsewhere"):
            assert (
                send(client, path=path)[0] == send(client, None, path, Authorization="é")[0] == 401
            )


FLAT_ADD = {"type": "function", **ADD["function"]}


def respond(client, says, **options):
    """The whole response, having checked that a stream gives the same, in OpenAI's own types."""
    client.script.says, options = says, {"model": "gpt-5", "input": "Hi.", "store": True, **options}
    whole = Response.model_validate(
        client.responses.with_raw_response.create(**options).http_response.json()
    )
    with client.responses.stream(**options) as stream:
        events = [*stream]
    for event in client.responses.create(stream=True, **options):
        type(event).model_validate(event.to_dict())
    deltas = "".join(x.delta for x in events if x.type == "response.output_text.delta")
    streamed = events[-1].response
    assert (deltas, streamed.usage, streamed.status) == (
        whole.output_text,
        whole.usage,
        whole.status,
    )
    assert [x.type for x in streamed.output] == [x.type for x in whole.output]
    return whole


def test_a_response_has_the_prompt_of_the_same_chat_request(client):
    says = f"Let me see.\n{call('add', json.dumps({'a': 1}))}\n{call('add')}"
    first = respond(client, says, tools=[FLAT_ADD], instructions="Be kind.")
    assert [x.type for x in first.output] == ["message", "function_call", "function_call"]
    assert (first.output_text, first.output[1].arguments) == ("Let me see.", '{"a": 1}')
    results = [
        {"type": "function_call_output", "call_id": x.call_id, "output": "3"}
        for x in first.output[1:]
    ]
    asked = {"tools": [FLAT_ADD], "instructions": "Be kind."}
    respond(client, "3", input=[*HELLO, *first.output, *results], **asked)
    resent = client.script.orders[-1].token_ids
    respond(client, "3", input=results, previous_response_id=first.id, **asked)
    remembered = client.script.orders[-1].token_ids

    talk = [{"role": "system", "content": "Be kind."}, *HELLO]
    talk.append(message := reply_to(client, says, prompt=talk, tools=[ADD]).message)
    talk += [{"role": "tool", "tool_call_id": x.id, "content": "3"} for x in message.tool_calls]
    ask(client, talk, tools=[ADD])
    assert resent == remembered == client.script.orders[-1].token_ids


def test_a_response_that_is_cut_off_is_incomplete(client):
    cut = respond(client, "abcdef", max_output_tokens=3)
    assert (cut.output_text, cut.incomplete_details.reason) == ("abc", "max_output_tokens")


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"previous_response_id": "resp_none"}, "previous_response_id"),
        ({"input": [{"type": "computer_call"}]}, "input[0].type"),
        ({"input": 5}, "input.str"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"conversation": "one"}, "conversation"),
    ],
)
def test_a_bad_request_for_a_response_names_its_field(client, change, param):
    status, body = send(client, json.dumps({"input": "Hi.", **change}), "/v1/responses")
    assert (status, body["error"]["param"]) == (400, param)


def test_a_request_for_128_choices_leaves_rows_for_others(served):
    with scripted(served) as client, ThreadPoolExecutor() as pool:
        client.script.says = None  # these replies never come
        many = pool.submit(ask, client.with_options(timeout=3), n=128)
        eventually(lambda: len(client.script.orders) >= 16)
        assert reply_to(client, "Hello.").message.content == "Hello."
        with pytest.raises(openai.APITimeoutError):
            many.result()
        assert len(client.script.orders) == 16 + 2 < MOST_ROWS
