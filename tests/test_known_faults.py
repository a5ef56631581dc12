"""Faults that users of other GRPO trainers have met, whose right outcome spans several parts."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.utils import get_total_norm
from transformers import AutoModelForCausalLM

import art_unsloth as au
from art_unsloth.backends.hardware import Gpu
from art_unsloth.backends.portable.backend import PortableBackend
from art_unsloth.cli import main
from art_unsloth.rollout.api.protocol import ChatRequest, generations_for
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.training import failures
from tests.deploy.serving import served_from
from tests.plain_grpo import plain_gradient
from tests.runs_on_disk import letters, read_rows, short_run, step_rows


def one_step(model, **changes):
    return short_run(model, **{"grpo__max_steps": 1, "eval__size": 0, **changes})


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            "grpo: {per_device_train_batch_size: 1, gradient_accumulation_steps: 4, "
            "num_generations: 8}",
            ["Set grpo.gradient_accumulation_steps to 8."],
        ),
        ("grpo: {num_generations: 1}", ["grpo.num_generations"]),
        ("rewards: ['mine.py:exact']", ["'exact' wants 'solutions'", "question, solution"]),
    ],
    ids=["half a group", "one generation", "a misspelled column"],
)
def test_it_is_refused_before_any_weights_are_needed(tiny_qwen, tmp_path, capfd, settings, words):
    no_weights = shutil.ignore_patterns("*.safetensors")
    model, run = shutil.copytree(tiny_qwen, tmp_path / "model", ignore=no_weights), tmp_path / "run"
    (tmp_path / "tasks.csv").write_text("question,solution\n1 + 1?,2\n")
    (tmp_path / "mine.py").write_text("def exact(completions, solutions, **kwargs): ...\n")
    job = tmp_path / "job.yaml"
    job.write_text(f"extends: smol-demo\ndata: {{train: tasks.csv}}\n{settings}\n")

    with pytest.raises(SystemExit, match="2"):
        main([f"--config={job}", f"--model={model}", f"--output-dir={run}", "--no-wandb"])
    said = capfd.readouterr().err
    assert [each for each in words if each not in said] == []
    assert not run.exists()


def test_a_batch_of_1_accumulated_8_times_is_one_group_and_stays_as_it_is(tiny_qwen, tmp_path):
    batch = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}
    changes = {f"grpo__{name}": value for name, value in batch.items()}
    config = one_step(tiny_qwen, grpo__num_generations=8, **changes)
    au.train(config, rewards=[letters], output_dir=tmp_path)

    assert [row["group"] for row in read_rows(tmp_path / "rollouts.jsonl")] == [0] * 8
    assert batch.items() <= au.load_config(tmp_path / "config.yaml").grpo.model_dump().items()


def test_a_llama_prompt_has_the_same_ids_in_training_evaluation_and_serving(tiny_llama, tmp_path):
    prompts = {}

    @au.reward
    def noting(rollout):
        if rollout.prompt_ids:  # the audit's written replies have none
            prompts[rollout.task.question] = rollout.prompt_ids
        return letters(rollout)

    config = one_step(tiny_llama, eval__size=1, data__system_prompt="Be brief.")
    tasks = {"tasks": ["Trained on?"], "eval_tasks": ["Held out?"]}
    au.train(config, rewards=[noting], output_dir=tmp_path, **tasks)

    assert prompts.keys() == {"Trained on?", "Held out?"}
    served = served_from(tmp_path)
    bos = ChatFormat.load(str(tiny_llama)).special_ids["<|begin_of_text|>"]
    for question, ids in prompts.items():
        request = ChatRequest(messages=[{"role": "user", "content": question}])
        assert generations_for(request, served)[0].token_ids == ids
        assert (ids[0], ids.count(bos)) == (bos, 1)


def test_top_p_leaves_the_importance_ratio_at_1(tiny_qwen, tmp_path):
    """By the gradient: the loss is 0 under any ratio that is about the same for every token."""
    played = []

    @au.reward
    def noting(rollout):
        if rollout.prompt_ids:  # the audit's written replies have none
            played.append(rollout)
        return letters(rollout)

    sampling = {"grpo__temperature": 0.7, "grpo__top_p": 0.9}
    config = one_step(tiny_qwen, grpo__weight_decay=0, **sampling)
    result = au.train(config, rewards=[noting], output_dir=tmp_path)

    # A first step moves only B, which starts at 0.
    trained = load_file(result.adapter / "adapter_model.safetensors")
    start = {name: weight * ("lora_A" in name) for name, weight in trained.items()}
    stock = AutoModelForCausalLM.from_pretrained(tiny_qwen, dtype=torch.float32)
    wanted = plain_gradient(stock, start, start, config, played).values()
    (step,) = step_rows(tmp_path)
    assert step["grad_norm"] == pytest.approx(float(get_total_norm(wanted)), rel=1e-3)
    assert step["sampler_gap"] < 1e-3 < step["grad_norm"]


def test_a_run_whose_engine_starts_out_of_memory_names_a_setting_and_a_value(
    tiny_qwen, tmp_path, monkeypatch
):
    def out_of_memory(*_, **__):
        raise MemoryError("Unsloth: Your GPU ran out of memory loading vLLM with standby mode.")

    monkeypatch.setattr(PortableBackend, "__init__", out_of_memory)
    monkeypatch.setattr(failures, "nvidia_gpus", lambda: [Gpu("RTX", 24, 8.6, "580")])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    config = one_step(tiny_qwen, model__device="auto", model__gpu_memory_utilization=0.5)
    with pytest.raises(au.RunError, match=r"(?s)loading.*model\.gpu_memory_utilization to 0\.40"):
        au.train(config, output_dir=tmp_path)
