"""GGUF files, on their own and in real llama.cpp."""

import json
import shutil
import urllib.request

import gguf
import pytest
import torch

import art_unsloth as au
from art_unsloth.deploy.exports import gguf_file
from art_unsloth.deploy.exports.tokenizer_files import tokens_in_llama_cpp
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.chat_files import load_tokenizer
from art_unsloth.teacher.llama_server import llama_server
from tests.deploy.export_runs import edit_json, load, write_run
from tests.deploy.export_tokenizers import RULES, TEXT, save_model_with_merges
from tests.llama_cpp import write_gguf
from tests.tiny_models import save_tiny_model

needs_llama_cpp = pytest.mark.skipif(
    not all(map(shutil.which, ("llama-server", "llama-tokenize", "llama-quantize"))),
    reason="needs llama.cpp's programs on PATH",
)
TALK = [{"role": "user", "content": TEXT * 3}]
OPTIONS = ["-t", 1, "-c", 2048, "-np", 1]


def post(server, path, **body):
    headers = {"Authorization": f"Bearer {server.key}", "Content-Type": "application/json"}
    request = urllib.request.Request(server.url + path, json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


def scaled(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **more}}


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "config", "quantization", "tolerance"),
    [
        ("qwen2", {}, "F16", 0.03),
        ("llama", {}, "F16", 0.03),
        ("qwen3", {}, "F16", 0.03),
        ("smollm3", {}, "F16", 0.03),
        ("llama", {"intermediate_size": 200}, "Q8_0", 0.2),
        ("qwen2", scaled("yarn", original_max_position_embeddings=1024), "F32", 0.03),
        ("llama", {"attention_bias": True, "head_dim": 64, **scaled("linear")}, "BF16", 0.1),
    ],
)
def test_llama_cpp_gives_the_tokens_and_logits_of_transformers(
    family, config, quantization, tolerance, tmp_path
):
    rule = "qwen2" if "qwen" in family else "llama-bpe"
    base = save_model_with_merges(tmp_path / "base", family, rule, **config)
    run = write_run(tmp_path / "run", base)
    done = au.export(run, "gguf", tmp_path / "out.gguf", quantization=quantization)
    assert not done.check.notes
    ids = ChatFormat.load(str(base)).prompt_ids(TALK)
    with llama_server(done.path, OPTIONS) as server:
        prompt = post(server, "/apply-template", messages=TALK)["prompt"]
        assert post(server, "/tokenize", content=prompt, add_special=True)["tokens"] == ids
        # It gives probabilities only with a token that is whole text.
        letter = [[load_tokenizer(str(base)).token_to_id("a"), 99]]
        answer = post(server, "/completion", prompt=ids, n_predict=1, n_probs=40, logit_bias=letter)
    top = answer["completion_probabilities"][0]["top_logprobs"]
    theirs = torch.tensor([each["logprob"] for each in top])

    @torch.no_grad()
    def gap_to(model):
        ours = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
        return (ours[[each["id"] for each in top]] - theirs).abs().max()

    assert gap_to(load(base, run / "adapter")) < tolerance < gap_to(load(base)) / 2


@needs_llama_cpp
@pytest.mark.parametrize("rule", ["qwen2", "llama-bpe", "smollm", "gpt-2", "sentencepiece"])
def test_llama_cpp_splits_text_by_the_tokenizers_own_rule(rule, tmp_path):
    base = save_model_with_merges(tmp_path / "base", "llama", rule)
    text, tokenizer = f"{TEXT}<|eot_id|>{TEXT}", load_tokenizer(str(base))
    ours = tokenizer.encode(text, add_special_tokens=False).ids
    file = write_gguf(base, tmp_path / "base.gguf")
    assert tokens_in_llama_cpp(file, text) == ours
    for other in RULES.keys() - {rule}:  # or the text could not tell them apart
        tokenizer.pre_tokenizer = RULES[other]
        assert tokenizer.encode(text, add_special_tokens=False).ids != ours


@needs_llama_cpp
def test_a_wrong_rule_is_noticed_where_llama_cpp_is_installed(tmp_path, monkeypatch):
    run = write_run(
        tmp_path / "run", save_model_with_merges(tmp_path / "b", "qwen2", "qwen2"), system=TEXT
    )
    write = gguf.GGUFWriter.add_tokenizer_pre
    monkeypatch.setattr(gguf.GGUFWriter, "add_tokenizer_pre", lambda self, _: write(self, "gpt-2"))
    assert "other tokens" in au.export(run, "gguf", tmp_path / "out.gguf").check.notes[0]


@needs_llama_cpp
def test_a_base_model_stops_at_its_templates_end_of_turn(tiny_qwen, tmp_path):
    base = shutil.copytree(tiny_qwen, tmp_path / "base")
    for name in ("tokenizer.json", "chat_template.jinja"):  # llama.cpp knows <|im_end|> by name
        (base / name).write_text((base / name).read_text().replace("<|im_end|>", "<|over|>"))
    edit_json(base / "tokenizer_config.json", eos_token="<|endoftext|>")
    edit_json(base / "generation_config.json", eos_token_id=None)
    file = au.export(write_run(tmp_path / "run", base), "gguf", tmp_path / "out.gguf").path
    with llama_server(file, OPTIONS) as server:
        for token, stop in (("<|over|>", "eos"), ("<|endoftext|>", "eos"), ("a", "limit")):
            bias = [[load_tokenizer(str(base)).token_to_id(token), 99]]
            answer = post(server, "/completion", prompt="Hi", n_predict=3, logit_bias=bias)
            assert answer["stop_type"] == stop


@needs_llama_cpp
def test_llama_server_keeps_only_the_last_prompt(tiny_qwen, tmp_path):
    with llama_server(write_gguf(tiny_qwen, tmp_path / "base.gguf"), OPTIONS) as server:
        reused = [
            post(server, "/completion", prompt=[id_] * 50, n_predict=1, logit_bias=[[id_, 99]])
            for id_ in (70, 71, 70, 70)
        ]
    assert [answer["timings"]["cache_n"] for answer in reused] == [0, 0, 0, 49]


@needs_llama_cpp
def test_q4_k_m_is_made_by_llama_cpp_and_checked(tmp_path):
    base = save_tiny_model(tmp_path / "base", "llama", hidden_size=256)
    run = write_run(tmp_path / "run", base)
    done = au.export(run, "gguf", tmp_path / "out" / "q4.gguf", quantization="q4_k_m")
    assert {"Q4_K", "Q6_K"} <= {t.tensor_type.name for t in gguf.GGUFReader(done.path).tensors}
    assert 0.8 < done.check.survived < 1.2
    assert sorted(file.name for file in done.path.parent.iterdir()) == ["q4.gguf", "q4.md"]


def test_f16_and_q8_0_need_no_llama_cpp(tiny_llama, tmp_path, monkeypatch):
    run = write_run(tmp_path / "run", tiny_llama)
    monkeypatch.setenv("PATH", str(tmp_path))
    for asked, stored in ((None, "F16"), ("q8_0", "Q8_0")):
        done = au.export(run, "gguf", tmp_path / f"{stored}.gguf", quantization=asked)
        assert {t.tensor_type.name for t in gguf.GGUFReader(done.path).tensors} == {"F32", stored}
        assert done.check.survived == pytest.approx(1, abs=0.03)
    with pytest.raises(au.InputError, match=r"(?s)llama-quantize is not on PATH.*Q8_0 need no"):
        au.export(run, "gguf", tmp_path / "q4.gguf", quantization="Q4_K_M")


def test_a_file_in_the_wrong_rotary_layout_fails_its_check(tiny_llama, tmp_path, monkeypatch):
    run, real = write_run(tmp_path / "run", tiny_llama, 0.003), gguf_file.reordered

    def only_when_reading(config, name, weight, back=False):
        return real(config, name, weight, back) if back else weight

    monkeypatch.setattr(gguf_file, "reordered", only_when_reading)
    with pytest.raises(au.RunError, match="like neither"):
        au.export(run, "gguf", tmp_path / "out.gguf")


@pytest.mark.parametrize(
    ("rule", "config", "said"),
    [("unknown", {}, "splits text by a rule"), ("gpt-2", {"hidden_act": "gelu"}, "activation")],
)
def test_what_llama_cpp_would_run_differently_is_refused(rule, config, said, tmp_path):
    base = save_model_with_merges(tmp_path / "base", "llama", rule, **config)
    with pytest.raises(au.InputError, match=said):
        au.export(write_run(tmp_path / "run", base), "gguf", tmp_path / "out.gguf")
