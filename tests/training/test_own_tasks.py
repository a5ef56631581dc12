"""Labels, fields and several files, through a whole run and its evaluation."""

import json
from collections import Counter

import pytest

import art_unsloth as au
from art_unsloth.cli import main
from tests.deploy.serving import served_from
from tests.runs_on_disk import letters, read_rows, short_run, write_csv

TEAMS = ["billing", "shipping", "account"]


@pytest.fixture
def tickets(tmp_path):
    rows = [f"Ticket {n},{TEAMS[n % 3]},{n % 2}" for n in range(60)]
    return write_csv(tmp_path / "tickets.csv", rows, "text,category,level")


def test_a_run_on_labels_reports_each_class_and_is_served_as_it_was_asked(
    tiny_qwen, tickets, tmp_path, capfd
):
    lessons = [{"prompt": f"Ticket {n}", "completion": "billing"} for n in range(60)]
    changes = {"sft__learning_rate": 0.005, "sft__max_steps": 80, "lora__r": 16}
    changes |= {"data__max_samples": None, "eval__size": 12, "grpo__max_steps": 1}
    config = short_run(tiny_qwen, data__train=tickets, grpo__learning_rate=0, **changes)
    run = au.train(config, transcripts=lessons, output_dir=tmp_path / "run").folder
    asking = "Answer with one of these labels: account, billing, shipping"
    assert served_from(run).system_prompt == asking
    result = au.evaluate(run)
    assert {label: x["after"] for label, x in result["classes"].items()} == {
        label: label == "billing" for label in TEAMS
    }
    confused = {(each["answer"], each["given"]) for each in result["confusions"]}
    assert confused == {("shipping", "billing"), ("account", "billing")}
    more = write_csv(tmp_path / "more.csv", ["Note 1,shipping"], "text,category")
    main(["eval", str(run), "--eval-file", str(more)])
    assert "shipping -> billing" in capfd.readouterr().out
    newest = max((run / "evaluations").glob("eval-*"), key=lambda file: file.stat().st_mtime)
    assert json.loads(newest.read_text())["rows"]["after"][0]["prompt"][0]["content"] == asking


def test_each_field_is_reported(tiny_qwen, tickets, tmp_path):
    fields = {"data__answer_column": ["category", "level"], "grpo__max_steps": 1}
    fields["grpo__rescue"] = "off"
    run = au.train(short_run(tiny_qwen, data__train=tickets, **fields), output_dir=tmp_path / "a")
    assert [*run.summary["fields"]] == ["category", "level"]
    assert "rewards/field.level/mean" in read_rows(run.folder / "metrics.jsonl")[1]
    assert au.evaluate(run.folder)["fields"] == run.summary["fields"]


def test_sources_are_played_by_weight_and_reported_apart(tiny_qwen, tickets, tmp_path):
    few = write_csv(tmp_path / "few.csv", [f"Sum {n},{n}" for n in range(10)])
    sources = [tickets, {"source": few, "weight": 3}]
    changes = {"data__max_samples": None, "eval__size": 8, "grpo__max_steps": 10}
    changes |= {"grpo__num_generations": 2, "grpo__per_device_train_batch_size": 20}
    config = short_run(tiny_qwen, data__train=sources, **changes)
    run = au.train(config, rewards=["correctness", letters], output_dir=tmp_path / "run")
    played = Counter(
        (row["prompt"][0]["content"][:6], row["prompt"][1]["content"][:3])
        for row in read_rows(run.folder / "rollouts.jsonl")
    )
    assert played == {("Answer", "Tic"): 50, ("End yo", "Sum"): 150}
    counts = {name: each["n"] for name, each in run.summary["sources"].items()}
    assert counts == {str(tickets): 6, str(few): 2}
    again = au.evaluate(run.folder, rewards=["correctness", letters])
    assert again["sources"] == run.summary["sources"]


def test_two_train_files_are_both_read_and_share_their_labels(tickets, tmp_path, capfd):
    more = write_csv(tmp_path / "b.csv", [f"N {n},{['billing', 'legal'][n % 2]}" for n in range(6)])
    main(["tasks", "--train-file", str(tickets), "--train-file", str(more)])
    tasks = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
    (system,) = {task["prompt"][0]["content"] for task in tasks}
    assert len(tasks) == 66 and all(label in system for label in (*TEAMS, "legal"))


def test_banking77_needs_no_settings(tiny_qwen, shared_data, capfd):
    options = ["--preset=smol-demo", f"--train-file={shared_data}/banking77/train.csv"]
    main(["audit", *options])  # a finding would exit
    assert "a right answer" in capfd.readouterr().out
    config = short_run(tiny_qwen, data__train=shared_data / "banking77" / "train.csv")
    job = au.check(config).require_job()
    (task, *_), (correctness,) = job.eval_tasks, job.rewards
    assert len(task.labels) == 77
    for label in task.labels:
        labelled = au.Task("Hello?", label, labels=task.labels)
        for reply in (label, f"This is about {label.replace('_', ' ').strip('?')}."):
            assert correctness(au.Rollout.of(labelled, reply)) == 1, reply
            assert correctness(au.Rollout.of(task, reply)) == (label == task.answer)
