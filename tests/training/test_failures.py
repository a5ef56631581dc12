import errno
import resource

import pytest
import torch

from art_unsloth import InputError, RunError, load_config, sft
from art_unsloth.backends.hardware import Gpu
from art_unsloth.backends.portable.backend import PortableSupervisedTrainer
from art_unsloth.training import failures
from tests.runs_on_disk import short_run

# As PyTorch, vLLM and Unsloth word them.
CUDA = RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity")
CPU = RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes.")
STANDBY = MemoryError("Unsloth: Your GPU ran out of memory loading vLLM with standby mode.\nTry")
TAKEN = ValueError("Free memory on startup is less than desired GPU memory utilization (0.9)")
NO_CACHE = ValueError("No available memory for the cache blocks. Try increasing")


def explained(error, is_loading=False, preset="qwen-7b", **model):
    config = load_config({"extends": preset, "model": {"backend": "unsloth", **model}})
    with pytest.raises(RunError) as caught, failures.explaining_failures(config, is_loading):
        raise error
    return str(caught.value)


@pytest.mark.parametrize("error", [CUDA, STANDBY, TAKEN])
def test_vllm_out_of_memory_at_its_start_names_a_setting_and_a_lower_value(error):
    assert "Lower model.gpu_memory_utilization to 0.60" in explained(error, True)
    assert "utilization to 0.40" in explained(error, True, gpu_memory_utilization=0.5)


def test_the_cause_is_found_under_another_error():
    wrapper = RuntimeError("Engine core initialization failed.")
    wrapper.__cause__ = CUDA
    assert "loading: RuntimeError: CUDA out of memory" in explained(wrapper, True)


def test_too_small_a_cache_needs_a_shorter_context_or_a_larger_share():
    said = explained(NO_CACHE, True)
    assert "Lower grpo.max_completion_length to 256" in said
    assert "raise model.gpu_memory_utilization to 0.85" in said
    said = explained(NO_CACHE, True, max_seq_length=4096, gpu_memory_utilization=0.97)
    assert "Lower model.max_seq_length to 2048" in said
    assert "model.gpu_memory_utilization" not in said


@pytest.mark.parametrize(("backend", "runs_vllm"), [("auto", True), ("torch", False)])
def test_vllms_share_is_named_only_where_vllm_runs(monkeypatch, backend, runs_vllm):
    monkeypatch.setattr(failures, "nvidia_gpus", lambda: [Gpu("RTX", 8, 8.6, "580")])
    said = explained(CUDA, True, backend=backend, load_in_4bit=False)
    assert "Set model.load_in_4bit to true" in said
    assert ("gpu_memory_utilization" in said) == ("model.sampler" in said) == runs_vllm


def test_in_training_the_batch_shrinks_and_the_step_stays_as_large():
    said = explained(CUDA)
    assert "batch_size to 1 and raise grpo.gradient_accumulation_steps to 128" in said
    assert "Set model.gradient_checkpointing to true" in said
    assert "gradient_checkpointing" not in explained(CUDA, gradient_checkpointing=True)


@pytest.mark.parametrize("error", [CPU, MemoryError(), OSError(12, "Cannot allocate memory")])
def test_a_cpu_is_told_to_recompute(error):
    assert "gradient_checkpointing to true" in explained(error, preset="smol-demo", backend="torch")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_a_full_disk(code):
    assert "The disk is full" in explained(OSError(code, "full"))


def test_supervised_training_is_told_of_its_own_batch(tiny_qwen, tmp_path, monkeypatch):
    def run_out(*_, **__):
        raise CPU

    monkeypatch.setattr(PortableSupervisedTrainer, "compute_loss", run_out)
    config = short_run(tiny_qwen, sft__per_device_train_batch_size=4, sft__max_steps=1)
    with pytest.raises(RunError, match=r"sft\.per_device_train_batch_size to 2"):
        sft(config, transcripts=[{"prompt": "Hi?", "completion": "Hi."}], output_dir=tmp_path)


def test_a_file_that_may_grow_no_more():
    assert "ulimit -f" in explained(OSError(errno.EFBIG, "File too large"))


def test_a_full_disk_as_pytorch_reports_it(tmp_path):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, usual[1]))
    try:
        with pytest.raises(RuntimeError) as caught:
            torch.save(torch.zeros(10**5), str(tmp_path / "optimizer.pt"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert "The disk is full" in explained(caught.value)


@pytest.mark.parametrize("error", [KeyError("bug"), InputError("It ran out of memory.", "Fix it.")])
def test_other_errors_pass_unchanged(error):
    with pytest.raises(type(error)) as caught, failures.explaining_failures(load_config()):
        raise error
    assert caught.value is error
