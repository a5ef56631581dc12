"""What a run keeps, so that no accident to its folder or its inputs loses or falsifies it."""

import json
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

import art_unsloth as au
from art_unsloth.runs.folder import RunFolder
from tests.conftest import ROOT
from tests.hub_server import stand_in_hub
from tests.runs_on_disk import letters, read_json, short_run, step_rows, write_csv


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def flip_a_byte(file):
    data = bytearray(file.read_bytes())
    data[-5] ^= 0xFF
    file.write_bytes(data)


@pytest.fixture(scope="module")
def stopped_run(tiny_qwen, tmp_path_factory):
    @au.reward(name="letters")
    def fails_late(rollout):
        assert rollout.step < 4
        return letters(rollout)

    folder = tmp_path_factory.mktemp("stopped")
    with pytest.raises(au.InputError):
        au.train(short_run(tiny_qwen, grpo__max_steps=5), rewards=[fails_late], output_dir=folder)
    return folder


@pytest.fixture
def stopped(stopped_run, tmp_path):
    return RunFolder(shutil.copytree(stopped_run, tmp_path / "run"))


@pytest.mark.parametrize(
    "damage", [lambda file: file.unlink(), flip_a_byte], ids=["gone", "flipped"]
)
def test_with_no_whole_checkpoint_a_resume_is_refused_and_deletes_nothing(stopped, damage):
    for step in (2, 4):
        damage(stopped.checkpoint(step) / "optimizer.pt")
    before = contents(stopped.path)
    with pytest.raises(au.InputError, match=r"(?s)optimizer\.pt.*model\.adapter=\S*checkpoint-4"):
        au.train(resume=stopped.path, rewards=[letters])
    assert contents(stopped.path) == before
    onward = au.load_config(stopped.config, {"model.adapter": stopped.checkpoint(4)})
    assert au.check(onward, rewards=[letters]).ok


def test_weights_that_changed_on_disk_are_never_used(stopped):
    flip_a_byte(stopped.checkpoint(4) / "adapter_model.safetensors")
    with pytest.raises(au.InputError, match="no checkpoint 4"):
        au.evaluate(stopped.path, checkpoint=4, rewards=[letters])
    onward = au.load_config(stopped.config, {"model.adapter": stopped.checkpoint(4)})
    assert "has changed since it was saved" in str(au.check(onward, rewards=[letters]).problems)


def test_a_damaged_checkpoints_weights_stay_until_their_step_is_reached_again(stopped):
    (stopped.checkpoint(4) / "optimizer.pt").unlink()
    weights = (stopped.checkpoint(4) / "adapter_model.safetensors").read_bytes()
    shorter = au.load_config(stopped.config, {"grpo.max_steps": 3})
    au.train(shorter, resume=stopped.path, rewards=[letters])
    assert (stopped.set_aside / "step-4" / "adapter_model.safetensors").read_bytes() == weights
    au.train(au.load_config(shorter, {"grpo.max_steps": 4}), resume=stopped.path, rewards=[letters])
    assert not [*stopped.set_aside.iterdir()]


def test_a_run_keeps_to_its_commit_after_the_model_is_uploaded_again(
    tiny_qwen, tmp_path, monkeypatch
):
    other = shutil.copytree(tiny_qwen, tmp_path / "other")
    weights = {k: v.flip(0).contiguous() for k, v in load_file(other / "model.safetensors").items()}
    save_file(weights, other / "model.safetensors", {"format": "pt"})
    config = short_run(
        "me/model", grpo__max_steps=1, grpo__learning_rate=0.05, model__load_in_4bit=False
    )
    with stand_in_hub(monkeypatch, tmp_path / "cache") as hub:
        first = hub.upload(tiny_qwen)
        run = au.train(config, rewards=[letters], output_dir=tmp_path / "run")
        second = hub.upload(other)
        newer = au.train(config, rewards=[letters], output_dir=tmp_path / "newer")
        assert [read_json(r.folder / "run.json")["revision"] for r in (run, newer)] == [
            first,
            second,
        ]
        assert newer.summary["eval"]["before"] != run.summary["eval"]["before"]
        shutil.rmtree(tmp_path / "cache")
        assert au.evaluate(run.folder, rewards=[letters])["eval"] == run.summary["eval"]
        assert au.train(resume=run.folder, rewards=[letters]).summary["eval"] == run.summary["eval"]
        out = au.export(run.folder, "merged", tmp_path / "out", dtype="float32").path
        onward = au.check(au.load_config(config, {"model.adapter": run.folder})).require_job()
    exported, original = (
        load_file(each / "model.safetensors")["model.embed_tokens.weight"]
        for each in (out, tiny_qwen)
    )
    assert exported.equal(original.float())
    assert read_json(run.adapter / "adapter_config.json")["revision"] == first
    assert onward.config.model.revision == first


def test_a_local_model_that_changed_is_not_evaluated_or_exported(tiny_qwen, tiny_llama, tmp_path):
    model = shutil.copytree(tiny_qwen, tmp_path / "model")
    config = short_run(model, grpo__max_steps=1)
    run = au.train(config, rewards=[letters], output_dir=tmp_path / "run").folder
    shutil.copy(tiny_llama / "model.safetensors", model)
    with pytest.raises(au.InputError, match="does not hold the model"):
        au.export(run, "merged", tmp_path / "out")


REWARD = """
def score(completions):
    from scale import SCALE
    return [SCALE * len(set(reply["content"])) for (reply,) in completions]
"""


def test_a_run_that_is_moved_alone_uses_its_own_tasks_and_code(tiny_qwen, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "rew.py").write_text(REWARD)
    (project / "scale.py").write_text("SCALE = 0.01")
    file = write_csv(project / "tasks.csv", [f"Say {n},{n}" for n in range(20)])
    config = short_run(tiny_qwen, data__train=file, rewards=[f"{project}/rew.py:score"])
    summary = au.train(config, output_dir=project / "runs" / "one").summary
    (elsewhere := tmp_path / "elsewhere" / "runs").mkdir(parents=True)
    run = shutil.move(project / "runs" / "one", elsewhere)
    shutil.rmtree(project)
    (elsewhere.parent / "rew.py").write_text(REWARD)  # the same, but it imports another module
    (elsewhere.parent / "scale.py").write_text("raise SystemExit('a stranger was run')")
    write_csv(elsewhere.parent / "tasks.csv", ["Other,1"] * 20)
    # A process of its own, as this one has imported `scale`.
    command = [sys.executable, ROOT / "train_agent.py", "eval", run, "--json"]
    assert json.loads(subprocess.check_output(command))["eval"] == summary["eval"]


def test_a_resume_takes_the_recorded_code_while_it_exists_and_then_the_copy(
    tiny_qwen, tmp_path, capfd
):
    (file := tmp_path / "mine.py").write_text(
        "def mine(completions): return [1] * len(completions)"
    )
    config = short_run(tiny_qwen, rewards=[f"{file}:mine"], grpo__max_steps=1, eval__size=0)
    run = au.train(config, output_dir=tmp_path / "run").folder
    run = shutil.copytree(run, tmp_path / "copy" / "run")
    file.write_text("def mine(completions): return [7] * len(completions)")
    (run.parent / "mine.py").write_text("def mine(completions): return [9] * len(completions)")
    for steps in (2, 3):
        au.train(
            au.load_config(RunFolder(run).config_source(), {"grpo.max_steps": steps}), resume=run
        )
        file.unlink(missing_ok=True)
    assert [row["reward"] for row in step_rows(run)] == [1, 7, 7]
    assert "uses its own copy" in capfd.readouterr().err
