"""Which of several GPUs a run takes, and advice that its GPU can follow."""

import math
import os
from types import SimpleNamespace

import pytest
import torch

import art_unsloth as au
from art_unsloth.backends.choice import choose_backend
from art_unsloth.backends.decoding import draw
from art_unsloth.training.alarms import not_finite
from art_unsloth.types import Sampling
from tests.runs_on_disk import short_run

GTX_1060, RTX_3060 = ("GTX 1060", 6, 6.1), ("RTX 3060", 12, 8.6)
RTX_4060, T4 = ("RTX 4060", 8, 8.9), ("Tesla T4", 15, 7.5)


def first_for_cuda(slots):
    """By CUDA's documented rules: the fastest is number 0, unless the order is by slot."""
    by_slot = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    numbered = slots if by_slot else sorted(slots, key=lambda gpu: -gpu[2])
    name = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return slots[int(name[4:])] if name.startswith("GPU-") else numbered[int(name)]


@pytest.mark.parametrize(
    ("slots", "visible", "wanted"),
    [
        ([GTX_1060, RTX_3060], None, RTX_3060),
        ([GTX_1060, RTX_3060], "1", RTX_3060),
        ([GTX_1060, RTX_3060], "0,1", RTX_3060),
        ([RTX_4060, RTX_3060], None, RTX_3060),
        ([RTX_3060, RTX_4060], "1", RTX_4060),
        ([RTX_3060, RTX_4060], "0", RTX_3060),
        ([RTX_3060, RTX_4060], "GPU-1,GPU-0", RTX_4060),
    ],
)
def test_the_gpu_that_is_checked_is_the_one_that_runs(
    gpus_listed, monkeypatch, tiny_qwen, slots, visible, wanted
):
    gpus_listed(*slots)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    report = au.check(short_run(tiny_qwen, model__device="auto", model__dtype="auto"))
    assert report.ok and wanted[0] in report.facts["backend_reason"]
    assert report.facts["memory"]["capacity_gib"] == wanted[1]
    assert first_for_cuda(slots) == wanted


def test_an_old_gpu_that_is_asked_for_is_refused(gpus_listed, monkeypatch):
    gpus_listed(GTX_1060, RTX_3060)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(au.InputError, match="GTX 1060 is below"):
        choose_backend(au.Config())


def test_a_program_that_has_started_cuda_on_another_gpu_is_told(
    gpus_listed, monkeypatch, tiny_qwen, tmp_path
):
    gpus_listed(RTX_4060, RTX_3060)
    taken = SimpleNamespace(name="RTX 4060", uuid="0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: taken)
    config = short_run(tiny_qwen, model__device="auto", model__backend="torch")
    with pytest.raises(au.InputError, match=r"(?s)checked for RTX 3060.*VISIBLE_DEVICES=GPU-1"):
        au.train(config, output_dir=tmp_path)


@pytest.mark.parametrize(
    ("gpu", "advised"),
    [(T4, {"backend": "torch", "dtype": "float32"}), (RTX_3060, {"dtype": "bfloat16"})],
)
def test_the_advice_for_an_overflow_can_be_followed(gpus_listed, gpu, advised):
    gpus_listed(gpu)
    with pytest.raises(au.RunError) as raised:
        draw(torch.full([1, 4], math.nan), Sampling(), [0.5])
    for fix in (not_finite("The loss is not finite.").fix, raised.value.problems[0].fix):
        assert all(f"to {value}" in fix for value in advised.values())
        assert ("to bfloat16" in fix) == (gpu != T4)
    choose_backend(au.Config(model=advised))
