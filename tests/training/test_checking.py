import pytest

import art_unsloth as au
from art_unsloth.config.loading import assemble, preset_names
from art_unsloth.preflight.checking import check_job
from art_unsloth.training.job.workload import PythonObjects


@pytest.fixture
def check(tiny_qwen):
    def check(overrides=(), preset="smol-demo", **given):
        base = {"model.name": tiny_qwen, "model.backend": "torch", "data.max_samples": 100}
        config, found = assemble([preset], base | dict(overrides))
        return check_job(config, PythonObjects(**given), found)

    return check


def sums(numbers, **columns):
    return [{"question": f"{n} + 1?", "answer": n + 1, **columns} for n in numbers]


def keys(report):
    return sorted(problem.key for problem in report.problems)


def questions(tasks):
    return {task.question for task in tasks}


def test_every_problem_is_found_in_one_go(check):
    report = check(
        {
            "lora.r": 0,
            "lora.target_modules": ["qproj"],
            "grpo.per_device_train_batch_size": 3,
            "model.max_seq_length": 10**6,
            "data.train": "gone.csv",
            "data.eval": "gone.jsonl",
            "rewards": [{"use": "format", "weight": "x"}, "correctness", "formt", "gone.py:f"],
        }
    )
    assert keys(report) == [
        *("data.eval", "data.train", "grpo.gradient_accumulation_steps", "lora.r"),
        *("lora.target_modules", "model.max_seq_length"),
        *("rewards.0.weight", "rewards.2", "rewards.3"),
    ]
    assert report.job is None


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"model.name": ""}, ["model.name"]),
        ({"model.name": "./gone"}, ["model.name"]),
        ({"model.max_seq_length": 10**6}, ["model.max_seq_length"]),
        ({"model.max_seq_length": 64}, ["grpo.max_completion_length"]),
        ({"model.max_seq_length": 70}, ["model.max_seq_length"]),
        ({"data.train": "leters"}, ["data.train"]),
        ({"data.train": "gone.csv", "eval.metric": "x"}, ["data.train", "eval.metric"]),
        ({"data.eval": "countdown"}, ["data.eval"]),
        ({"rewards": [{"use": "format", "weight": 0}]}, ["rewards"]),
        ({"rewards": [{"use": "format", "x": 0}], "eval.metric": "format"}, ["rewards.0.x"]),
    ],
)
def test_a_fault_is_reported_once_and_brings_no_false_ones(check, overrides, expected):
    assert keys(check(overrides)) == expected


@pytest.mark.parametrize("preset", preset_names())
def test_own_data_gets_correctness_whichever_preset(check, tmp_path, preset):
    file = tmp_path / "mine.csv"
    file.write_text("question,answer\nCapital of France?,Paris\n")
    job = check({"data.train": file}, preset).job
    (reward,) = job.rewards
    assert job.metric == "correctness"
    assert reward(au.Rollout.of(job.tasks[0], "Paris")) == 1


def test_correctness_named_on_countdown_is_countdowns_own(check):
    job = check({"rewards": ["correctness", "format"]}, "qwen-7b").job
    task, correctness = job.tasks[0], job.rewards[0]
    assert correctness(au.Rollout.of(task, f"<answer>{task.answer}</answer>")) == 1
    assert correctness(au.Rollout.of(task, f"<answer>{task.info['target']}</answer>")) == 0


def test_countdown_cannot_score_other_evaluation_tasks(check):
    assert keys(check(preset="qwen-7b", eval_tasks=sums([1]))) == ["data.eval"]


def test_named_rewards_replace_the_tasks_own_and_the_metric_follows(check):
    job = check({"rewards": ["format"]}).job
    assert ([reward.name for reward in job.rewards], job.metric) == (["format"], "total")


@pytest.mark.parametrize("side", ["training", "evaluation"])
def test_what_a_reward_needs_has_to_be_on_both_sides(check, side):
    full, bare = sums(range(3), level=1), ["a?", "b?"]
    tasks, eval_tasks = (bare, full) if side == "training" else (full, bare)
    report = check(tasks=tasks, eval_tasks=eval_tasks, rewards=["correctness", lambda level: []])
    assert keys(report) == ["rewards.0", "rewards.1"]
    assert all(f"In the {side} tasks" in problem.cause for problem in report.problems)


def test_answers_may_serve_only_the_evaluation(check):
    rewards = ["format", {"use": "correctness", "weight": 0}]
    report = check(tasks=["a?", "b?"], eval_tasks=sums([1]), rewards=rewards)
    assert report.job.metric == "correctness"
    assert report.notes == ["2 of 2 training tasks have no answer."]


def test_an_empty_answer_column_is_no_answers(check):
    assert keys(check(tasks=[{"prompt": "a?", "answer": ""}])) == ["rewards.0"]


def test_a_fifth_is_held_out_and_copies_stay_on_one_side(check):
    job = check(tasks=sums(range(25)) * 2).job
    assert (len(job.tasks), len(job.eval_tasks)) == (40, 5)
    assert not questions(job.tasks) & questions(job.eval_tasks)


def test_evaluation_tasks_beyond_eval_size_are_not_trained_on_either(check):
    report = check({"eval.size": 2}, tasks=sums(range(10)), eval_tasks=sums(range(5, 20)))
    assert [task.answer for task in report.job.tasks] == [1, 2, 3, 4, 5]
    assert [task.answer > 5 for task in report.job.eval_tasks] == [True, True]
    assert "5 of 10 training tasks" in report.notes[0]
    assert "2 of 15" in report.notes[1]


def test_evaluating_on_the_training_tasks_is_refused(check):
    assert keys(check(tasks=sums(range(3)), eval_tasks=sums(range(3)))) == ["data.eval"]


def test_evaluation_is_off_when_asked_and_says_so_when_it_has_to_be(check):
    off, few = check({"eval.size": 0}, tasks=sums(range(20))), check(tasks=sums(range(4)))
    assert (len(off.job.tasks), off.job.eval_tasks, off.notes) == (20, [], [])
    assert "nothing is evaluated" in few.notes[0]


def test_prompts_that_are_too_long_are_counted_and_left_out(check):
    def of_length(*lengths):  # the tiny tokenizer has a token for each byte
        return [au.Task("x" * length, answer="1") for length in lengths]

    plain = {"data.as_written": True}
    exact = check(plain, tasks=of_length(50)).job.episode.context_length
    report = check(
        plain | {"model.max_seq_length": exact},
        tasks=of_length(9, 50, 51, 99),
        eval_tasks=of_length(8, 52),
    )
    assert report.job.tasks + report.job.eval_tasks == of_length(9, 50, 8)
    assert report.notes[0].startswith("2 of 4 training prompts are too long")
    assert report.notes[1].startswith("1 of 2 evaluation prompts are too long")
