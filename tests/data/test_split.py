import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import art_unsloth as au
from art_unsloth.cli import main
from art_unsloth.training.job.context import opening_of
from art_unsloth.training.job.split import Split
from art_unsloth.types import Task
from tests.runs_on_disk import letters, read_json, read_rows, short_run, write_csv


def sides(model, **changes):
    job = au.check(short_run(model, **{"data__max_samples": None} | changes)).require_job()
    return job.tasks, job.eval_tasks


@given(st.lists(st.integers(0, 30), min_size=5), st.integers(0, 20), st.integers(0, 9))
def test_hold_out_is_bounded_and_leaks_nothing(prompts, size, seed):
    tasks = [Task(str(prompt), seed=index) for index, prompt in enumerate(prompts)]
    train, evaluation = Split(seed).hold_out(tasks, size)
    held = [task.question for task in evaluation]
    assert len(set(held)) == len(held) <= size
    assert train == [task for task in tasks if task.question not in held]
    assert len(train) >= 0.8 * len(tasks)


def test_the_seed_alone_decides_and_the_room_is_filled():
    tasks = [Task(str(number)) for number in range(100)]
    first, again, other = (Split(seed).hold_out(tasks, 128)[1] for seed in (0, 0, 1))
    assert first == again != other
    assert len(first) == 20
    assert Split().hold_out(tasks[::-1], 128)[1] == first[::-1]


@pytest.mark.parametrize(
    "copy",
    [
        'WHAT\'S 12 + 5 IN "CAFÉ"\nMONEY?',
        'What\'s  12\t+ 5 in "café"\r\nmoney?',
        'What\'s 12+5 in "café" money ?',
        "What’s 12 + 5 in “café”\nmoney？",
        ' What\'s 12 + 5 in "cafe\u0301"\u00a0money',
        'What\'s 12 + 5 in "café" money.',
    ],
)
def test_a_copy_that_is_typed_differently_is_the_same_task(copy):
    system = {"role": "system", "content": "Be brief."}
    task = Task([system, {"role": "user", "content": copy}])
    assert Split().without([task], [Task('What\'s 12 + 5 in "café"\nmoney?')]) == []


@pytest.mark.parametrize(
    "pair",
    [
        ("What is 5 + 3?", "What is 5 - 3?"),
        ("Is -5 even?", "Is 5 even?"),
        ("Add 1 2 and 3", "Add 12 and 3"),
        ("Double 1.5", "Double 15"),
        ("Sum 1, 234", "Sum 1,234"),
        ("Compute 5!", "Compute 5"),
        ("Compute 2³", "Compute 23"),
        ("Is a < b?", "Is a > b?"),
        ("Round 0.3...", "Round 0.3"),
        ("Translate: si", "Translate: sí"),
    ],
)
def test_tasks_that_mean_different_things_stay_apart(pair):
    one, other = map(Task, pair)
    assert Split().without([one], [other]) == [one]


def test_columns_tell_hidden_problems_apart():
    infos = [{"a": [1], "b": 2}, {"b": 2, "a": [1]}, {"a": [2], "b": 2}]
    first, same, other = (Task("Guess.", info=info) for info in infos)
    assert Split(identity="columns").without([same, other], [first]) == [other]


def test_no_copy_of_a_held_out_task_is_trained_on(tiny_qwen, tmp_path):
    forms = ("What is {}'s double?", "WHAT IS {}'S DOUBLE?", "What  is {}’s double")
    rows = [f"{form.format(n)},{2 * n}" for form in forms for n in range(100)]
    train, held = sides(tiny_qwen, data__train=write_csv(tmp_path / "a.csv", rows), eval__size=128)
    assert len({task.answer for task in held}) == len(held) == 20
    assert not {task.answer for task in held} & {task.answer for task in train}


def test_a_file_that_is_sorted_by_label_is_sampled_as_a_whole(tiny_qwen, tmp_path, capfd):
    rows = [f"Message {n} about {label},{label}" for label in range(20) for n in range(100)]
    file = write_csv(tmp_path / "sorted.csv", rows)
    _, held = sides(tiny_qwen, data__eval=file, data__max_samples=5, eval__size=128)
    assert len(held) == 128 and len({task.answer for task in held}) >= 19
    for options in (["tasks"], ["tasks", "--transcripts", "--set=sft.max_samples=128"]):
        file.write_text(
            file.read_text().replace("answer", "completion" if options[1:] else "answer")
        )
        main([*options, "--train-file", str(file), "--max-samples=128"])
        printed = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
        labels = {row.get("answer") or row["messages"][-1]["content"] for row in printed}
        assert len(printed) == 128 and len(labels) >= 19


def test_one_question_twelve_times_is_one_task(tiny_qwen, tmp_path, capfd):
    rows = [f"{'What is it?'.upper() if n % 2 else 'What is it'},{n % 3}" for n in range(12)]
    config = short_run(tiny_qwen, data__eval=write_csv(tmp_path / "a.csv", rows), eval__size=128)
    run = au.train(config, rewards=[letters], output_dir=tmp_path / "run")
    assert (run.summary["eval"]["n"], run.summary["eval"]["interval"]) == (1, None)
    again = au.evaluate(run.folder, tasks=["Why?"] * 12, rewards=[letters])
    assert again["eval"]["n"] == 1 and "too few tasks to tell" in again["verdict"]


@pytest.mark.parametrize("warm_start", [False, True])
def test_a_second_run_holds_out_nothing_that_the_first_trained_on(tiny_qwen, tmp_path, warm_start):
    def run(name, count, **changes):
        file = write_csv(tmp_path / "a.csv", [f"Say {n},{n}" for n in range(count)])
        changes |= {"data__max_samples": None, "eval__size": 20, "grpo__max_steps": 1}
        config = short_run(tiny_qwen, data__train=file, **changes)
        return au.train(config, rewards=[letters], output_dir=tmp_path / name).folder

    def held_out(folder):
        return [int(row["answer"]) for row in read_json(folder / "evaluations" / "step-0.json")]

    first = run("first", 80)
    lessons = write_csv(
        tmp_path / "b.csv", [f"Say {n},{n}" for n in range(100)], "prompt,completion"
    )
    warming = {"sft__data": lessons, "sft__max_steps": 1} if warm_start else {}
    second = run("second", 100, model__adapter=first, data__seed=1, **warming)
    assert len(held := held_out(second)) == 20
    assert all(number >= 80 or number in held_out(first) for number in held)
    longer = au.load_config(second / "config.yaml", {"grpo.max_steps": 2})
    au.train(longer, resume=second, rewards=[letters])
    assert held_out(second) == held
    assert not {int(row["answer"]) for row in read_rows(second / "rollouts.jsonl")} & {*held}


@pytest.mark.parametrize("size", [3, 4])
def test_a_lakes_held_out_maps_are_never_trained_on(tiny_qwen, size):
    changes = {"model.name": str(tiny_qwen), "env.options": {"kwargs": {"size": size}}}
    config = au.load_config("smol-frozenlake", changes | {"data.max_samples": 300})
    job = au.check(config).require_job()
    trained, held = (
        [opening_of(task, job.env)[0][-1]["content"] for task in tasks]
        for tasks in (job.tasks, job.eval_tasks)
    )
    assert len(set(held)) == len(held) >= 16 and len(trained) >= 16
    assert not set(held) & set(trained)
