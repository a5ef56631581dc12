import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

import art_unsloth as au
from art_unsloth.backends import choice, hardware

GPU = "echo '0, GPU-1, RTX, 8192, {}, {}'"


@pytest.fixture
def choose(tmp_path, monkeypatch):
    def choose(nvidia_smi, **settings):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{nvidia_smi}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        hardware._list_gpus.cache_clear()
        return choice.choose_backend(au.Config(model=settings)).backend

    return choose


def test_auto_follows_the_gpu(choose):
    assert choose(GPU.format(8.6, 580.1)) == "unsloth"
    assert choose("echo No devices were found; exit 6") == "torch"
    assert choose("exit 18", device="cpu") == "torch"


def test_the_driver_is_asked_once_unless_it_fails(choose, tmp_path):
    asked = tmp_path / "asked"
    with pytest.raises(au.InputError):
        choose("exit 18")
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho >> {asked}; {GPU.format(8.6, 580.1)}")
    assert hardware.nvidia_gpus() == hardware.nvidia_gpus() != []
    assert hardware.driver_failure() is None
    assert asked.read_text() == "\n"


@pytest.mark.parametrize(
    ("nvidia_smi", "settings", "words"),
    [
        ("echo Driver/library version mismatch; exit 18", {}, "version mismatch"),
        (GPU.format(8.6, 550.1), {"backend": "torch"}, "driver 580"),
        (GPU.format(7.0, 580.1), {}, "compute capability 7.5"),
        (GPU.format(8.6, 580.1), {"dtype": "float32"}, "model.dtype"),
        ("exit 6", {"backend": "unsloth"}, "needs an NVIDIA GPU"),
    ],
)
def test_an_unusable_gpu_never_slides_into_a_slow_path(choose, nvidia_smi, settings, words):
    with pytest.raises(au.InputError, match=words):
        choose(nvidia_smi, **settings)


@pytest.mark.parametrize(
    ("name", "stand_in", "words"),
    [
        (
            "_is_installed",
            lambda package: package != "vllm",
            "not installed: vllm.*\n?.*model.sampler=torch",
        ),
        ("missing_build_tools", lambda: ["a C compiler"], "build-essential"),
    ],
)
def test_a_gpu_with_a_broken_install_gets_the_fix(choose, monkeypatch, name, stand_in, words):
    monkeypatch.setattr(choice, name, stand_in)
    with pytest.raises(au.InputError, match=words):
        choose(GPU.format(8.6, 580.1))


def test_the_torch_sampler_needs_no_vllm(choose, monkeypatch):
    monkeypatch.setattr(choice, "_is_installed", lambda package: "vllm" not in package)
    assert choose(GPU.format(8.6, 580.1), sampler="torch") == "unsloth"


@pytest.mark.parametrize(
    "changes",
    [
        {"model.sampler": "vllm", "model.device": "cpu"},
        {"model.sampler": "torch", "grpo.vllm_mode": "server"},
    ],
)
def test_a_sampler_that_cannot_be_had_is_refused(changes):
    with pytest.raises(au.InputError, match=r"model\.sampler: "):
        choice.choose_backend(au.load_config("qwen-test", changes))


@pytest.mark.parametrize("fault", ["lack 1 weights", "damaged"])
def test_broken_weights_are_refused(tiny_qwen, tmp_path, fault):
    file = shutil.copytree(tiny_qwen, tmp_path / "model") / "model.safetensors"
    save_file({n: w.clone() for n, w in load_file(file).items() if n != "model.norm.weight"}, file)
    if fault == "damaged":
        os.truncate(file, 5000)
    config = au.load_config(
        "smol-demo", {"wandb.mode": "disabled", "model.device": "cpu"}, model=str(file.parent)
    )
    with pytest.raises(au.InputError, match=fault):
        au.train(config, output_dir=tmp_path / "run")
