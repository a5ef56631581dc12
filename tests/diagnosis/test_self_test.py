import sys

import pytest
from transformers import Trainer

import art_unsloth as au
from art_unsloth.cli import main
from art_unsloth.preflight.doctor import Finding
from art_unsloth.preflight.doctor.self_test import self_test

STAGES = ["load", "sampling", "sampler guard", "update", "sleep and wake", "resume"]


@pytest.fixture
def config(tiny_qwen):
    changes = {"grpo.max_completion_length": 8, "model.device": "cpu"}
    changes["grpo.per_device_train_batch_size"] = 4
    return au.load_config("qwen-test", changes, model=str(tiny_qwen))


def test_every_stage_is_reported_with_speed_and_memory(config):
    findings = {finding.subject: finding for finding in self_test(config)}
    assert list(findings) == [*STAGES, "peak memory"]
    assert {finding.status for finding in findings.values()} == {"ok"}
    assert "14 matrices in 4-bit" in findings["load"].detail
    assert "tokens a second" in findings["sampling"].detail
    assert "GiB of RAM" in findings["peak memory"].detail  # and never called VRAM


def test_an_update_that_changes_nothing_ends_the_test(config):
    config.grpo.learning_rate = 0
    *_, last = self_test(config)
    assert (last.subject, last.status) == ("update", "problem")


@pytest.mark.parametrize("loading", ["_load_from_checkpoint", "_load_optimizer_and_scheduler"])
def test_a_resume_that_loses_the_adapter_or_its_momentum_is_found(config, monkeypatch, loading):
    monkeypatch.setattr(Trainer, loading, lambda *_: None)
    *_, last = self_test(config)
    assert (last.subject, last.status) == ("resume", "problem")


@pytest.mark.parametrize(
    ("found", "flags", "status", "words"),
    [
        (Finding("trl", "ok", "1.15.0"), [], 0, "No problems"),
        (Finding("trl", "problem", "Too new.", "pip install trl"), [], 1, "Fix: pip install trl"),
        (Finding("trl", "ok", "1.15.0"), ["--gpu"], 1, "no NVIDIA GPU"),
    ],
)
def test_the_command_prints_findings_and_fails_on_a_problem(
    found, flags, status, words, monkeypatch, capsys
):
    monkeypatch.setattr(sys.modules["art_unsloth.cli.doctor"], "examine", lambda: [found])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit) as exit_:
        sys.exit(main(["doctor", *flags]) or 0)  # as the installed command does
    assert exit_.value.code == status
    assert words in capsys.readouterr().out
