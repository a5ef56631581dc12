"""Whether real Ollama writes training's prompts from a Modelfile.

`pytest benchmarks/ollama_prompts.py`, with `ollama` on PATH. It is not among the tests, which have
llama.cpp: conda-forge's Ollama 0.24 fails or hangs when both are in one environment.
"""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request

import pytest

from art_unsloth.deploy.exports import export
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.chat_files import load_tokenizer
from tests.deploy.export_runs import write_run
from tests.deploy.test_export_ollama import AWKWARD
from tests.tiny_models import save_tiny_model

CALL = {"function": {"name": "add", "arguments": {"a": 1}}}
PARAMETERS = {"type": "object", "required": ["a"], "properties": {"a": {"type": "integer"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "?", "parameters": PARAMETERS}}
    for name in ("add", "negate")
]
CHAT = [{"role": role, "content": f"By the {role}."} for role in ("user", "assistant", "user")]
CALLS = [
    CHAT[0],
    {"role": "assistant", "content": "", "tool_calls": [CALL, CALL]},
    {"role": "tool", "content": 'It is "1".'},
    {"role": "tool", "content": "2"},
]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """A server of its own. Gives a function that creates a model, and one that calls the API."""
    if not shutil.which("ollama"):
        pytest.skip("needs ollama on PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    home = tmp_path_factory.mktemp("ollama")
    settings = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_HOST": host}
    options = {"env": settings | {"OLLAMA_NO_CLOUD": "1"}, "stderr": subprocess.DEVNULL}

    def create(folder):
        subprocess.run(["ollama", "create", "trained"], cwd=folder, check=True, **options)

    def chat(**body):
        body = {"model": "trained", "stream": False, "keep_alive": 0, **body}
        body["options"] = {"num_thread": 1, "num_predict": 1, "num_ctx": 4096}
        request = urllib.request.Request(f"http://{host}/api/chat", json.dumps(body).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=60
        ) as response:
            return json.load(response)

    with subprocess.Popen(["ollama", "serve"], **options) as server:
        try:
            while subprocess.run(["ollama", "list"], **options).returncode:
                assert server.poll() is None
                time.sleep(0.1)
            yield create, chat
        finally:
            server.kill()


@pytest.mark.parametrize(
    ("family", "system", "template"),
    [
        ("qwen2", AWKWARD, None),
        ("llama", 'Say "yes"', None),
        (
            "qwen2",
            None,
            "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
            "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
        ),
    ],
    ids=["qwen", "llama", "no tools"],
)
def test_ollama_writes_the_prompts_of_training(family, system, template, ollama, tmp_path):
    create, chat = ollama
    base = save_tiny_model(tmp_path / "base", family)
    if template:
        (base / "chat_template.jinja").write_text(template)
    create(
        export(write_run(tmp_path / "run", base, system=system), "ollama", tmp_path / "out").path
    )
    opening = [{"role": "system", "content": system}] if system else []
    chat_format, tokenizer = ChatFormat.load(str(base)), load_tokenizer(str(base))

    def both(messages, tools=(), opening=opening):
        theirs = chat(messages=messages, tools=tools, _debug_render_only=True, keep_alive=60)
        ids = chat_format.prompt_ids([*opening, *messages], tools)
        ours = tokenizer.decode(ids, skip_special_tokens=False).removeprefix("<|begin_of_text|>")
        return theirs["_debug_info"]["rendered_template"], ours

    for theirs, ours in (both(CHAT), both([{"role": "system", "content": "S"}, *CHAT], opening=[])):
        assert theirs == ours
    theirs, ours = both(CALLS, TOOLS)
    assert "".join(theirs.split()) == "".join(ours.split())  # Ollama writes JSON without spaces
    counted = chat(messages=CHAT)["prompt_eval_count"]
    assert counted == len(chat_format.prompt_ids([*opening, *CHAT]))  # so there is one BOS
