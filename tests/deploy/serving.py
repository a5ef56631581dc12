"""Runs to serve, and servers for them: in this process, or as the real command."""

import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import openai

from art_unsloth.deploy.serve.server import ApiServer, Served
from art_unsloth.rollout.api import listen, url_of
from art_unsloth.runs import files
from art_unsloth.runs.folder import RunFolder
from art_unsloth.runs.trained import Trained

ROOT = Path(__file__).parents[2]
ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "parameters": {"properties": {"a": {}, "b": {}}, "required": ["a"]},
    },
}


def save_run(path, model, lessons=(), /, **settings):
    """A finished run. Its adapter is random, or has learned the transcripts by heart."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    from art_unsloth.backends import adapter

    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    lora = LoraConfig(r=12, lora_alpha=24, target_modules="all-linear", init_lora_weights=False)
    trained = get_peft_model(base, lora)
    optimizer = torch.optim.Adam(adapter.parameters(trained).values(), lr=0.004)
    for lesson in [*lessons] * 120:
        ids = torch.tensor([lesson.prompt_ids + lesson.completion_ids])
        is_learned = torch.tensor([[0] * len(lesson.prompt_ids) + lesson.loss_mask]).bool()
        trained(ids, labels=ids.where(is_learned, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    folder = RunFolder(path)
    folder.adapter.mkdir(parents=True)
    adapter.save(trained, folder.adapter)
    files.write_json(folder.adapter / "step.json", {"step": 1})
    settings["model"] = {"name": str(model), "dtype": "float32", **settings.get("model", {})}
    files.write_json(folder.config, {"extends": "smol-demo", **settings})
    folder.record(status="finished", steps=1, started="2026-01-01T00:00:00+00:00")
    return path


def served_from(run, context_length=None):
    return Served.load(Trained.find(run), "torch", context_length)


def client_of(url, key=None):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0, http_client=direct)


@contextmanager
def front(served, engine, key=None):
    """Yields the official client."""
    server = ApiServer(served, engine, key)
    with listen("127.0.0.1", 0) as listener:
        url = f"{url_of('127.0.0.1', listener)}/v1"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with client_of(url, key) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def command(*arguments, **variables):
    with subprocess.Popen(
        [sys.executable, ROOT / "train_agent.py", "serve", *map(str, arguments)],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def ask(client, prompt="Hi.", model="", **options):
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return client.chat.completions.create(model=model, messages=messages, **options)


def both_ways(client, prompt="Hi.", **options):
    """The whole reply, having checked that the client assembles the same from a stream."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    whole, state = ask(client, prompt, **options), ChatCompletionStreamState()
    usage = {"include_usage": True}
    for chunk in ask(client, prompt, stream=True, stream_options=usage, **options):
        state.handle_chunk(chunk)
    assert _essence(state.current_completion_snapshot) == _essence(whole)
    return whole


def _essence(completion):
    return completion.usage, {
        each.index: (
            each.finish_reason,
            each.message.content or "",
            [(c.function.name, c.function.arguments) for c in each.message.tool_calls or ()],
        )
        for each in completion.choices
    }


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
