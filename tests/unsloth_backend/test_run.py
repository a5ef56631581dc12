"""The qwen-test preset from the command line, with a tiny model under the real one's name."""

import io
import shutil
from contextlib import redirect_stdout
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from art_unsloth.backends import adapter
from tests.plain_grpo import made_up_rollouts, plain_logprobs
from tests.runs_on_disk import read_json, step_rows

pytestmark = pytest.mark.slow

MODEL = "Qwen/Qwen2.5-1.5B-Instruct"
REWARD = """
def spread(completions):
    return [sum(map(ord, reply["content"])) % 97 for (reply,) in completions]
"""
SHORTENED = (
    *("grpo.num_generations=2", "grpo.per_device_train_batch_size=1"),
    *("grpo.max_completion_length=4", "grpo.warmup_steps=0", "grpo.learning_rate=0.01"),
    *("eval.size=1", "data.system_prompt=."),  # Qwen's own is 70 tokens here
    *("eval.max_completion_length=4", "eval.retention=false"),
)


def command_line(*arguments):
    from vllm import LLM

    from art_unsloth.backends.unsloth.backend import UnslothTrainer
    from art_unsloth.cli import main

    compute_loss, read_adapter, sampled_with = UnslothTrainer.compute_loss, LLM.read_adapter, {}

    def noting_the_update(trainer, *arguments):
        trainer.model.vllm_engine.events.append("update")
        return compute_loss(trainer, *arguments)

    def noting_the_adapter(engine, request):
        weights = {name: w.clone() for name, w in request.lora_tensors.items()}
        sampled_with.setdefault(request.lora_int_id, weights)  # one for each session
        return read_adapter(engine, request)

    UnslothTrainer.compute_loss, LLM.read_adapter = noting_the_update, noting_the_adapter
    with redirect_stdout(io.StringIO()) as printed:
        main([str(argument) for argument in arguments])
    engine = LLM.started[0]
    return SimpleNamespace(
        printed=printed.getvalue(),
        events=" ".join(engine.events),
        sampled_with=[*sampled_with.values()],
        model=engine.arguments.model,
        quantization=engine.arguments.quantization,
        dtype=engine.arguments.dtype,
    )


@pytest.fixture(scope="module")
def inputs(on_gpu, small_qwen, tmp_path_factory):
    cached = on_gpu.hub_cache / f"models--{MODEL.replace('/', '--')}"
    shutil.copytree(small_qwen, cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("0" * 40)
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "reward.py").write_text(REWARD)
    (folder / "tasks.csv").write_text("prompt\n" + "\n".join("abcde"))
    changes = (*SHORTENED, f"rewards=[{folder}/reward.py:spread]")
    return [
        *("--preset", "qwen-test", "--no-wandb", "--train-file", folder / "tasks.csv"),
        *(part for change in changes for part in ("--set", change)),
    ]


@pytest.fixture(scope="module")
def first(on_gpu, inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first") / "run"
    run = on_gpu(command_line, *inputs, "--max-steps", 1, "--output-dir", folder)
    run.folder = folder
    return run


@pytest.fixture(scope="module")
def resumed(on_gpu, first, tmp_path_factory):
    folder = shutil.copytree(first.folder, tmp_path_factory.mktemp("resumed") / "run")
    run = on_gpu(command_line, "--resume", folder, "--max-steps", 2)
    run.folder = folder
    return run


def saved_adapter(run):
    return load_file(run.folder / "adapter" / "adapter_model.safetensors")


def test_the_run_finishes_in_4_bits_and_prints_only_its_result(first):
    assert read_json(first.folder / "run.json")["backend"] == "unsloth"
    assert read_json(first.folder / "summary.json")["eval"]["n"] == 1
    assert first.quantization == "bitsandbytes"
    assert first.printed.startswith(f"Trained {MODEL} for 1 steps.")


def test_an_update_changes_every_layer_of_the_adapter(first):
    (row,) = step_rows(first.folder)
    assert row["grad_norm"] > 0
    weights = saved_adapter(first)
    assert len(weights) == 14
    assert all(w.any() and w.isfinite().all() for w in weights.values())
    assert {w.dtype for w in weights.values()} == {torch.float32}


def test_exactly_the_named_model_is_loaded_and_recorded(first):
    assert "models--Qwen--Qwen2.5-1.5B-Instruct" in first.model
    stored = read_json(first.folder / "adapter" / "adapter_config.json")
    assert stored["base_model_name_or_path"] == MODEL


def test_a_gpu_without_bfloat16_takes_float16(first):
    assert first.dtype == torch.float16


def test_vllm_wakes_once_a_batch_and_sleeps_through_the_update(first):
    batch = "wake generate sleep"
    guard, before, after = f"{batch} {batch}", batch, batch
    assert first.events == f"sleep {guard} {before} {batch} update update {after}"


def test_a_resumed_run_samples_from_the_restored_adapter(first, resumed):
    assert [row["step"] for row in step_rows(resumed.folder)] == [1, 2]
    _start, _probe, _guard, rollouts, evaluation = resumed.sampled_with
    torch.testing.assert_close(rollouts, saved_adapter(first), rtol=0, atol=0)
    torch.testing.assert_close(evaluation, saved_adapter(resumed), rtol=0, atol=0)
    assert not any(rollouts[name].equal(evaluation[name]) for name in rollouts)
    assert step_rows(resumed.folder)[1]["sampler_gap"] < 0.02


def test_a_resumed_run_keeps_the_optimizer_state(resumed):
    state = torch.load(sorted(resumed.folder.glob("checkpoints/*/optimizer.pt"))[-1])["state"]
    assert {int(moments["step"]) for moments in state.values()} == {2}


def test_stock_peft_loads_the_adapter(first, small_qwen):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    def stock():
        return AutoModelForCausalLM.from_pretrained(small_qwen, dtype=torch.float32)

    loaded, rollout = (
        PeftModel.from_pretrained(stock(), first.folder / "adapter"),
        made_up_rollouts()[0],
    )
    torch.testing.assert_close(adapter.snapshot(loaded), saved_adapter(first))
    got = plain_logprobs(loaded, {}, 0, rollout)
    torch.testing.assert_close(got, plain_logprobs(stock(), saved_adapter(first), 2, rollout))
    assert not torch.allclose(got, plain_logprobs(stock(), {}, 0, rollout), atol=1e-3)


def test_the_chat_template_is_saved_as_it_was(first, small_qwen):
    saved = first.folder / "adapter" / "chat_template.jinja"
    assert saved.read_text() == (small_qwen / saved.name).read_text()


def test_nothing_is_written_into_the_working_folder(on_gpu, resumed):
    assert list(on_gpu.working_folder.iterdir()) == []


def test_a_warm_start_and_grpo_share_one_model(on_gpu, inputs, tmp_path):
    (tmp_path / "pairs.csv").write_text("prompt,completion\nx,y\n")
    changes = [f"sft.data={tmp_path}/pairs.csv", "sft.learning_rate=0.01", "grpo.beta=0.04"]
    options = ["--max-steps", 1, "--output-dir", tmp_path / "run", "--set=eval.size=0"]
    run = on_gpu(command_line, *inputs, *options, *(f"--set={change}" for change in changes))
    assert run.events.startswith("sleep")
    start = load_file(tmp_path / "run" / "start_adapter" / "adapter_model.safetensors")
    assert all(weight.any() and weight.dtype == torch.float32 for weight in start.values())
    torch.testing.assert_close(run.sampled_with[-1], start)
    (row,) = step_rows(tmp_path / "run")
    assert row["kl"] < 1e-4 < row["grad_norm"]


def test_vllm_gets_a_whole_evaluation_at_once_and_short_rollouts_share_a_pass(
    on_gpu, inputs, tmp_path
):
    """The long task sets the size of a pass, and then is only evaluated."""
    (tmp_path / "short.csv").write_text("prompt\na\nb\n")
    (tmp_path / "held.csv").write_text("\n".join(["prompt", "x" * 150, *map(str, range(69))]))
    changes = [f"data.eval={tmp_path}/held.csv", "eval.size=70", "grpo.max_completion_length=1"]
    options = ["--train-file", tmp_path / "short.csv", "--output-dir", tmp_path / "run"]
    changes += [f"rewards=[{tmp_path}/alive.py:by_place]"]
    (tmp_path / "alive.py").write_text("by_place = lambda prompts: [*range(len(prompts))]")
    options += ["--max-steps", 1, *(f"--set={change}" for change in changes)]
    run = on_gpu(command_line, *inputs, *options)
    assert read_json(tmp_path / "run" / "summary.json")["eval"]["n"] == 70
    assert run.events.endswith("generate sleep update wake generate sleep")
