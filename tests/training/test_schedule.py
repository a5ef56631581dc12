import itertools
from collections import Counter

import pytest

import art_unsloth as au
from art_unsloth.backends.portable.backend import PortableTrainer
from art_unsloth.data.sources import tasks_from_python
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.training.task_queue import TaskQueue
from tests.runs_on_disk import letters, read_rows, short_run, step_rows
from tests.training.test_resume import assert_same_run, ctrl_c

TASKS = [au.Task(f"Say {n}.", seed=n) for n in range(100)]


def played(schedule, steps=200):
    counts = Counter()
    for _ in range(steps):
        tasks = schedule.take(4)
        schedule.commit([task.seed >= 20 for task in tasks])
        counts.update(task.seed for task in tasks)
    return counts


def test_every_task_is_played_each_round_in_a_new_order():
    order = TaskQueue(range(10), seed=0).take(20)
    assert sorted(order[:10]) == sorted(order[10:]) == [*range(10)]
    assert order[10:] != order[:10] != TaskQueue(range(10), seed=1).take(10)


def test_the_curriculum_favours_live_tasks_and_gives_up_on_none():
    assert set(played(TaskQueue(TASKS, 0)).values()) == {8}
    counts = played(TaskQueue(TASKS, 0, curriculum=True))
    assert sum(counts[n] for n in range(20)) > 0.6 * counts.total()
    assert len(counts) == 100
    assert sum(counts[n] > 1 for n in range(20, 100)) > 20


@au.reward(name="letters")
def every_other_task(rollout):
    return letters(rollout) * (rollout.task.seed % 2)


def test_refilling_trains_on_live_groups_and_dead_ones_take_no_pass(
    tiny_qwen, tmp_path, monkeypatch
):
    trained, compute_loss = [], PortableTrainer.compute_loss

    def noting(trainer, model, inputs):
        trained.append(inputs["transcripts"][0].prompt_ids)
        return compute_loss(trainer, model, inputs)

    monkeypatch.setattr(PortableTrainer, "compute_loss", noting)
    config = short_run(tiny_qwen, grpo__refill_rounds=20)
    au.train(config, tasks=TASKS, rewards=[every_other_task], output_dir=tmp_path)
    chat, tasks = ChatFormat.load(str(tiny_qwen)), tasks_from_python(TASKS, config.data)
    seeds = {tuple(chat.prompt_ids(task.prompt)): task.seed for task in tasks}
    assert [seeds[tuple(ids)] % 2 for ids in trained] == [1] * 8
    rows = step_rows(tmp_path)
    assert all(row["groups"] * (1 - row["dead_groups"]) == pytest.approx(2) for row in rows)
    assert len(read_rows(tmp_path / "rollouts.jsonl")) == 4 * sum(r["groups"] for r in rows) > 32


def test_both_survive_a_resume_in_the_middle_of_a_refill(tiny_qwen, tmp_path):
    changes = {"grpo__refill_rounds": 3, "grpo__curriculum": True, "grpo__max_steps": 10}
    config, calls = short_run(tiny_qwen, **changes), itertools.count()

    @au.reward(name="letters")
    def interrupting(rollout):
        if rollout.step == 7 and next(calls) == 7:
            ctrl_c()
        return every_other_task(rollout)

    au.train(config, tasks=TASKS, rewards=[every_other_task], output_dir=tmp_path / "unbroken")
    with pytest.raises(KeyboardInterrupt):
        au.train(config, tasks=TASKS, rewards=[interrupting], output_dir=tmp_path / "run")
    au.train(config, tasks=TASKS, rewards=[every_other_task], resume=tmp_path / "run")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
