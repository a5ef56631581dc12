"""Exports and `serve` run a model as its evaluation did."""

import re
import shutil

import pytest
from transformers import AutoModelForCausalLM

import art_unsloth as au
from art_unsloth.teacher.llama_server import llama_server
from art_unsloth.types import Sampling
from tests.deploy.export_runs import edit_json
from tests.deploy.serving import ask, served_from
from tests.deploy.test_export_gguf import OPTIONS, needs_llama_cpp, post
from tests.deploy.test_serve_front import HELLO, scripted
from tests.runs_on_disk import letters, short_run

SYSTEM = {"role": "system", "content": "Answer in French."}


@pytest.fixture(scope="module", params=[0, 0.5], ids=["greedy", "sampled"])
def measured(request, tiny_qwen, tmp_path_factory):
    """A run and its sampling. The model's own settings are Qwen2.5's, and training's are others."""
    folder = tmp_path_factory.mktemp("measured")
    model = shutil.copytree(tiny_qwen, folder / "model")
    own = {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20}
    edit_json(model / "generation_config.json", **own, repetition_penalty=1.1)
    config = short_run(
        model, grpo__max_steps=1, grpo__top_k=40, eval__temperature=request.param or None
    )
    tasks = [au.Task([SYSTEM, {"role": "user", "content": f"Say {n}."}]) for n in range(20)]
    run = au.train(config, tasks=tasks, rewards=[letters], output_dir=folder / "run")
    return run.folder, Sampling(request.param, top_k=40) if request.param else Sampling(0)


def test_transformers_decodes_a_merged_export_as_it_was_measured(measured, tmp_path):
    run, sampling = measured
    done = au.export(run, "merged", tmp_path / "out")
    own = AutoModelForCausalLM.from_pretrained(done.path).generation_config
    assert (own.do_sample, own.repetition_penalty) == (bool(sampling.temperature), 1)
    if sampling.temperature:
        assert Sampling(own.temperature, own.top_p, own.top_k) == sampling
    how = "at temperature 0.5, top-k 40" if sampling.temperature else "greedily"
    assert f"let it answer {how}, with up to 12 tokens" in done.card.read_text()


@needs_llama_cpp
def test_so_do_llama_cpp_and_the_modelfile(measured, tmp_path):
    run, sampling = measured
    folder = au.export(run, "ollama", tmp_path / "out").path
    stated = dict(re.findall(r"PARAMETER (\w+) (.*)", (folder / "Modelfile").read_text()))
    with llama_server(folder / "model.gguf", OPTIONS) as server:
        letter = [[ord("a") - ord("!"), 99]]  # so that the reply is whole text
        answer = post(server, "/completion", prompt="Hi", n_predict=1, logit_bias=letter)
    used = answer["generation_settings"]
    assert float(stated["temperature"]) == used["temperature"] == sampling.temperature
    assert int(stated.get("top_k", 0)) == used["top_k"] == sampling.top_k


def test_serve_takes_that_decoding_and_the_system_message_of_all_the_tasks(measured):
    run, sampling = measured
    served = served_from(run)
    with scripted(served) as client:
        ask(client, HELLO, temperature=None)
        ask(client, HELLO, temperature=1.5)
    default, asked = client.script.orders
    assert (default.sampling, asked.sampling.temperature) == (sampling, 1.5)
    assert default.token_ids == served.chat.prompt_ids([SYSTEM, *HELLO])
