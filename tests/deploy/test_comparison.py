import json
import shutil

import pytest

import art_unsloth as au
from art_unsloth.cli import main
from art_unsloth.deploy.comparison import pass_at
from art_unsloth.runs.trained import Trained
from tests.judge_server import JudgeServer, Raw
from tests.runs_on_disk import letters, read_json, short_run, write_csv

REWARDS = [{"use": "tests/runs_on_disk.py:letters"}]


def train(model, folder, **changes):
    settings = {"rewards": REWARDS, "eval__size": 8, "grpo__learning_rate": 0.05} | changes
    return au.train(short_run(model, **settings), output_dir=folder).folder


@pytest.fixture(scope="module")
def run(tiny_qwen, tmp_path_factory):
    return train(tiny_qwen, tmp_path_factory.mktemp("run"), eval__every=1, grpo__max_steps=6)


def write_tasks(path, numbers):
    path.write_text(
        "".join(json.dumps({"prompt": f"Say {n}.", "answer": n}) + "\n" for n in numbers)
    )
    return path


def test_one_sample_repeats_the_runs_own_evaluation(run):
    result = au.evaluate(run, samples=1)
    assert result["eval"] == read_json(run / "summary.json")["eval"]
    assert result["eval"]["before"] != result["eval"]["after"]


def test_the_table_and_the_json_agree(run, capfd):
    main(["eval", str(run), "--samples=3", "--pass-score=0.5", "--json"])
    result = json.loads(capfd.readouterr().out)
    assert list(result["rewards"]) == ["letters", "total"]
    rates = [result["pass_at_k"][k]["before"] for k in ("1", "2", "3")]
    assert rates == sorted(rates) and rates[0] < rates[-1]
    assert all(task["after"] > task["before"] for task in result["better"])
    gains = sum(task["after"] - task["before"] for task in result["better"] + result["worse"])
    assert gains / 8 == pytest.approx(result["eval"]["after"] - result["eval"]["before"])
    main(["eval", str(run), "-k3", "--pass-score=0.5"])
    table = capfd.readouterr().out
    assert f"got better: {len(result['better'])}" in table and "pass@3" in table
    assert f"{result['eval']['after']:.3f}" in table


def test_a_model_differs_from_itself_by_nothing(run):
    result = au.evaluate(run, against=run / "checkpoints" / "checkpoint-6", samples=1)
    assert result["better"] == result["worse"] == []
    assert result["eval"]["before"] == result["eval"]["after"] and "better" not in result["verdict"]


def test_another_run_may_have_another_rank_and_other_layers(run, tiny_qwen, tmp_path):
    other = train(tiny_qwen, tmp_path, lora__r=2, lora__target_modules=["v_proj"])
    result = au.evaluate(run, against=other, samples=1)["eval"]
    scores = [read_json(each / "summary.json")["eval"]["after"] for each in (other, run)]
    assert [result["before"], result["after"]] == pytest.approx(scores)


def test_runs_of_two_base_models_are_refused(run, tiny_llama, tmp_path):
    other = train(tiny_llama, tmp_path, grpo__max_steps=1, eval__size=0)
    with pytest.raises(au.InputError, match="its own base"):
        au.evaluate(run, against=other)
    with pytest.raises(au.InputError, match="held no tasks out"):
        au.evaluate(other)


def test_the_best_checkpoint_is_chosen_on_one_half_and_measured_on_the_other(run):
    def mean(step, half):
        rows = read_json(run / "evaluations" / f"step-{step}.json")[half::2]
        return sum(row["total"] for row in rows) / len(rows)

    best = read_json(run / "summary.json")["best"]
    assert best["step"] == max(range(1, 7), key=lambda step: mean(step, 0))
    assert (best["eval"]["n"], best["eval"]["after"]) == (4, pytest.approx(mean(best["step"], 1)))
    assert Trained.find(run / "best").measured() == best["eval"]
    assert Trained(Trained.find(run).folder, run / "checkpoints" / "any", best["step"]).is_best
    result = au.evaluate(run, checkpoint="best", samples=1)
    assert result["eval"] == best["eval"] and "4 of 8 tasks are left out" in result["notes"][-1]


def test_a_copy_of_a_task_that_chose_does_not_measure(tiny_qwen, tmp_path):
    file = write_tasks(tmp_path / "held_out.jsonl", [1, 1, 2, 3])
    run = train(tiny_qwen, tmp_path / "run", data__eval=file, eval__every=1, grpo__max_steps=1)
    assert read_json(run / "summary.json")["best"]["eval"]["n"] == 1


def test_the_best_adapter_outlives_its_checkpoint(tiny_qwen, tmp_path):
    @au.reward(name="letters")
    def worsening(_):
        return next(scores)

    scores = iter(range(0, -(10**6), -1))
    config = short_run(tiny_qwen, eval__every=1, grpo__save_total_limit=1, health__audit=False)
    summary = au.train(config, rewards=[worsening], output_dir=tmp_path).summary
    assert summary["best"]["step"] == Trained.find(tmp_path, "best").step == 1
    with pytest.raises(au.InputError, match=r"(?s)no checkpoint 1.*one of 4, best"):
        Trained.find(tmp_path, 1)


def test_a_file_is_taken_whole_but_for_what_was_trained_on(tiny_qwen, tmp_path, capfd):
    file = write_tasks(tmp_path / "train.jsonl", range(10))
    run = train(tiny_qwen, tmp_path / "run", data__train=str(file), grpo__max_steps=1)
    file.unlink()
    run = shutil.move(run, tmp_path / "moved")
    new = write_tasks(tmp_path / "new.jsonl", range(30))
    main(["eval", str(run), "--eval-file", str(new), "-k1", "--json"])
    assert json.loads(capfd.readouterr().out)["eval"]["n"] == 30 - 8


def test_what_shaped_the_adapter_that_a_run_started_from_is_not_held_out(tiny_qwen, tmp_path):
    class Rewording(au.Env):
        def reset(self, task):
            return f"Solve: {task.question}"

        def step(self, _):
            return au.Step(done=True)

    config = short_run(tiny_qwen, grpo__max_steps=1, sft__max_steps=1, eval__size=0)
    transcript = [{"role": "user", "content": "One?"}, {"role": "assistant", "content": "1"}]
    config.model.adapter = str(
        au.sft(config, transcripts=[transcript], output_dir=tmp_path / "first").folder
    )
    objects = {"rewards": [letters], "env": Rewording}
    run = au.train(config, tasks=["Two?", "Three?"], output_dir=tmp_path / "second", **objects)
    result = au.evaluate(run.folder, tasks=["One?", "Two?", "Four?"], samples=1, **objects)
    assert result["eval"]["n"] == 1


def test_a_built_in_task_gives_as_many_tasks_as_the_run_held_out(run):
    assert au.evaluate(run, overrides={"data.eval": "letters"}, samples=1)["eval"]["n"] == 8


def test_a_win_rate_has_no_pass_at_k(run):
    longer = au.Reward("longer", lambda group: [len(r.text) for r in group], relative=True)
    result = au.evaluate(run, rewards=[longer], samples=2)
    assert (result["eval"]["win_rate"], result["pass_at_k"]) == (result["eval"]["after"], {})


def test_each_value_of_a_column_gets_its_own_result_and_the_run_keeps_it(run, tmp_path, capfd):
    rows = [f"Say {n},{n},{'easy' if n % 3 else 'hard'}" for n in range(9)]
    file = write_csv(tmp_path / "new.csv", rows, "question,answer,Level")
    main(["eval", str(run), "--eval-file", str(file), "--by", "level", "--checkpoint", "6"])
    table = [line.split()[:2] for line in capfd.readouterr().out.splitlines()]
    assert ["easy", "6"] in table and ["hard", "3"] in table
    kept = read_json(max(run.glob("evaluations/eval-*"), key=lambda each: each.stat().st_mtime_ns))
    assert (kept["source"], kept["checkpoint"]["step"]) == (str(file), 6)
    assert kept["eval"]["decoding"]["temperature"] == 0
    hard = [row["total"] for row in kept["rows"]["after"] if row["info"]["Level"] == "hard"]
    assert kept["by"]["hard"]["after"] == pytest.approx(sum(hard) / 3)
    with pytest.raises(au.InputError, match=r"(?s)no column 'levle'.*Level"):
        au.evaluate(run, by="levle", overrides={"data.eval": file})


@pytest.mark.parametrize("is_setting", [True, False], ids=["a setting", "in the tasks"])
def test_new_tasks_get_the_runs_system_prompt_and_the_report_says_so(
    tiny_qwen, tmp_path, capfd, is_setting
):
    system = [] if is_setting else [{"role": "system", "content": "Be brief."}]
    tasks = [[*system, {"role": "user", "content": f"Count to {n}."}] for n in range(10)]
    changes = {"data__system_prompt": "Be brief." if is_setting else None, "grpo__max_steps": 1}
    config = short_run(tiny_qwen, rewards=REWARDS, **changes)
    run = au.train(config, tasks=map(au.Task, tasks), output_dir=tmp_path / "run").folder
    command = ["eval", str(run), "--eval-file", str(write_tasks(tmp_path / "a.jsonl", range(3)))]
    for options, role in (([], "system"), (["--set", "data.system_prompt=null"], "user")):
        main([*command, *options])
        said = "'Be brief.'. To leave it out, add --set data.system_prompt=null."
        assert (said in capfd.readouterr().out) is (role == "system")
        (kept,) = run.glob("evaluations/eval-*")
        assert read_json(kept)["rows"]["after"][0]["prompt"][0]["role"] == role
        kept.unlink()


def test_tasks_and_rewards_may_come_from_python(run):
    result = au.evaluate(run, tasks=["Hi.", "Ho."], rewards=[letters], samples=1)
    assert result["eval"]["n"] == 2


@pytest.mark.parametrize(
    ("k", "scores", "chance"),
    [(1, [1, 0, 0, 0], 0.25), (2, [1, 0, 0, 0], 0.5), (2, [1, 1, 0], 1), (2, [0.9, None, 0], 0)],
)
def test_pass_at_k(k, scores, chance):
    assert pass_at(k, scores, 1.0) == chance
    assert pass_at(5, scores, 1.0) is None


def test_a_judge_that_is_down_ends_the_comparison_with_no_result(run):
    rubric = [{"use": "rubric", "options": {"criteria": "Be brief."}}]
    with JudgeServer(lambda _: Raw(400)) as judge:
        overrides = {key.replace("__", "."): value for key, value in judge.settings.items()}
        with pytest.raises(au.RunError, match="The judge has failed"):
            au.evaluate(run, rewards=rubric, overrides=overrides)
