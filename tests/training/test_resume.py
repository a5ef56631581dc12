import os
import shutil
import signal
import sqlite3
from contextlib import closing
from datetime import datetime, timedelta
from fractions import Fraction
from types import SimpleNamespace

import numpy
import pytest
from safetensors.torch import load_file, save_file

import art_unsloth as au
from art_unsloth.rollout import chat_files
from art_unsloth.runs.folder import RunFolder
from art_unsloth.training.resume import tasks_digest
from tests.judge_server import JudgeServer, Raw
from tests.runs_on_disk import letters, read_json, read_rows, short_run, step_rows
from tests.tiny_models import real_template
from tests.wandb_server import API_KEY, WandbServer, isolate_wandb

SETTINGS = {
    "grpo__max_steps": 10,
    "grpo__beta": 0.05,
    "grpo__lr_scheduler_type": "linear",
    "eval__every": 5,
}


def doing_at_step(step, action):
    @au.reward(name="letters")
    def reward(rollout):
        if rollout.step == step:
            action()
        return letters(rollout)

    return reward


def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


@pytest.fixture(scope="module")
def unbroken(tiny_qwen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return au.train(short_run(tiny_qwen, **SETTINGS), rewards=[letters], output_dir=folder).folder


def assert_same_run(folder, unbroken):
    assert read_rows(folder / "rollouts.jsonl") == read_rows(unbroken / "rollouts.jsonl")
    both = (folder, unbroken)
    got, wanted = ([row["step"] for row in read_rows(each / "metrics.jsonl")] for each in both)
    assert got == wanted
    got, wanted = (load_file(each / "adapter" / "adapter_model.safetensors") for each in both)
    assert all(got[name].equal(wanted[name]) for name in wanted)


def test_ctrl_c_saves_and_says_how_to_continue(tiny_qwen, unbroken, tmp_path, capfd):
    with pytest.raises(KeyboardInterrupt):
        rewards = [doing_at_step(3, ctrl_c)]
        au.train(short_run(tiny_qwen, **SETTINGS), rewards=rewards, output_dir=tmp_path)
    assert f"--resume {tmp_path}" in capfd.readouterr().err
    assert read_json(tmp_path / "run.json")["status"] == "stopped"
    assert (tmp_path / "checkpoints" / "checkpoint-3").is_dir()
    au.train(resume=tmp_path, rewards=[letters])
    assert_same_run(tmp_path, unbroken)


def test_a_half_written_checkpoint_is_passed_over(tiny_qwen, unbroken, tmp_path):
    with pytest.raises(au.InputError, match="ZeroDivisionError"):
        rewards = [doing_at_step(5, lambda: 1 / 0)]
        au.train(short_run(tiny_qwen, **SETTINGS), rewards=rewards, output_dir=tmp_path)
    os.truncate(tmp_path / "checkpoints" / "checkpoint-5" / "optimizer.pt", 100)
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 6, "rew')
    au.train(resume=tmp_path, rewards=[letters])
    assert_same_run(tmp_path, unbroken)


def test_a_changed_rank_is_refused(unbroken):
    changed = au.load_config(unbroken / "config.yaml", {"lora.r": 8})
    with pytest.raises(au.InputError, match=r"lora\.r: The run has 4, not 8"):
        au.train(changed, resume=unbroken, rewards=[letters])
    assert read_json(unbroken / "run.json")["status"] == "finished"


def test_an_edited_config_file_is_refused_too(unbroken, tmp_path):
    config = shutil.copytree(unbroken, tmp_path / "run") / "config.yaml"
    config.write_text(config.read_text().replace("  r: 4", "  r: 8"))
    with pytest.raises(au.InputError, match=r"lora\.r: The run has 4, not 8"):
        au.train(resume=config.parent, rewards=[letters])


def test_changed_tasks_are_refused(unbroken):
    with pytest.raises(au.InputError, match="tasks or transcripts have changed"):
        changed = au.load_config(unbroken / "config.yaml", {"data.train": "letters"})
        au.train(changed, resume=unbroken, rewards=[letters])


@pytest.mark.parametrize("make", [numpy.int64, Fraction, lambda number: {number}])
def test_answers_that_json_lacks_are_compared_too(tiny_qwen, make):
    def digest(answer):
        report = au.check(short_run(tiny_qwen), tasks=[au.Task("Hi?", answer)], rewards=[letters])
        return tasks_digest(report.job)

    assert digest(make(1)) == digest(make(1)) != digest(make(2))


def test_a_folder_that_is_being_written_is_refused(unbroken):
    with RunFolder(unbroken).locked(), pytest.raises(au.InputError, match="Another process"):
        au.train(resume=unbroken, rewards=[letters])


def test_a_reward_file_may_be_moved_and_fixed_and_the_run_says_so(tiny_qwen, tmp_path, capfd):
    (file := tmp_path / "mine.py").write_text("def mine(completions, **_): return 1 / 0")
    config = short_run(tiny_qwen, rewards=[f"{file}:mine"], grpo__max_steps=1, eval__size=0)
    with pytest.raises(au.InputError, match="ZeroDivisionError"):
        au.train(config, output_dir=tmp_path / "run")
    (moved := tmp_path / "moved").mkdir()
    (moved / "mine.py").write_text("def mine(completions, **_): return [1] * len(completions)")
    file.unlink()
    changes = {"rewards": [f"{moved}/mine.py:mine"], "grpo.save_steps": 7}
    au.train(au.load_config(config, changes), resume=tmp_path / "run")
    said = capfd.readouterr().err
    assert "mine.py has been edited" in said
    assert "grpo.save_steps was 2, and is now 7" in said


@pytest.mark.parametrize("answered", [4, 0], ids=["in a step", "in an evaluation"])
def test_a_judge_that_goes_down_leaves_no_trace(tiny_qwen, tmp_path, answered):
    with JudgeServer(lambda _: {"score": 1}) as server:
        changes = {"grpo__max_steps": 1, "health__max_judge_failures": 2, "health__audit": False}
        config = short_run(tiny_qwen, rewards=["helpfulness"], **changes, **server.settings)
        answers = iter([{"score": 1}] * answered)
        server.answer = lambda _: next(answers, Raw(401))
        with pytest.raises(au.RunError, match="times in a row"):
            au.train(config, output_dir=tmp_path)
        server.answer = lambda _: {"score": 1}
        summary = au.train(resume=tmp_path).summary
    assert [row["rewards/helpfulness/unscored"] for row in step_rows(tmp_path)] == [0]
    assert summary["eval"]["n"] == 4


def test_an_outage_shorter_than_the_limit_in_one_step_spoils_no_step(tiny_qwen, tmp_path):
    with JudgeServer(lambda _: {"score": 1}) as server:
        changes = {"grpo__max_steps": 3, "eval__size": 0, "health__audit": False}
        changes["judge__concurrency"] = 1  # or a late answer may end the row of failures
        config = short_run(tiny_qwen, rewards=["helpfulness"], **changes, **server.settings)
        answers = iter([{"score": 1}] * 14)  # of 8 a step, and it takes 10 failures to stop
        server.answer = lambda _: next(answers, Raw(401))
        with pytest.raises(au.RunError, match="10 times in a row"):
            au.train(config, output_dir=tmp_path)
        server.answer = lambda _: {"score": 1}
        au.train(resume=tmp_path)
    assert [row["rewards/helpfulness/unscored"] for row in step_rows(tmp_path)] == [0, 0, 0]


@pytest.mark.parametrize("changed", ["lessons", "held_out"])
def test_changed_prompts_of_transcripts_are_refused(tiny_qwen, tmp_path, changed):
    files = {name: tmp_path / f"{name}.csv" for name in ("lessons", "held_out")}
    for name, file in files.items():
        file.write_text(f"prompt,completion\nSay {name}.,abc\nSay {name} again.,abc\n")
    paths = {"data__train": files["lessons"], "data__eval": files["held_out"]}
    run = au.sft(short_run(tiny_qwen, sft__max_steps=1, **paths), output_dir=tmp_path / "run")
    files[changed].write_text(files[changed].read_text().replace("Say", "Never write"))
    with pytest.raises(au.InputError, match="transcripts have changed"):
        au.sft(resume=run.folder)


def test_a_template_that_writes_the_date_lets_a_run_resume_the_next_day(
    tiny_llama, tmp_path, monkeypatch
):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "chat_template.jinja").write_text(real_template("llama3_2.jinja"))
    lessons = [{"prompt": "Hi?", "completion": "Hi."}]
    config = short_run(model, sft__max_steps=1)
    run = au.sft(config, transcripts=lessons, output_dir=tmp_path / "run")
    tomorrow = datetime.now() + timedelta(days=1)
    monkeypatch.setattr(chat_files, "datetime", SimpleNamespace(now=lambda: tomorrow))
    assert au.sft(resume=run.folder, transcripts=lessons).summary["steps"] == 1


def test_a_project_that_moves_with_its_run_needs_no_new_settings(tiny_qwen, tmp_path):
    model = shutil.copytree(tiny_qwen, (old := tmp_path / "old") / "model")
    (old / "tasks.csv").write_text("question\n" + "".join(f"Price {n}?\n" for n in range(10)))
    (old / "mine.py").write_text("def mine(completions): return [len(str(c)) for c in completions]")
    change_database(old / "shop.db", "create table prices as select 1 as price")
    files = {"data__train": old / "tasks.csv", "data__database": old / "shop.db"}
    config = short_run(model, rewards=[f"{old}/mine.py:mine"], grpo__max_steps=1, **files)
    au.train(config, output_dir=old / "runs" / "one")
    run = (new := old.rename(tmp_path / "new")) / "runs" / "one"
    assert au.evaluate(run, samples=1)["eval"]["n"] == 2
    assert au.train(resume=run).summary["model"] == str(new / "model")
    change_database(new / "shop.db", "update prices set price = 2")
    with pytest.raises(au.InputError, match=r"data\.database: .* does not hold what it held"):
        au.train(resume=run)


def change_database(file, statement):
    with closing(sqlite3.connect(file)) as connection, connection:
        connection.execute(statement)


def test_a_resume_without_the_first_evaluation_is_refused_before_it_trains(unbroken, tmp_path):
    shutil.rmtree((run := shutil.copytree(unbroken, tmp_path / "run")) / "evaluations")
    with pytest.raises(au.InputError, match=r"step-0\.json is gone"):
        au.train(resume=run, rewards=[letters])


def test_a_stop_for_dead_groups_waits_for_the_end_of_a_reused_batch(tiny_qwen, tmp_path):
    @au.reward
    def late(rollout):
        return letters(rollout) if rollout.step else 0

    whole = short_run(tiny_qwen, grpo__num_iterations=2, eval__size=0, health__audit=False)
    unbroken = au.train(whole, rewards=[late], output_dir=tmp_path / "whole").folder
    with pytest.raises(au.RunError, match="dead for 2 steps"):
        strict = au.load_config(whole, {"health.max_dead_steps": 1})
        au.train(strict, rewards=[late], output_dir=tmp_path / "run")
    au.train(whole, resume=tmp_path / "run", rewards=[late])
    assert_same_run(tmp_path / "run", unbroken)


def test_a_local_model_may_move_but_not_change(tiny_qwen, tmp_path):
    model = shutil.copytree(tiny_qwen, tmp_path / "model")
    config = short_run(model, grpo__max_steps=1, eval__size=0)
    run = au.train(config, rewards=[letters], output_dir=tmp_path / "run").folder
    model = model.rename(tmp_path / "moved")
    config = au.load_config(config, {"model.name": str(model), "grpo.max_steps": 2})
    au.train(config, resume=run, rewards=[letters])
    assert [row["step"] for row in step_rows(run)] == [1, 2]
    weights = load_file(file := model / "model.safetensors")
    tuned = {name: 2 * each if "mlp" in name else each.clone() for name, each in weights.items()}
    save_file(tuned, file, {"format": "pt"})
    with pytest.raises(au.InputError, match="does not hold what it held"):
        au.train(resume=run, rewards=[letters])


def test_the_adapter_that_a_run_started_from_may_be_gone(tiny_qwen, unbroken, tmp_path):
    start = shutil.copytree(unbroken / "adapter", tmp_path / "start")
    config = short_run(tiny_qwen, model__adapter=str(start), grpo__beta=0.05, eval__size=0)
    whole = au.train(config, rewards=[letters], output_dir=tmp_path / "whole").folder
    with pytest.raises(KeyboardInterrupt):
        au.train(config, rewards=[doing_at_step(2, ctrl_c)], output_dir=tmp_path / "run")
    shutil.rmtree(start)
    au.train(resume=tmp_path / "run", rewards=[letters])
    assert_same_run(tmp_path / "run", whole)
    assert au.load_config(tmp_path / "run" / "config.yaml").model.adapter == str(start)


def test_a_finished_run_can_be_made_longer(tiny_qwen, tmp_path):
    first = au.train(short_run(tiny_qwen), rewards=[letters], output_dir=tmp_path)
    longer = au.load_config(tmp_path / "config.yaml", {"grpo.max_steps": 6})
    second = au.train(longer, resume=tmp_path, rewards=[letters])
    assert [row["step"] for row in step_rows(tmp_path)] == [1, 2, 3, 4, 5, 6]
    assert step_rows(tmp_path)[-1]["learning_rate"] == 0.01
    assert second.summary["eval"]["before"] == first.summary["eval"]["before"]


def test_a_lengthened_run_follows_its_longer_schedule(unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    longer = au.load_config(folder / "config.yaml", {"grpo.max_steps": 12})
    au.train(longer, resume=folder, rewards=[letters])
    rates = [row["learning_rate"] for row in step_rows(folder)[10:]]
    assert rates == pytest.approx([0.01 * 2 / 12, 0.01 * 1 / 12])


@pytest.mark.slow
def test_wandb_gets_each_step_once_and_evaluation_apart(tiny_qwen, tmp_path, monkeypatch):
    folder = tmp_path / "run"
    with WandbServer() as server:
        isolate_wandb(monkeypatch, tmp_path / "home", server.url)
        monkeypatch.setenv("WANDB_API_KEY", API_KEY)
        config = short_run(tiny_qwen, wandb__mode="auto", **SETTINGS)
        with pytest.raises(KeyboardInterrupt):
            au.train(config, rewards=[doing_at_step(7, ctrl_c)], output_dir=folder)
        (folder / "checkpoints" / "checkpoint-7" / "complete.json").unlink()
        au.train(resume=folder, rewards=[letters])
    (run,) = server.runs.values()
    assert [row["step"] for row in run.history if "reward" in row] == list(range(1, 11))
    assert [row["eval/step"] for row in run.history if "eval/total" in row] == [0, 5, 10]
    assert any("completions" in row for row in run.history)


@pytest.mark.parametrize("fault", ["checkpoint is gone", "unsloth backend's"])
def test_a_resume_that_would_lose_work_or_crash_is_refused(unbroken, tmp_path, fault):
    folder = RunFolder(shutil.copytree(unbroken, tmp_path / "run"))
    if "gone" in fault:
        shutil.rmtree(folder.checkpoints)
    else:
        folder.record(backend="unsloth")
    with pytest.raises(au.InputError, match=f"(?s){fault}.*model.adapter="):
        au.train(resume=folder.path, rewards=[letters])
    assert folder.summary.exists()
    assert_same_run(folder.path, unbroken)
