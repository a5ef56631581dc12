import json
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load

import art_unsloth as au
from art_unsloth.dashboard.runs import read_run
from art_unsloth.dashboard.tabs.runs import run_details, run_table
from art_unsloth.runs.folder import RunFolder
from tests.conftest import ROOT
from tests.testtime.pretending import RIGHT, WRONG, humaneval_row, settings, usual_reply

OTHER_SECRETS = {
    "canonical_solution": "    return x + 1\n",
    "base_input": [[31337]],
    "plus_input": [[4242], [5151]],
    "atol": 0.5,
}


def has_learned(adapter):
    return any(weight.any() for name, weight in load(adapter).items() if "lora_B" in name)


def test_a_run_reports_each_problem_and_the_gain_beside_a_control(two_problems):
    run = two_problems
    for result, adapter in zip(run.results, run.adapters, strict=True):
        baseline, first, second = result["cycles"]
        assert len(baseline["tries"]) == len(second["tries"]) == 5
        assert {task["kind"] for task in first["tasks"]} == {"induction", "deduction", "abduction"}
        assert len(first["triples"]) == 10 and result["steps"] == 4 and result["updates"]
        assert has_learned(adapter)
        right = sum("x + 1" not in each for each in filter(None, baseline["tries"])) / 5
        assert result["pass@1"]["before"] == {"base": right, "plus": right}
        assert result["pass@1"]["final"] == {"base": 1, "plus": 1}
        # The script ignores the weights, so a control with the same seeds writes the same.
        for own, control in zip(result["cycles"], result["control_cycles"], strict=True):
            assert (own["programs"], own["tries"]) == (control["programs"], control["tries"])
    assert run.summary["eval"]["n"] == 2 and len(run.summary["eval"]["interval"]) == 2
    assert run.summary["control"] == run.summary["eval"] and run.summary["steps"] == 8
    assert [row["step"] for row in run.metrics if "reward" in row] == list(range(1, 9))
    assert [row["step"] for row in run.metrics if "eval/plus/after" in row] == [4, 8]
    assert "def double" in (run.folder.problems / "001-HumanEval-0" / "program.py").read_text()


def test_hidden_tests_and_references_change_only_the_scores(adapt):
    first, second = adapt(), adapt([humaneval_row(**OTHER_SECRETS)])
    assert has_learned(first.adapters[0]) and first.adapters == second.adapters
    assert first.rollouts == second.rollouts and first.calls == second.calls
    [one], [other] = first.results, second.results
    for key in ("cycles", "control_cycles", "final_program", "ending"):
        assert one[key] == other[key]
    assert one["pass@1"]["final"]["plus"] == 1 and other["pass@1"]["final"]["plus"] == 0


def test_each_problem_starts_from_a_fresh_adapter(adapt, two_problems):
    rows = [humaneval_row(0), humaneval_row(1)]
    both, alone = two_problems, adapt(rows, benchmark__start_index=1)
    assert alone.adapters == both.adapters[1:] != both.adapters[:1]


def test_the_control_samples_without_the_adapter_and_the_tries_with_it(adapt, monkeypatch):
    from art_unsloth.testtime.cycles import Attempt

    seen, try_problem = [], Attempt.try_problem

    def watched(self):
        seen.append(bool(self._sampler._real._decoder.adapter()[0][0][1].any()))
        return try_problem(self)

    monkeypatch.setattr(Attempt, "try_problem", watched)
    adapt()
    assert seen == [False, True, True, False, False]


def test_a_problem_without_a_triple_is_reported_and_skipped(adapt):
    def reply(prompt, rng):
        return "No." if "Hopeless" in prompt else usual_reply(prompt, rng)

    hopeless = humaneval_row(0, prompt='def double(x):\n    """Hopeless."""\n')
    run = adapt([hopeless, humaneval_row(1)], reply)
    assert [(r["skipped"], r["steps"]) for r in run.results] == [(True, 0), (False, 4)]
    assert "HumanEval/0 is skipped: no triple was found" in run.folder.log.read_text()
    assert run.summary["eval"]["n"] == 1


def test_a_stopped_run_resumes_by_problem_to_the_unbroken_result(adapt, two_problems, tmp_path):
    rows, asked = [humaneval_row(0), humaneval_row(1)], []
    unbroken = two_problems
    prompts = sum(len(each) for each, _ in unbroken.calls)

    def stopping(prompt, rng):
        asked.append(prompt)
        if len(asked) > 0.85 * prompts:
            raise KeyboardInterrupt
        return usual_reply(prompt, rng)

    with pytest.raises(KeyboardInterrupt):
        adapt(rows, stopping)
    folder = RunFolder(tmp_path / "run-0")
    assert len(folder.problem_results()) == 1 and '"step": 5' in folder.metrics.read_text()
    with pytest.raises(au.InputError, match=r"adapt\.max_cycles"):
        adapt(rows, resume=folder.path, max_cycles=5)
    with pytest.raises(au.InputError, match="problems have changed"):
        adapt([humaneval_row(0, **OTHER_SECRETS), rows[1]], resume=folder.path)
    resumed = adapt(rows, resume=folder.path)
    assert (resumed.results, resumed.adapters) == (unbroken.results, unbroken.adapters)
    assert resumed.rollouts == unbroken.rollouts and len(resumed.calls) == len(unbroken.calls) / 2
    assert [row["step"] for row in resumed.metrics] == [row["step"] for row in unbroken.metrics]


def test_a_resume_does_without_the_adapter_that_the_run_started_from(adapt, two_problems, tmp_path):
    start = shutil.copytree(min(two_problems.folder.problems.iterdir()), tmp_path / "start")
    run = adapt(model__adapter=str(start))
    shutil.rmtree(start)
    assert adapt(resume=run.folder.path, model__adapter=str(start)).results == run.results


@pytest.mark.parametrize(
    ("changes", "cycles", "ending"),
    [
        ({"early_stopping_patience": 1}, 2, "the tries stopped improving"),
        ({"early_stopping_patience": 2}, 3, "the tries stopped improving"),
        (
            {"early_stopping_patience": 1, "min_improvement_threshold": 0},
            4,
            "adapt.max_cycles was reached",
        ),
    ],
)
def test_patience_counts_cycles_in_which_the_examples_go_no_better(adapt, changes, cycles, ending):
    tries = []

    def better_once(prompt, rng):
        if "Complete the function" not in prompt:
            return usual_reply(prompt, rng)
        tries.append(prompt)
        return WRONG if len(tries) <= 5 else RIGHT

    [result] = adapt(reply=better_once, max_cycles=4, max_adaptation_steps=1, **changes).results
    assert (result["steps"], result["ending"]) == (cycles, ending)
    assert (result["pass@1"]["before"]["plus"], result["pass@1"]["after"]["plus"]) == (0, 1)


def test_the_counts_and_temperatures_take_effect(adapt):
    run = adapt(
        max_cycles=1,
        max_adaptation_steps=3,
        adaptation_batch_size=2,
        gradient_accumulation_steps=3,
        learning_rate=3e-4,
        num_program_variations=7,
        diverse_generation_temperature=0.9,
        baseline_evaluation_rounds=3,
        baseline_generation_temperature=0.2,
        max_ipo_triples=4,
        max_tasks_per_type=2,
        task_distribution={"induction": 0},
        use_azr_templates=True,
        skip_task_evaluation=False,
        use_complexity_reward=False,
        improvement_weight=0.25,
        benchmark__use_plus_version=False,
    )
    [result] = run.results
    _, cycle = result["cycles"]
    assert [len(cycle[key]) for key in ("programs", "triples", "tasks", "tries")] == [7, 4, 4, 3]
    assert [heat for _, heat in run.calls] == [0.2, 0.9, *[1.0] * 5, 0.2, 0.2]
    assert set(cycle["task_accuracy"]) == {"deduction", "abduction"}
    assert all("<think>" in task["prompt"] for task in cycle["tasks"])
    assert len(run.rollouts) == 3 * (2 * 3 * 4) and run.metrics[0]["learning_rate"] == 3e-4
    for row in run.rollouts:
        accuracy, improvement = row["scores"].values()
        assert row["total"] == pytest.approx(accuracy + 0.25 * improvement)
    assert result["pass@1"]["after"]["plus"] is None and list(run.summary["suites"]) == ["base"]


def test_the_records_follow_their_switches(adapt):
    one = {"max_cycles": 1, "max_adaptation_steps": 1}
    full = adapt(log_triples=True, log_tasks=True, log_level="debug", **one)
    bare = adapt(log_training_metrics=False, save_intermediate_results=False, **one)
    for words in ("Triple: ", "Task (deduction)", "step 1/1", "Program:"):
        assert words in full.folder.log.read_text() and words not in bare.folder.log.read_text()
    assert not bare.adapters and "cycles" not in bare.results[0] and bare.metrics
    assert not adapt(log_level="ERROR", **one).folder.log.exists()


def test_the_dashboard_shows_the_problems_as_text_and_wandb_gets_the_run(adapt):
    run = adapt([humaneval_row(task_id="<b>odd</b>/0")], wandb__mode="offline")
    shown = read_run(run.folder.path)
    assert "1 / 1 problems" in run_table([shown], shown)
    details = run_details(shown)
    assert "&lt;b&gt;odd" in details and "Control, which only samples" in details
    [log] = run.folder.path.glob("wandb/offline-run-*/*.wandb")
    assert b"eval/plus/control" in log.read_bytes() and b"rewards/accuracy" in log.read_bytes()


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        (
            {"accuracy_weight": 0, "improvement_weight": 0, "use_complexity_reward": False},
            "adapt.use_accuracy_reward",
        ),
        ({"grpo__num_iterations": 5}, "adapt.max_adaptation_steps"),
        ({"grpo__curriculum": True}, "grpo.curriculum"),
    ],
)
def test_check_names_settings_that_cannot_work(tiny_qwen, tmp_path, changes, key):
    report = au.check(settings(tiny_qwen, tmp_path / "p.jsonl", [humaneval_row()], **changes))
    assert [problem.key for problem in report.problems] == [key]


def command(*arguments):
    program = [sys.executable, ROOT / "train_agent.py", *map(str, arguments)]
    return subprocess.run(program, capture_output=True, text=True)


def test_check_says_when_no_hidden_test_could_score_a_problem(tiny_qwen, tmp_path):
    row = {"prompt": "Write f.", "entry_point": "f", "unit_tests": "assert f(1) == 2"}
    for rows, is_noted in ([row], True), ([humaneval_row(0)], False):
        notes = au.check(settings(tiny_qwen, tmp_path / "problems.jsonl", rows)).notes
        assert ("No hidden test" in "".join(notes)) == is_noted


def test_verifying_takes_every_problem_and_no_model(tmp_path):
    rows = [humaneval_row(number) for number in range(7)]
    rows[6]["canonical_solution"] = "    return x * 3\n"
    (file := tmp_path / "my problems.jsonl").write_text("\n".join(map(json.dumps, rows)))
    done = command("adapt", "--problems", file, "--verify-references", "--model", "no/such-model")
    assert done.returncode == 1 and done.stdout.startswith("HumanEval/6: ")
    assert done.stdout.endswith("\n6 of 7 passed\n")


@pytest.mark.slow
def test_real_weights_adapt_from_the_command_line(tmp_path):
    (file := tmp_path / "problems.jsonl").write_text(json.dumps(humaneval_row()))
    done = command(
        *(
            "--preset=testtime-smol",
            f"--set=benchmark.data_path={file}",
            "--output-dir",
            tmp_path / "run",
        ),
        *("--test-mode", "--no-wandb", "--set=grpo.max_completion_length=64"),
    )
    assert done.returncode == 0, done.stderr
    assert "HumanEval/0" in done.stdout and "too few problems to tell" in done.stdout
    [result] = RunFolder(tmp_path / "run").problem_results()
    [adapter] = (tmp_path / "run").glob("problems/*/*.safetensors")
    assert result["updates"] and has_learned(adapter.read_bytes())


def test_the_run_stores_the_precision_that_auto_chose(adapt):
    run = adapt(model__load_in_4bit="auto", max_cycles=1, max_adaptation_steps=1)
    assert run.folder.settings().model.load_in_4bit is False
