"""Real models behind the server, on the portable backend."""

import json
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Literal

import openai
import pydantic
import pytest

from art_unsloth.cli import main
from art_unsloth.deploy.serve import KEY_VARIABLE, portable_engine
from art_unsloth.deploy.serve.portable_engine import PortableEngine
from art_unsloth.deploy.serve.server import Served
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.runs.trained import Trained
from tests.deploy.serving import (
    ADD,
    ask,
    both_ways,
    client_of,
    command,
    eventually,
    front,
    save_run,
    served_from,
)


@contextmanager
def serving(run):
    served = served_from(run)
    with closing(PortableEngine(served)) as engine, front(served, engine) as client:
        client.served, client.engine = served, engine
        client.endless = dict.fromkeys(map(str, served.chat.stop_ids), -100)
        yield client


@pytest.fixture(scope="module", params=["auto", "sdpa"], ids=["tuned", "plain"])
def client(request, tmp_path_factory, tiny_llama):
    run = tmp_path_factory.mktemp("runs") / "mine"
    with serving(save_run(run, tiny_llama, model={"attn_implementation": request.param})) as client:
        yield client


def text_of(completion):
    return completion.choices[0].message.content


def test_both_models_write_what_transformers_writes(client, tiny_llama):
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    chat = client.served.chat
    ids = torch.tensor([chat.prompt_ids([{"role": "user", "content": "Hi."}])])

    def greedy(model):
        written = model.generate(input_ids=ids, max_new_tokens=20, do_sample=False)
        return chat.reply_text(written[0, ids.shape[1] :].tolist())

    model = AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.float32)
    base = greedy(model)
    trained = greedy(PeftModel.from_pretrained(model, client.served.adapter.weights.parent))
    assert base != trained
    for name, expected in [("mine", trained), (str(tiny_llama), base), ("mine", trained)]:
        assert text_of(both_ways(client, model=name, temperature=0, max_tokens=20)) == expected


def test_a_seed_repeats_and_choices_differ(client):
    seeded = both_ways(client, seed=7, n=3, max_tokens=20, temperature=1)
    assert len({choice.message.content for choice in seeded.choices}) == 3
    assert len({text_of(ask(client, max_tokens=20, temperature=1)) for _ in range(2)}) == 2


def test_16_clients_at_once_get_their_own_answers(client, tiny_llama, monkeypatch):
    monkeypatch.setattr(portable_engine, "MOST_ROWS", 5)  # so some wait, and join as others leave

    def one(number):
        options = {"model": ["mine", str(tiny_llama)][number % 2], "seed": number % 3}
        options |= {"temperature": number % 4 / 3, "max_tokens": 10 + 2 * number}
        prompt = f"{number} " * number
        if number % 3:
            return text_of(ask(client, prompt, **options))
        chunks = ask(client, prompt, stream=True, **options)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    alone = list(map(one, range(16)))
    with ThreadPoolExecutor(16) as clients:
        assert list(clients.map(one, range(16))) == alone
    assert len(set(alone)) == 16


@pytest.mark.parametrize(
    ("of_the_run", "asked", "width", "expected"),
    [
        ("auto", None, 576, "float32"),
        ("auto", None, 3584, "auto"),
        ("auto", "bfloat16", 576, "bfloat16"),
        ("bfloat16", None, 576, "bfloat16"),
    ],
)
def test_a_small_model_on_a_cpu_is_served_in_float32_unless_told_otherwise(
    tmp_path, tiny_qwen, of_the_run, asked, width, expected
):
    model = shutil.copytree(tiny_qwen, tmp_path / "base")
    run = save_run(tmp_path / "run", model, model={"dtype": of_the_run, "device": "cpu"})
    settings = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(settings | {"hidden_size": width}))
    assert Served.load(Trained.find(run), "auto", None, asked).config.model.dtype == expected


def test_a_short_reply_overtakes_a_long_one_which_stops_when_its_client_leaves(client):
    batch = client.engine._batches[True]
    with ask(client, stream=True, logit_bias=client.endless):
        (long,) = batch._rows
        assert ask(client, max_tokens=2).choices
        assert not long.is_over
    eventually(lambda: not batch.has_work)
    assert len(long.drawn) < long.generation.max_tokens


def test_biases_and_penalties_apply(client):
    favoured = {str(client.served.chat._encode("x")[0]): 12}
    options = {"logit_bias": favoured, "temperature": 1e-30, "max_tokens": 12}
    assert text_of(ask(client, **options)) == "x" * 12
    assert text_of(ask(client, frequency_penalty=2, **options)).count("x") < 12


def test_even_a_random_model_keeps_to_a_schema(client):
    class Verdict(pydantic.BaseModel, extra="forbid"):
        mood: Literal["glad", "sad"]
        is_sure: bool

    asked = {"model": "", "temperature": 1}
    hello = [{"role": "user", "content": "Hi."}]
    for tools in ([], [ADD]):
        chat = client.chat.completions.create(
            messages=hello,
            tools=tools,
            max_tokens=60,
            response_format={
                "type": "json_schema",
                "json_schema": {"schema": Verdict.model_json_schema()},
            },
            **asked,
        )
        assert Verdict.model_validate_json(text_of(chat)).mood
    assert client.responses.parse(input="Hi.", text_format=Verdict, **asked).output_parsed.mood


def test_logprobs_are_those_of_transformers(client, tiny_llama):
    import torch
    from transformers import AutoModelForCausalLM

    asked = {"model": str(tiny_llama), "logprobs": True, "top_logprobs": 3, "max_tokens": 5}
    (choice,) = ask(client, **asked).choices
    listed = choice.logprobs.content
    ids = torch.tensor([client.served.chat.prompt_ids([{"role": "user", "content": "Hi."}])])
    model = AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.float32)
    wanted = model(ids).logits[0, -1].log_softmax(-1).topk(3).values.tolist()
    assert [x.logprob for x in listed[0].top_logprobs] == pytest.approx(wanted, abs=1e-4)
    assert listed[0].logprob == listed[0].top_logprobs[0].logprob and len(listed) == 5
    chunks = [x.choices[0].logprobs for x in ask(client, stream=True, **asked)]
    assert [x.bytes for each in chunks if each for x in each.content] == [x.bytes for x in listed]


def test_the_server_outlives_a_failed_batch(client, monkeypatch):
    def run_out(*_):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError):
        patch.setattr(portable_engine, "draw", run_out)
        ask(client)
    assert ask(client, max_tokens=2).choices


@pytest.mark.slow
def test_a_tool_call_round_trips_and_stops_at_an_end_of_turn_that_is_not_eos(tmp_path, tiny_qwen):
    model = shutil.copytree(tiny_qwen, tmp_path / "base")
    (model / "generation_config.json").unlink()
    settings = json.loads((model / "tokenizer_config.json").read_text())
    (model / "tokenizer_config.json").write_text(
        json.dumps(settings | {"eos_token": "<|endoftext|>"})
    )
    asking = {"role": "user", "content": "1 + 2?"}
    calls = [{"function": {"name": "add", "arguments": {"a": 1, "b": 2}}}]
    lesson = [
        asking,
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "content": "3"},
        {"role": "assistant", "content": "It is 3 ✓"},
    ]
    run = save_run(
        tmp_path / "run", model, [ChatFormat.load(str(model)).transcripts(lesson, [ADD])[0]]
    )
    with serving(run) as client:
        options = {"tools": [ADD], "temperature": 0, "max_tokens": 100}
        message = both_ways(client, [asking], **options).choices[0].message
        (made,) = message.tool_calls
        total = sum(json.loads(made.function.arguments).values())
        result = {"role": "tool", "tool_call_id": made.id, "content": str(total)}
        (choice,) = both_ways(client, [asking, message, result], **options).choices
    assert (choice.message.content, choice.finish_reason) == ("It is 3 ✓", "stop")


@pytest.mark.slow
def test_the_command_prints_its_address_keeps_its_key_and_ends_on_sigterm(tmp_path, tiny_qwen):
    run, key = save_run(tmp_path / "run", tiny_qwen), "made-up-key"
    with command(run, "--port", 0, **{KEY_VARIABLE: key}) as process:
        url = process.stdout.readline().strip()
        assert url.startswith("http://127.0.0.1:"), process.stderr.read()
        with pytest.raises(openai.AuthenticationError):
            client_of(url).models.list()
        endless = dict.fromkeys(map(str, served_from(run).chat.stop_ids), -100)
        with ask(client_of(url, key), stream=True, n=8, logit_bias=endless):
            process.send_signal(signal.SIGTERM)
            _, log = process.communicate(timeout=30)
    assert process.returncode == 0 and key not in log and "Traceback" not in log


def test_bad_options_are_explained_before_any_weights_load(
    tmp_path, tiny_qwen, capsys, monkeypatch
):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    run = save_run(tmp_path / "run", tiny_qwen)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for options, expected in [
            (["--port", str(taken.getsockname()[1])], "another --port"),
            (["--host", "0.0.0.0"], "needs an API key"),
            (["--api-key", "two words"], "cannot send"),
            (["--backend", "vllm"], "--backend torch"),
            (["--context-length", "5000"], "4096 or less"),
            (["--checkpoint", "7"], "no checkpoint 7"),
        ]:
            with pytest.raises(SystemExit) as ending:
                main(["serve", str(run), "--port", "0", *options])
            assert ending.value.code == 2 and expected in capsys.readouterr().err
