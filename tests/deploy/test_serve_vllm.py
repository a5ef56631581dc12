"""The vllm backend, as far as it goes without a GPU."""

import http.client
import itertools
import json
import os
import signal
import sys
from pathlib import Path

import openai
import pytest

from art_unsloth.backends.vllm_server import server_process
from art_unsloth.deploy.serve import server as served_module
from art_unsloth.deploy.serve.server import ApiServer, Served
from art_unsloth.deploy.serve.vllm_engine import vllm_engine, vllm_options
from art_unsloth.errors import RunError
from art_unsloth.rollout.api import listen
from art_unsloth.runs.trained import Trained
from tests.deploy.serving import ask, both_ways, front, save_run


@pytest.fixture
def served(tmp_path, tiny_qwen, monkeypatch):
    monkeypatch.setattr(served_module, "nvidia_gpus", lambda: ["a GPU"])
    run = save_run(tmp_path / "a,b=c", tiny_qwen, model={"load_in_4bit": True})
    return Served.load(Trained.find(run), "auto", None)


@pytest.fixture
def record(tmp_path, monkeypatch):
    """The pretended program's arguments, and then its requests, a line each."""
    program, record = tmp_path / "vllm", tmp_path / "record.jsonl"
    source = Path(__file__).with_name("pretend_vllm.py")
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{source}" "$@"\n')
    program.chmod(0o755)
    monkeypatch.setattr(server_process, "find_vllm", lambda: str(program))
    monkeypatch.setenv("PRETEND_VLLM_RECORD", str(record))
    return lambda: [json.loads(line) for line in record.read_text().splitlines()]


@pytest.mark.parametrize(
    ("free", "asked", "shares"),
    [(6912, None, ["0.750"]), (6912, 0.5, ["0.5"]), ("[N/A]", None, [])],
)
def test_vllm_is_not_asked_for_what_a_desktop_holds(
    served, tmp_path, monkeypatch, free, asked, shares
):
    answers = f"*free) echo '0, GPU-0, {free}';; *) echo '0, GPU-0, RTX, 8192, 8.6, 580.1';;"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\ncase $1 in {answers} esac")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    served.config.model.gpu_memory_utilization = asked
    options = itertools.pairwise(vllm_options(served))
    assert [value for name, value in options if name == "--gpu-memory-utilization"] == shares


@pytest.mark.slow
def test_vllm_is_started_guarded_asked_and_missed_when_it_ends(served, record, tiny_qwen):
    assert served.backend == "vllm"
    with vllm_engine(served) as engine:
        with front(served, engine) as client:
            said = [
                both_ways(client, model=model.id, logit_bias={"5": 1}).choices[0].message.content
                for model in client.models.list()
            ]
            assert said == ["trained ✓", "base ✓"]
            with pytest.raises(openai.BadRequestError, match="no grammar"):
                ask(client, response_format={"type": "json_object"})

        args, request, *_ = record()
        assert (args["model_tag"], args["host"]) == (str(tiny_qwen), "127.0.0.1")
        assert args["enable_lora"] and args["lora_modules"] == {
            "trained": str(served.adapter.weights.parent)
        }
        assert (args["max_lora_rank"], args["quantization"]) == (16, "bitsandbytes")
        assert (args["max_model_len"], args["generation_config"]) == (4096, "vllm")
        assert args["key"] not in str(args["argv"])
        assert request["prompt"] == served.chat.prompt_ids([{"role": "user", "content": "Hi."}])
        assert served.chat.end_of_turn in request["stop_token_ids"]

        for key, status in [("", 401), (args["key"], 200)]:
            connection = http.client.HTTPConnection("127.0.0.1", args["port"])
            connection.request("POST", "/invocations", headers={"Authorization": f"Bearer {key}"})
            assert connection.getresponse().status == status

        os.kill(args["pid"], signal.SIGKILL)
        with listen("127.0.0.1", 0) as listener, pytest.raises(RunError, match="vLLM has ended"):
            ApiServer(served, engine, None).answer(listener)


def test_4_bit_weights_are_served_in_float16_on_a_t4(served, gpus_listed):
    gpus_listed(("Tesla T4", 15, 7.5))
    options = dict(itertools.pairwise(vllm_options(served)))
    assert options["--worker-extension-cls"].endswith("float16_worker.Extension")


def test_a_run_that_did_without_vllm_is_served_without_it(tmp_path, tiny_qwen, gpus_listed):
    gpus_listed(("RTX", 8, 8.6))
    run = save_run(tmp_path / "run", tiny_qwen, model={"sampler": "torch"})
    assert Served.load(Trained.find(run), "auto", None).backend == "torch"
