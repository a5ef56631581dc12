"""Whether a run's before and after are what a careful user would have measured."""

import itertools
import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import art_unsloth as au
from art_unsloth.cli import main
from art_unsloth.cli.output import describe_result
from tests.judge_server import JudgeServer, Raw
from tests.runs_on_disk import letters, read_json, short_run, write_csv
from tests.tiny_models import real_template

QWENS_OWN = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 20}


def first_rows(run):
    return read_json(run.folder / "evaluations" / "step-0.json")


def test_the_base_model_answers_as_in_stock_greedy_generate(tiny_qwen, tmp_path):
    changes = {"grpo__max_steps": 1, "eval__max_completion_length": None, "eval__size": 2}
    run = au.train(short_run(tiny_qwen, **changes), rewards=[letters], output_dir=tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tiny_qwen, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(tiny_qwen)
    for row in (rows := first_rows(run)):
        inputs = tokenizer.apply_chat_template(
            row["prompt"], add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=512)
        reply = ids[0, inputs["input_ids"].shape[1] :]
        assert row["tokens"] == len(reply) > 12
        assert row["completion"][0]["content"] == tokenizer.decode(reply, skip_special_tokens=True)
    gain = run.summary["eval"]
    assert gain["decoding"] == rows[0]["decoding"]
    assert gain["cut_off"]["before"] == sum(row["tokens"] == 512 for row in rows) / 2
    assert "answered greedily, with up to 512 tokens" in describe_result(run)


def test_a_task_of_being_brief_is_evaluated_within_its_own_limit(tiny_qwen, tmp_path):
    config = short_run(tiny_qwen, grpo__max_steps=1, eval__max_completion_length=3)
    run = au.train(config, rewards=[letters], output_dir=tmp_path)
    assert {row["tokens"] for row in first_rows(run)} == {3}
    assert "100% were cut off before and 100% after" in describe_result(run)


def test_each_reply_of_a_game_gets_room_too(tiny_qwen, tmp_path):
    changes = {"grpo__max_completion_length": 192, "eval__max_completion_length": 312}
    config = short_run(tiny_qwen, data__train="frozenlake", grpo__max_steps=1, **changes)
    replies = [
        row["completion"][0]["content"] for row in first_rows(au.train(config, output_dir=tmp_path))
    ]
    assert 4 < max(map(len, replies)) <= 4 + 120 // 6


@pytest.mark.parametrize(
    ("template", "asked", "used"),
    [
        ("qwen2_5.jinja", None, (0, 1, 0)),
        ("qwen3.jinja", None, (0.6, 0.95, 20)),
        ("qwen3.jinja", 0, (0, 1, 0)),
        ("qwen2_5.jinja", 0.7, (0.7, 1, 0)),
    ],
)
def test_only_a_model_that_thinks_takes_its_own_settings(
    tiny_qwen, tmp_path, template, asked, used
):
    model = shutil.copytree(tiny_qwen, tmp_path / "model")
    (model / "chat_template.jinja").write_text(real_template(template))
    (model / "generation_config.json").write_text(json.dumps(QWENS_OWN))
    decoding = au.check(short_run(model, eval__temperature=asked)).require_job().decoding
    assert (decoding.temperature, decoding.top_p, decoding.top_k) == used


def test_the_plan_and_the_check_allow_for_the_evaluations_length(tiny_qwen):
    def cache(length):
        report = au.check(short_run(tiny_qwen, eval__max_completion_length=length))
        return next(x["gib"] for x in report.facts["memory"]["items"] if x["name"] == "KV cache")

    assert cache(3000) > 5 * cache(12)
    (problem,) = au.check(short_run(tiny_qwen, eval__max_completion_length=5000)).problems
    assert problem.key == "eval.max_completion_length"


def test_sampled_evaluations_draw_the_same_numbers_before_and_after(tiny_qwen, tmp_path):
    changes = {"eval__temperature": 1, "eval__size": 70, "grpo__learning_rate": 0}
    config = short_run(tiny_qwen, grpo__max_steps=1, **changes)
    rows = first_rows(au.train(config, rewards=[letters], output_dir=tmp_path))
    assert rows == read_json(tmp_path / "evaluations" / "step-1.json")
    assert len({row["completion"][0]["content"] for row in rows}) == 70


def test_a_judge_that_sometimes_fails_makes_up_no_gain(tiny_qwen, tmp_path):
    calls = itertools.count()
    with JudgeServer(lambda _: {"score": 0.8} if next(calls) % 7 else Raw(400)) as server:
        changes = {"grpo__max_steps": 1, "grpo__learning_rate": 0, "eval__size": 40}
        config = short_run(tiny_qwen, rewards=["helpfulness"], **changes, **server.settings)
        run = au.train(config, output_dir=tmp_path)
    gain = run.summary["eval"]
    assert gain["before"] == gain["after"] == pytest.approx(first_score(run))
    assert gain["unscored"] == 40 - gain["n"] > 0
    assert f"{gain['unscored']} more tasks went unscored" in describe_result(run)


def first_score(run):
    return next(filter(None, (row["scores"]["helpfulness"] for row in first_rows(run))))


@pytest.fixture
def mostly_billing(tmp_path):
    labels = ["billing" if n % 20 else "shipping" for n in range(200)]
    return write_csv(tmp_path / "a.csv", [f"Ticket {n},{label}" for n, label in enumerate(labels)])


def test_a_model_that_only_learned_the_commonest_label_is_not_better(
    tiny_qwen, mostly_billing, tmp_path, capfd
):
    lessons = [{"prompt": f"Ticket {n}", "completion": "billing"} for n in range(200)]
    changes = {
        "sft__learning_rate": 0.005,
        "sft__max_steps": 120,
        "lora__r": 16,
        "grpo__max_steps": 1,
    }
    changes |= {"data__max_samples": None, "eval__size": 40, "grpo__learning_rate": 0}
    changes |= {"data__as_written": True}  # or the system prompt on the GPU would list the labels
    config = short_run(tiny_qwen, data__train=mostly_billing, **changes)
    run = au.train(config, transcripts=lessons, output_dir=tmp_path / "run")
    gain = run.summary["warm_start"]
    assert gain["before"] == 0 and gain["after"] == gain["constant"]["score"] > 0.8
    main(["eval", str(run.folder)])
    for said in (describe_result(run), capfd.readouterr().out):
        assert (
            "does not clearly beat one constant answer" in said and "model got better" not in said
        )
        assert f"always replying 'billing', scores {gain['after']:.3f}" in said
    card = au.export(run.folder, "adapter", tmp_path / "out").card.read_text()
    assert "One constant answer" in card
    assert "billing" not in card + (tmp_path / "out" / "export.json").read_text()


def test_the_audit_names_a_constant_answer(mostly_billing, capfd):
    with pytest.raises(SystemExit, match="1"):
        main(["audit", "--train-file", str(mostly_billing)])
    assert "One constant answer, 'billing', is right for 95%" in capfd.readouterr().out


def test_regression_files_are_measured_from_the_runs_start(tiny_qwen, tmp_path):
    file = write_csv(
        tmp_path / "train.csv", [f"Say {n},{n},x" for n in range(10)], "question,answer,kind"
    )
    like = write_csv(
        tmp_path / "like.csv", [f"Say {n},{n},x" for n in range(30)], "question,answer,kind"
    )
    other = write_csv(tmp_path / "other.csv", [f"Name {n},a{n}" for n in range(7)])

    def fewer_letters(completions, kind):
        return [-sum(map(str.isalpha, reply["content"])) / 12 for (reply,) in completions]

    changes = {"data__train": file, "eval__also": [like, other], "eval__size": 30}
    config = short_run(tiny_qwen, grpo__learning_rate=0.05, **changes)
    run = au.train(config, rewards=[fewer_letters], output_dir=tmp_path / "run")
    first, second = run.summary["also"].values()
    assert (first["metric"], first["n"], second["metric"], second["n"]) == (
        "total",
        22,
        "correctness",
        7,
    )
    again = au.evaluate(run.folder, rewards=[fewer_letters], overrides={"data.eval": like})["eval"]
    assert (first["before"], first["after"]) == (again["before"], again["after"])
    assert first["before"] != first["after"]
    assert f"22 tasks of {like}" in describe_result(run)
    (problem,) = au.check(short_run(tiny_qwen, eval__also=[tmp_path / "none.csv"])).problems
    assert problem.key == "eval.also.0"


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "is_worse"), [(5e-3, True), (0, False)])
def test_a_run_that_wrecks_the_model_says_so(smol, tmp_path, rate, is_worse):
    changes = {"grpo.learning_rate": rate, "grpo.max_steps": 5 if rate else 1, "eval.size": 0}
    changes |= {"grpo.max_completion_length": 8, "grpo.per_device_train_batch_size": 8}
    changes["model.max_seq_length"] = 112  # a wrecked model never ends its reply
    config = au.load_config("smol-demo", changes | {"wandb.mode": "disabled"})
    run = au.train(config, rewards=[letters], output_dir=tmp_path)
    retention = read_json(tmp_path / "summary.json")["retention"]
    assert retention["before"] > 0.5 and retention["worse"] is is_worse
    assert (retention["interval"][1] < 0) is is_worse
    assert ("got worse at other things" in describe_result(run)) is is_worse


def test_the_constant_answer_is_that_of_the_evaluation_file(tiny_qwen, mostly_billing, tmp_path):
    even = write_csv(tmp_path / "even.csv", [f"Note {n},label {n}" for n in range(20)])
    changes = {"data__train": even, "data__eval": mostly_billing, "eval__size": 20}
    run = au.train(short_run(tiny_qwen, grpo__max_steps=1, **changes), output_dir=tmp_path / "run")
    assert run.summary["eval"]["constant"]["reply"] == "billing"
    other = au.evaluate(run.folder, overrides={"data": {"eval": str(mostly_billing)}})
    assert other["eval"]["n"] == 200
    exported = au.export(run.folder, "adapter", tmp_path / "out").path
    for alone in (exported, shutil.copytree(run.adapter, tmp_path / "copy")):
        onward = au.check(short_run(tiny_qwen, data__train=even, model__adapter=alone))
        assert onward.require_job().eval_tasks == []
