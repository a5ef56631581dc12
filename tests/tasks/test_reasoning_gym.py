from importlib.util import find_spec

import pytest

import art_unsloth as au
from tests.runs_on_disk import short_run, step_rows

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("reasoning_gym"), reason="installing it needs a C compiler"),
]


def test_a_run_holds_other_problems_out_and_pays_for_the_answer(tiny_qwen, tmp_path):
    config = short_run(tiny_qwen, data__train="reasoning-gym:leg_counting", grpo__max_steps=1)
    job = au.check(config).require_job()
    assert len(job.eval_tasks) == 4
    assert not {task.question for task in job.tasks} & {task.question for task in job.eval_tasks}
    (correctness,), task = job.rewards, job.tasks[0]
    replies = [
        f"So <answer>{task.answer}</answer>",
        f"Answer: {task.answer}",
        "<answer>-1</answer>",
    ]
    assert correctness([au.Rollout.of(task, reply) for reply in replies]) == [1, 1, 0]
    au.train(config, output_dir=tmp_path)
    assert "rewards/correctness/mean" in step_rows(tmp_path)[0]
    assert au.evaluate(tmp_path)["rewards"]["correctness"]["n"] == 4


def test_a_scorer_that_calls_eval_cannot_reach_the_users_files(tiny_qwen, tmp_path):
    import reasoning_gym

    job = au.check(short_run(tiny_qwen, data__train="reasoning-gym:spiral_matrix")).require_job()
    writing = f"open({str(file := tmp_path / 'written')!r}, 'w').close()"
    assert job.rewards[0](au.Rollout.of(job.tasks[0], f"<answer>{writing}</answer>")) < 1
    assert not file.exists()
    reasoning_gym.get_score_answer_fn("spiral_matrix")(writing, {"answer": "1"})
    assert file.exists()


def test_a_misspelt_name_is_corrected(tiny_qwen):
    problem, *_ = au.check(short_run(tiny_qwen, data__train="reasoning-gym:leg_countin")).problems
    assert "Did you mean leg_counting?" in problem.fix
