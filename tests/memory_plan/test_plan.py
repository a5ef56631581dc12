import json
import shlex

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import art_unsloth as au
from art_unsloth import model_files
from art_unsloth.backends.hardware import GIB
from art_unsloth.cli import main
from art_unsloth.config.loading import preset_names
from art_unsloth.preflight.memory import fit
from art_unsloth.preflight.memory.estimates import plan_memory
from art_unsloth.preflight.memory.plan import KNOWN_SHAPES, Load, Shape, Target
from tests.runs_on_disk import read_json, short_run, step_rows

QWEN_3B, QWEN_7B = (KNOWN_SHAPES[f"Qwen/Qwen2.5-{n}B-Instruct"] for n in (3, 7))
LLAMA_8B = KNOWN_SHAPES["unsloth/Llama-3.1-8B-Instruct"]
LLAMA_3B = Shape(3072, 8192, 28, 24, 8, 128, 128256, tied=True)
QWEN3_4B = Shape(2560, 9728, 36, 32, 8, 128, 151936, tied=True)


@pytest.fixture
def check(capfd, monkeypatch):
    """`check --json`, on a machine that has downloaded nothing and must not try."""
    monkeypatch.setattr(fit, "is_at_hand", lambda _: False)
    monkeypatch.setattr(model_files, "_download", lambda *_: pytest.fail("it went to the hub"))

    def run(line):
        try:
            main(["check", "--json", *shlex.split(line)])
        except SystemExit as exit_:
            assert exit_.code == 1
        return json.loads(capfd.readouterr().out)

    return run


def planned(shape, backend="unsloth", prompt=256, **changes):
    config = au.load_config("qwen-7b", {k.replace("__", "."): v for k, v in changes.items()})
    return plan_memory(config, Load(shape, Target(backend, "VRAM", 16), prompt))


@pytest.mark.parametrize(
    ("shape", "in_4bit", "name", "published"),
    [
        (QWEN_3B, True, "weights", 2.22),
        (QWEN_3B, True, "vLLM's activations", 1.05),
        (QWEN_3B, True, "CUDA graphs", 0.62),
        (LLAMA_8B, True, "weights", 5.60),
        (LLAMA_8B, True, "vLLM's activations", 0.74),
        (LLAMA_8B, True, "CUDA graphs", 0.59),
        (LLAMA_3B, False, "weights", 6.25),
        (QWEN3_4B, False, "weights", 7.63),
    ],
)
def test_items_are_near_those_in_unsloths_notebooks(shape, in_4bit, name, published):
    (item,) = (i for i in planned(shape, model__load_in_4bit=in_4bit).items if i.name == name)
    assert item.bytes / GIB == pytest.approx(published, rel=0.15)


@pytest.mark.parametrize(("shape", "published"), [(QWEN_7B, 9.2), (LLAMA_8B, 9.5)])
def test_the_portable_peak_is_near_that_of_trls_qlora_notebook(shape, published):
    batch = {"grpo__per_device_train_batch_size": 8, "grpo__gradient_accumulation_steps": 1}
    batch["model__gradient_checkpointing"] = True
    plan = planned(shape, "torch", 128, grpo__max_completion_length=256, eval__size=0, **batch)
    assert plan.peak_gib == pytest.approx(published, rel=0.15)


def test_qwen_test_is_near_unsloths_minimum(check):
    peak = check("--preset qwen-test --vram 5.5")["memory"]["peak_gib"]
    assert peak == pytest.approx(5e9 / GIB, rel=0.15)


@pytest.mark.parametrize("family", ["tiny_qwen", "tiny_llama", "smol"])
def test_parameters_are_counted_as_the_libraries_count_them(family, request):
    name = str(request.getfixturevalue(family))
    shape, targets = (
        Shape.of(model_files.read_model_json(name, "config.json")),
        ["k_proj", "up_proj"],
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    matrices = sum(weight.numel() for weight in model.parameters() if weight.ndim == 2)
    assert shape.linear_parameters + shape.embedding_parameters == matrices
    adapted = get_peft_model(model, LoraConfig(r=5, target_modules=targets))
    assert shape.lora_parameters(5, targets) == adapted.get_nb_trainable_parameters()[0]
    assert KNOWN_SHAPES.get(name, shape) == shape


@pytest.mark.parametrize("preset", sorted(set(preset_names()) - {"qwen-gsm8k"}))
def test_shipped_presets_fit_their_gpus_with_no_network(check, preset):
    sizes = {"qwen-7b": 16, "llama-8b": 16, "testtime-qwen": 16, "qwen3-4b": 12}
    report = check(f"--preset {preset} --vram {sizes.get(preset, 8)}")
    assert (report["ok"], report["memory"]["verdict"]) == (True, "fits")
    assert report["memory"]["is_estimate"]
    assert report["memory"]["vllm_sequences"] >= au.load_config(preset).grpo.rollouts_per_step


@pytest.mark.parametrize(
    ("preset", "vram"),
    [("qwen-7b", 16), ("llama-8b", 16), ("qwen-agent", 8), ("qwen-tetris", 8), ("qwen-test", 8)],
)
def test_a_presets_step_takes_at_least_half_of_what_vllm_holds(check, preset, vram):
    memory, config = check(f"--preset {preset} --vram {vram}")["memory"], au.load_config(preset)
    assert config.grpo.rollouts_per_step >= memory["vllm_sequences"] / 2
    assert memory["budget"]["sequences"] >= config.grpo.rollouts_per_step


def test_passes_grow_with_the_gpu_and_recompute_only_when_they_must(check):
    small, large = (check(f"--preset qwen-agent --vram {n}")["memory"] for n in (6, 12))
    assert small["budget"]["recompute"] and not large["budget"]["recompute"]
    assert small["verdict"] == large["verdict"] == "fits"
    on_8, on_24 = (check(f"--preset qwen-test --vram {n}")["memory"]["budget"] for n in (8, 24))
    assert 1024 <= on_8["pass_tokens"] < on_24["pass_tokens"]
    asked = check("--preset qwen-agent --vram 12 --set model.gradient_checkpointing=true")
    assert asked["memory"]["budget"]["recompute"]


@pytest.mark.parametrize(
    ("line", "is_4bit"),
    [
        ("--preset qwen-agent --vram 12", False),
        ("--preset qwen-agent --vram 8", True),  # 16 bits fit, but crowd out the step's sequences
        ("--preset qwen-7b --vram 16 --set model.load_in_4bit=auto", True),
        ("--preset qwen-7b --vram 32 --set model.load_in_4bit=auto", False),
        *((f"--preset {name} --vram 80", True) for name in ("qwen-test", "qwen-7b", "llama-8b")),
    ],
)
def test_auto_takes_16_bits_where_they_fit(check, line, is_4bit):
    report = check(line)
    assert (report["ok"], report["memory"]["load_in_4bit"]) == (True, is_4bit)


def test_a_run_keeps_the_precision_that_auto_chose(tiny_qwen, tmp_path, monkeypatch):
    config = short_run(tiny_qwen, grpo__max_steps=1, model__load_in_4bit="auto", eval__size=0)
    with monkeypatch.context() as small_machine:
        small_machine.setattr(fit, "ram_gib", lambda: 0.5)
        au.train(config, output_dir=tmp_path, force=True)
    assert au.load_config(tmp_path / "config.yaml").model.load_in_4bit is True
    assert au.check(config).job.config.model.load_in_4bit is False

    config.grpo.max_steps = 2
    au.train(config, resume=tmp_path)
    assert au.load_config(tmp_path / "config.yaml").model.load_in_4bit is True
    config.model.adapter = str(tmp_path)
    assert au.check(config).job.config.model.load_in_4bit is True


def test_without_vllm_the_plan_holds_none_of_it(check):
    memory = check("--preset qwen-7b --vram 10.5 --set model.sampler=torch")["memory"]
    assert memory["verdict"] != "does not fit" and memory["budget"]["sequences"] > 1
    assert not any("vLLM" in item["name"] for item in memory["items"])


@pytest.mark.parametrize(
    ("line", "learning"),
    [
        ("--preset qwen-test --vram 8 --set model.gpu_memory_utilization=0.2", []),
        ("--preset qwen-test --vram 8 --set model.gpu_memory_utilization=1", []),
        ("--preset qwen-7b --vram 16 --set model.max_seq_length=400000", []),
        ("--preset smol-agent --vram 4 --set sft.per_device_train_batch_size=512", []),
        ("--preset qwen-tetris --vram 8 --set model.gradient_checkpointing=false", []),
        ("--preset llama-8b --vram 16 --set model.load_in_4bit=false", ["model.load_in_4bit"]),
        ("--preset llama-8b --vram 6", ["model.name"]),
    ],
)
def test_fit_proposes_changes_that_work_and_spares_the_learning(check, line, learning):
    report = check(f"{line} --fit")
    assert (report["ok"], report["memory"]["verdict"]) == (False, "does not fit")
    assert report["fit"]["changes_learning"] == learning
    changes = " ".join(f"--set {k}={json.dumps(v)}" for k, v in report["fit"]["changes"].items())
    assert check(f"{line} {changes}")["ok"]


def test_a_roomy_context_costs_the_portable_backend_nothing(tiny_qwen):
    plans = [
        au.check(short_run(tiny_qwen, model__max_seq_length=n)).facts["memory"]
        for n in (None, 4096)
    ]
    assert plans[0] == plans[1]


def test_tight_is_still_ok(check):
    report = check("--preset qwen-test --vram 4.6")
    assert (report["ok"], report["memory"]["verdict"]) == (True, "tight")


def test_with_vram_an_unreachable_hub_is_a_note(check, monkeypatch):
    def unreachable(*_):
        raise au.errors.UnreachableError("The hub cannot be reached.", "Wait.")

    monkeypatch.setattr(model_files, "_download", unreachable)
    assert check("--model me/mine --vram 8")["ok"]
    assert not check("--model me/mine")["ok"]


def test_llama_in_16_bits_on_8_gb_is_refused_before_any_download(monkeypatch, tmp_path):
    monkeypatch.setattr(fit, "plan_target", lambda *_: Target("unsloth", "VRAM", 8))
    monkeypatch.setattr(fit, "is_at_hand", lambda _: False)
    monkeypatch.setattr(model_files, "_download", lambda *_: pytest.fail("it went to the hub"))
    with pytest.raises(au.InputError, match=r"(?s)does not fit.*--set model\..*--force"):
        au.train(au.load_config("llama-8b", {"model.load_in_4bit": False}), output_dir=tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_the_advice_for_a_refused_run_counts_the_users_own_prompts(check, monkeypatch, tmp_path):
    monkeypatch.setattr(fit, "plan_target", lambda *_: Target("unsloth", "VRAM", 12))
    rows = (json.dumps({"prompt": f"{n} " * 10_000, "answer": n}) for n in range(10))
    (file := tmp_path / "long.jsonl").write_text("\n".join(rows))
    report = check(f"--preset qwen-7b --set model.load_in_4bit=false --train-file {file}")
    assert report["fit"]["changes"].keys() > {"model.load_in_4bit"}


def test_a_forced_run_records_planned_beside_measured(tiny_qwen, monkeypatch, tmp_path):
    monkeypatch.setattr(fit, "ram_gib", lambda: 0.5)
    config = short_run(tiny_qwen, grpo__max_steps=1)
    assert not au.check(config).ok
    memory = au.train(config, output_dir=tmp_path, force=True).summary["memory"]
    assert memory["planned_gib"] == read_json(tmp_path / "run.json")["memory_plan"]["peak_gib"]
    au.train(resume=tmp_path)  # it stays forced
    (row,) = step_rows(tmp_path)
    assert 0.5 < row["memory/peak_gib"] <= memory["measured_gib"] + 0.01
    phases = sum(row[f"time/{name}"] for name in ("sampling", "rewards", "update"))
    assert phases == pytest.approx(row["step_time"])
