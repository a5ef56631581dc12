"""The adapter and merged formats in stock libraries, and the check that guards every format."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import art_unsloth as au
from art_unsloth.deploy.exports import weights as weights_module
from art_unsloth.rollout.chat import ChatFormat
from tests.deploy.export_runs import edit_json, gap, load, write_run
from tests.runs_on_disk import letters, read_json, short_run
from tests.tiny_models import save_tiny_model


@pytest.mark.parametrize("family", ["tiny_qwen", "tiny_llama"])
def test_stock_libraries_run_the_trained_model(family, request, tmp_path):
    model = request.getfixturevalue(family)
    run = write_run(tmp_path / "run", model)
    trained = load(model, run / "adapter")
    assert gap(trained, load(model)) > 0.5
    merged, adapter = (au.export(run, each, tmp_path / each) for each in ("merged", "adapter"))
    assert merged.check.survived == pytest.approx(1, abs=0.01)
    assert adapter.check.survived == pytest.approx(1)
    assert gap(trained, load(merged.path)) < 0.02
    peft = AutoPeftModelForCausalLM.from_pretrained(adapter.path, dtype=torch.float32)
    assert gap(trained, peft) < 1e-4
    weights = merged.path / "model.safetensors"
    assert {weight.dtype for weight in load_file(weights).values()} == {torch.float16}
    assert weights.stat().st_mode == merged.card.stat().st_mode
    talk = [{"role": "user", "content": "Hello"}]
    for folder in (merged.path, adapter.path):  # with exactly one BOS, if any
        tokenizer = AutoTokenizer.from_pretrained(folder)
        ids = tokenizer.apply_chat_template(talk, add_generation_prompt=True)["input_ids"]
        assert ids == ChatFormat.load(str(model)).prompt_ids(talk)


def save_bin_shards(model, folder):
    weights = model.state_dict()
    places = {name: f"pytorch_model-{i % 2}.bin" for i, name in enumerate(weights)}
    for file in set(places.values()):
        torch.save({n: w for n, w in weights.items() if places[n] == file}, folder / file)
    index = {"metadata": {}, "weight_map": places}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


LAYOUTS = {
    "shards": lambda model, folder: model.save_pretrained(folder, max_shard_size="200KB"),
    "bin": lambda model, folder: torch.save(model.state_dict(), folder / "pytorch_model.bin"),
    "bin shards": save_bin_shards,
    "no prefix": lambda m, folder: torch.save(m.model.state_dict(), folder / "pytorch_model.bin"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_the_base_merges_into_shards(layout, tiny_qwen, tmp_path, monkeypatch):
    base = shutil.copytree(tiny_qwen, tmp_path / "base")
    (base / "model.safetensors").unlink()
    LAYOUTS[layout](load(tiny_qwen), base)
    run = write_run(tmp_path / "run", base)
    monkeypatch.setattr(weights_module, "SHARD_BYTES", 300_000)
    out = au.export(run, "merged", tmp_path / "out", dtype="fp32").path
    sizes = [file.stat().st_size for file in out.glob("*.safetensors")]
    assert len(sizes) > 3
    assert max(sizes) < 305_000
    assert gap(load(out), load(tiny_qwen, run / "adapter")) < 1e-4


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_another_architecture_merges_but_is_no_gguf(tmp_path):
    base = save_tiny_model(tmp_path / "base", "qwen2", "gpt2")  # its layers are transposed
    run = write_run(tmp_path / "run", base, lora__target_modules=["c_attn", "c_proj"])
    out = au.export(run, "merged", tmp_path / "out").path
    assert gap(load(out), load(base, run / "adapter")) < 0.02
    with pytest.raises(au.InputError, match="and not gpt2"):
        au.export(run, "gguf", tmp_path / "out.gguf")


def test_an_adapter_from_4_bits_merges_into_the_weights_that_it_saw(tiny_qwen, tmp_path):
    run = write_run(tmp_path / "run", tiny_qwen, model__load_in_4bit=True)
    trained = load(tiny_qwen, run / "adapter", in_4bit=True)
    seen = au.export(run, "merged", tmp_path / "seen")
    assert gap(load(seen.path), trained) < 0.02
    original = au.export(run, "merged", tmp_path / "original", base_weights="original")
    assert gap(load(original.path), load(tiny_qwen, run / "adapter")) < 0.02
    assert original.check.drift > 50 * seen.check.drift
    assert "never saw" in original.card.read_text()


def test_a_base_that_is_stored_in_4_bits_is_unpacked(tiny_llama, tmp_path):
    base = shutil.copytree(tiny_llama, tmp_path / "base")
    load(tiny_llama, in_4bit=True).save_pretrained(base)
    run = write_run(tmp_path / "run", base, model__load_in_4bit=True)
    out = au.export(run, "merged", tmp_path / "out").path
    assert "quantization_config" not in read_json(out / "config.json")
    assert gap(load(out), load(base, run / "adapter")) < 0.02
    assert au.export(run, "gguf", tmp_path / "out.gguf").check.survived > 0.99
    with pytest.raises(au.InputError, match="no other weights"):
        au.export(run, "merged", tmp_path / "other", base_weights="original")


@pytest.mark.parametrize(
    "options",
    [
        {"format": "merged"},
        {"format": "gguf", "quantization": "Q8_0"},
    ],
)
def test_an_export_that_lost_the_adapter_fails(options, tiny_qwen, tmp_path, monkeypatch):
    run = write_run(tmp_path / "run", tiny_qwen, 0.003, model__load_in_4bit=True)
    assert au.export(run, out=tmp_path / "sound", **options).check.survived > 0.8
    monkeypatch.setattr(weights_module, "merged", lambda base, adapter: base)
    with pytest.raises(au.RunError, match="nearer to the base model"):
        au.export(run, out=tmp_path / "out", **options)
    assert not list(tmp_path.glob("*out*"))


def test_16_bit_weights_that_drown_an_adapter_from_4_bits_fail(tiny_qwen, tmp_path):
    run = write_run(tmp_path / "run", tiny_qwen, 0.001, model__load_in_4bit=True)
    with pytest.raises(au.RunError, match=r"(?s)nearer to the base.*--base-weights trained"):
        au.export(run, "merged", tmp_path / "out", base_weights="original")
    assert au.export(run, "merged", tmp_path / "out").check.survived > 0.9


def test_a_head_that_is_stored_beside_tied_embeddings_is_kept(tiny_qwen, tmp_path):
    base = shutil.copytree(tiny_qwen, tmp_path / "base")
    weights = load_file(base / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].flip(0)
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    edit_json(base / "config.json", tie_word_embeddings=True)
    edit_json(base / "generation_config.json", repetition_penalty=1.05)
    run = write_run(tmp_path / "run", base)
    out = au.export(run, "merged", tmp_path / "out").path
    assert gap(load(out), load(base, run / "adapter")) < 0.02
    assert read_json(out / "generation_config.json")["repetition_penalty"] == 1


def test_a_share_that_is_only_noise_is_not_given(tiny_qwen, tmp_path):
    run = write_run(tmp_path / "run", tiny_qwen, 3e-6)
    check = au.export(run, "gguf", tmp_path / "out.gguf", quantization="Q8_0").check
    assert check.survived is None and "lost in this precision's rounding" in check.notes[0]


@pytest.mark.parametrize("out", ["run/adapter/adapter_model.safetensors", "new/", "x" * 300])
def test_a_gguf_takes_no_other_files_place(out, tiny_qwen, tmp_path):
    run = write_run(tmp_path / "run", tiny_qwen)
    with pytest.raises(au.InputError):
        au.export(run, "gguf", f"{tmp_path}/{out}", overwrite=True)


def test_bfloat16_rounds_away_what_float16_keeps(tiny_qwen, tmp_path):
    run = write_run(tmp_path / "run", tiny_qwen, 8e-5)
    assert au.export(run, "merged", tmp_path / "half").check.survived > 0.7
    with pytest.raises(au.RunError, match=r"(?s)nearer to the base.*--dtype float32"):
        au.export(run, "merged", tmp_path / "out", dtype="bfloat16")


def test_a_change_below_the_rounding_is_told_apart_from_it(tiny_qwen, tmp_path):
    run = write_run(tmp_path / "run", tiny_qwen, 2e-4)
    check = au.export(run, "gguf", tmp_path / "out.gguf", quantization="Q8_0").check
    assert check.drift > check.change
    assert 0.7 < check.survived < 1.3
    assert "base model exported in the same way" in check.notes[0]


def test_an_adapter_that_changes_nothing_is_said_to(tiny_qwen, tmp_path):
    done = au.export(write_run(tmp_path / "run", tiny_qwen, 0), "merged", tmp_path / "out")
    assert done.check.survived is None
    assert "changes nothing measurable" in done.card.read_text()


def test_a_base_model_stops_at_its_templates_end_of_turn(tiny_qwen, tmp_path):
    base = shutil.copytree(tiny_qwen, tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(base)
    end_of_turn, end_of_text = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    edit_json(base / "tokenizer_config.json", eos_token="<|endoftext|>")
    for name in ("config.json", "generation_config.json"):
        edit_json(base / name, eos_token_id=end_of_text)
    out = au.export(write_run(tmp_path / "run", base), "merged", tmp_path / "out").path

    def reply(model):
        options = {"max_new_tokens": 3, "sequence_bias": [[[end_of_turn], 99.0]]}
        return load(model).generate(torch.tensor([[50]]), **options)[0, 1:].tolist()

    assert len(reply(base)) == 3
    assert reply(out) == [end_of_turn]
    assert AutoTokenizer.from_pretrained(out).eos_token == "<|im_end|>"


def test_another_or_a_damaged_base_is_the_inputs_fault(tiny_qwen, tmp_path):
    base = shutil.copytree(tiny_qwen, tmp_path / "base")
    run = write_run(tmp_path / "run", base)
    save_tiny_model(base, "qwen2", intermediate_size=64)
    with pytest.raises(au.InputError, match="does not fit the model"):
        au.export(run, "merged", tmp_path / "out")
    (base / "model.safetensors").write_bytes(b"torn")
    with pytest.raises(au.InputError, match="damaged"):
        au.export(run, "merged", tmp_path / "out")


@pytest.mark.slow
def test_real_runs_export_their_checkpoints_and_transcripts(tiny_qwen, tmp_path):
    config = short_run(tiny_qwen, model__load_in_4bit=True, eval__size=0)
    run = au.train(config, rewards=[letters], output_dir=tmp_path / "grpo").folder
    done = au.export(run, "merged", tmp_path / "second", checkpoint=2)
    assert not done.check.notes
    assert "did not measure" in done.card.read_text()
    second = load(tiny_qwen, run / "checkpoints/checkpoint-2", in_4bit=True)
    assert gap(load(done.path), second) < 0.02

    talk = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi there"}]
    (file := tmp_path / "talks.jsonl").write_text(json.dumps({"messages": talk}) + "\n")
    config = short_run(tiny_qwen, data__train=str(file), sft__max_steps=2, eval__size=0)
    run = au.sft(config, output_dir=tmp_path / "sft").folder
    assert au.export(run, "adapter", tmp_path / "taught").check.tokens == len("Hi there") + 1
    file.unlink()
    assert "stood in" in au.export(run, "adapter", tmp_path / "untaught").check.notes[0]
