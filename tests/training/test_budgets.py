"""Time limits, stopping by validation, and sweeps."""

import json

import pytest
import torch
from safetensors.torch import load_file

import art_unsloth as au
from art_unsloth.cli import main
from art_unsloth.config.yaml_text import to_yaml
from tests.runs_on_disk import letters, read_json, short_run, step_rows

REWARD = """
import pathlib
import art_unsloth as au

@au.reward
def letters(rollout):
    if rollout.step == 3 and (stop := pathlib.Path(__file__).with_name("stop")).exists():
        raise au.RunError("It was told to stop.", "Resume.")
    return sum(char.isalpha() and char.isascii() for char in rollout.text) / 10
"""


def test_a_run_whose_time_is_up_is_evaluated_and_can_go_on(tiny_qwen, tmp_path):
    config = short_run(tiny_qwen, grpo__max_time="1s")
    summary = au.train(config, rewards=[letters], output_dir=tmp_path).summary
    assert (summary["steps"], summary["eval"]["n"]) == (1, 4)
    assert "time" in summary["ended_early"]
    summary = au.train(short_run(tiny_qwen), rewards=[letters], resume=tmp_path).summary
    assert summary["steps"] == 4 and "ended_early" not in summary


@pytest.mark.parametrize(
    ("written", "seconds"), [("8h", 28800), ("1h30m", 5400), ("1.5 d", 129600), ("90 min", 5400)]
)
def test_a_time_is_written_with_its_unit(written, seconds):
    assert au.load_config({"grpo": {"max_time": written}}).grpo.max_seconds == seconds


@pytest.mark.parametrize("written", [8, "soon", "0h", "-1h"])
def test_any_other_time_is_refused(written):
    with pytest.raises(au.InputError, match="8h"):
        au.load_config({"grpo": {"max_time": written}})


def test_a_run_ends_when_its_validation_score_has_stopped_rising(tiny_qwen, tmp_path):
    flat = {"grpo__learning_rate": 0, "grpo__validate_every": 2, "grpo__patience": 2}
    config = short_run(tiny_qwen, grpo__max_steps=50, **flat)
    first = au.train(config, rewards=[letters], output_dir=tmp_path).summary
    assert first["steps"] == len(step_rows(tmp_path)) == 6
    assert au.train(resume=tmp_path, rewards=[letters]).summary["eval"] == first["eval"]
    assert len(step_rows(tmp_path)) == 6


def test_a_sweep_resumes_and_its_winner_equals_a_run_of_its_own(tiny_qwen, tmp_path, capfd):
    (tmp_path / "mine.py").write_text(REWARD)
    changes = {"rewards": [f"{tmp_path}/mine.py:letters"], "data__max_samples": 60}
    config = short_run(tiny_qwen, grpo__max_steps=8, **changes)
    (tmp_path / "mine.yaml").write_text(to_yaml(config))
    (tmp_path / "stop").touch()
    folder, vary = tmp_path / "sweep", "--vary=grpo.learning_rate=0,1e-9,0.01"
    with pytest.raises(SystemExit):
        main(["sweep", f"--config={tmp_path}/mine.yaml", vary, f"--output-dir={folder}"])
    (tmp_path / "stop").unlink()
    main(["sweep", f"--resume={folder}"])

    assert "The winner is trial-3" in capfd.readouterr().out
    assert sorted(len(step_rows(trial)) for trial in folder.glob("trial-*")) == [2, 4, 8]
    statuses = [read_json(trial / "run.json")["status"] for trial in sorted(folder.glob("trial-*"))]
    assert statuses == ["stopped", "stopped", "finished"]
    alone = au.train(folder / "trial-3" / "config.yaml", output_dir=tmp_path / "alone")
    assert alone.summary["eval"] == read_json(folder / "trial-3" / "summary.json")["eval"]
    sides = (alone.adapter, folder / "trial-3" / "adapter")
    torch.testing.assert_close(*(load_file(x / "adapter_model.safetensors") for x in sides))


@pytest.mark.parametrize(
    ("vary", "said"),
    [("lora.r=4,8", "one loaded model"), ("grpo.beta=0", "two or more"), ("grpo.bta=1,2", "beta")],
)
def test_a_sweep_that_cannot_work_is_refused_before_it_starts(tmp_path, capfd, vary, said):
    with pytest.raises(SystemExit):
        main(["sweep", "--preset=smol-demo", f"--vary={vary}", f"--output-dir={tmp_path}/sweep"])
    assert said in capfd.readouterr().err and not list(tmp_path.iterdir())


def test_a_sweep_on_labels_imitates_once_and_ends_without_grpo(tiny_qwen, tmp_path, capfd):
    rows = [{"text": f"{n} {word * 3}", "label": word} for n in range(40) for word in "xy"]
    (file := tmp_path / "labels.jsonl").write_text("\n".join(map(json.dumps, rows)))
    changes = {"data__train": file, "data__max_samples": None, "grpo__max_completion_length": 1}
    changes |= {"sft__max_steps": 2, "grpo__top_k": 1}  # so that every group is dead
    (tmp_path / "mine.yaml").write_text(to_yaml(short_run(tiny_qwen, **changes)))
    main(["sweep", f"--config={tmp_path}/mine.yaml", f"--output-dir={tmp_path}/sweep"])
    said = capfd.readouterr()
    assert "these settings made no difference" in said.out
    logs = [file.read_text() for file in (tmp_path / "sweep").glob("trial-*/run.log")]
    assert (len(logs), "".join(logs).count("Supervised training on")) == (3, 1)
