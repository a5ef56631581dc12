"""Real CPU processes under torchrun, beside one process that plays the same steps."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import art_unsloth as au
from art_unsloth.backends import launch
from art_unsloth.cli import main
from art_unsloth.config.schema import ModelSettings
from art_unsloth.config.yaml_text import to_yaml
from tests.conftest import ROOT
from tests.runs_on_disk import read_json, read_rows, short_run, step_rows
from tests.training.launched_runs import CASES, often_dead, settings

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
TORCHRUN += ["--local-addr=127.0.0.1"]


def torchrun(*arguments):
    command = [*TORCHRUN, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def launched(tiny_qwen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("launched")
    torchrun("-m", "tests.training.launched_runs", tiny_qwen, folder)
    return folder


def assert_same_run(folder, other):
    assert read_rows(folder / "rollouts.jsonl") == read_rows(other / "rollouts.jsonl")
    for ours, theirs in zip(step_rows(folder), step_rows(other), strict=True):
        for name in ("step", "loss", "grad_norm"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-3, abs=1e-6)
    weights = (load_file(run / "adapter" / "adapter_model.safetensors") for run in (folder, other))
    torch.testing.assert_close(*weights, atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_two_processes_make_the_updates_of_one(launched, tiny_qwen, tmp_path, case):
    au.train(settings(tiny_qwen, case, 1), rewards=[often_dead], output_dir=tmp_path)
    assert_same_run(launched / case, tmp_path)
    assert read_json(launched / case / "run.json")["processes"] == 2


@pytest.mark.slow
def test_steps_with_work_for_both_for_one_and_for_neither_were_among_them(launched):
    alive = {round(4 * (1 - row["dead_groups"])) for row in step_rows(launched / "dapo")}
    assert {0, 1, 2} <= alive


@pytest.mark.slow
def test_a_failure_in_the_second_process_saves_the_run_which_then_resumes(launched):
    assert "only here" in (launched / "error-0").read_text()
    assert "has ended" in (launched / "error-1").read_text()
    assert "checkpoint-3" in (launched / "saved-0").read_text()
    assert_same_run(launched / "cut", launched / "dapo")


@pytest.mark.slow
def test_the_command_prints_once_and_fewer_processes_resume_with_the_same_step(tiny_qwen, tmp_path):
    config = short_run(tiny_qwen, grpo__max_steps=1)
    (file := tmp_path / "run.yaml").write_text(to_yaml(config))
    done = torchrun("train_agent.py", "--config", file, "--output-dir", run := tmp_path / "run")
    assert done.stdout.count("Adapter:") == done.stderr.count("step 1/1") == 1
    config.grpo.max_steps = 2
    with pytest.raises(au.InputError, match="times processes, of which there were 2"):
        au.train(config, resume=run)
    config.grpo.gradient_accumulation_steps = 2
    au.train(config, resume=run)
    assert [row["groups"] for row in step_rows(run)] == [4, 4]


def test_a_process_that_never_comes_is_named(monkeypatch):
    monkeypatch.setattr(launch, "_JOIN_SECONDS", 0.2)
    with pytest.raises(au.RunError, match="Process 1 did not join"):
        launch.Link(launch.Launch(0, 2, address=("127.0.0.1", 0), hosts_store=True))


@pytest.fixture
def second_of_two(monkeypatch):
    monkeypatch.setattr(launch, "_taken", {})
    told = {"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    told |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    for name, value in told.items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.parametrize(
    ("arguments", "variable", "words"),
    [
        (["sft"], "", "plain python"),
        (["eval", "run"], "", "plain python"),
        (["--preset=testtime-smol"], "", "plain python"),
        (["--set=grpo.vllm_mode=server"], "", "colocate"),
        (["train"], "ACCELERATE_USE_FSDP", "--multi_gpu"),
        (["train"], "ACCELERATE_USE_DEEPSPEED", "--multi_gpu"),
    ],
)
def test_what_cannot_work_is_refused_with_what_can(
    second_of_two, monkeypatch, capfd, arguments, variable, words
):
    if variable:
        monkeypatch.setenv(variable, "true")
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert words in capfd.readouterr().err


def test_each_process_takes_a_gpu_of_its_own(second_of_two, gpus_listed, monkeypatch):
    gpus_listed(*[("RTX", 8, 8.6)] * 4, ("GTX 1060", 6, 6.1))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,4")
    with pytest.raises(au.InputError, match="--nproc-per-node 1"):
        launch.Launch.current().claim_gpu(ModelSettings())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,4,3")
    launch.Launch.current().claim_gpu(ModelSettings())
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "3" and "WORLD_SIZE" not in os.environ
