"""A run that would learn nothing finds another way, and `probe` says so beforehand."""

import itertools
import json
import os
import signal

import pytest
import torch
from safetensors.torch import load_file

import art_unsloth as au
from art_unsloth.cli import main
from art_unsloth.cli.output import describe_result
from art_unsloth.dashboard.runs import read_run
from art_unsloth.rewards.scoring import score_groups
from art_unsloth.runs.trained import Trained
from art_unsloth.training.rescue.plan import diagnose
from art_unsloth.training.rescue.references import hint_words, reference_kind, working_of
from art_unsloth.training.rescue.stages import data_from_references
from tests.judge_server import JudgeServer, Raw
from tests.runs_on_disk import letters, read_json, read_rows, short_run, step_rows

QUICK = {"data__max_samples": None, "eval__size": 12, "health__audit": False}
LEARNS = {"sft__learning_rate": 0.02, "sft__max_steps": 60, "lora__r": 16, **QUICK}
LABELLED = [{"text": f"{n} {word * 3}", "label": word} for n in range(40) for word in "xy"]
SOLVED = [
    {
        "question": f"What is {n} + 1?",
        "answer": f"We start with {n}. We add one more to that.\n#### {n + 1}",
    }
    for n in range(100, 140)
]


def weights(adapter):
    return load_file(adapter / "adapter_model.safetensors")


@pytest.fixture(scope="module")
def rescued(tiny_qwen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rescued") / "run"
    return au.train(short_run(tiny_qwen, **LEARNS), tasks=LABELLED, output_dir=folder)


def test_labels_that_the_model_never_guesses_are_imitated_first(rescued):
    summary = rescued.summary
    assert summary["rescue"]["plan"] == "warm_start"
    assert summary["eval"]["before"] == summary["warm_start"]["before"] < 0.2
    assert summary["eval"]["after"] >= 0.4
    assert "Warm start: " in (said := describe_result(rescued))
    assert ("In all: " in said) == bool(summary["steps"]) != ("GRPO was left out" in said)


def test_one_failure_of_a_reward_does_not_cancel_the_warm_start(tiny_qwen):
    calls = itertools.count()

    @au.reward
    def flaky(rollout):
        return (rollout.text == rollout.task.answer) / bool(next(calls) != 3)

    config = short_run(tiny_qwen, **QUICK)
    job = au.check(config, tasks=LABELLED, rewards=[flaky]).require_job()
    assert data_from_references(job).training and next(calls) > 3


def test_an_outage_at_the_start_decides_nothing(tiny_qwen, tmp_path):
    is_down = True

    @au.reward
    def right(rollout):
        return float(rollout.text == rollout.task.answer)

    def answer(_material):
        return Raw(500, headers={"retry-after-ms": "1"}) if is_down else {"score": 0.5}

    rubric = {"use": "rubric", "options": {"criteria": "Be brief."}}
    with JudgeServer(answer) as judge:
        brief = {"sft__max_steps": 1, "grpo__max_steps": 1, "judge__max_wait": 1, **judge.settings}
        config = short_run(tiny_qwen, **QUICK, **brief)
        given = {"tasks": LABELLED, "rewards": [right, rubric]}
        with pytest.raises(au.RunError, match="judge"):
            au.train(config, output_dir=tmp_path / "run", **given)
        assert "rescue" not in read_json(tmp_path / "run" / "run.json")
        is_down = False
        result = au.train(resume=tmp_path / "run", **given)
    assert result.summary["rescue"]["plan"] == "warm_start"


def test_validation_tasks_are_neither_trained_on_nor_held_out(rescued):
    def asked(rows):
        return {row["prompt"][-1]["content"] for row in rows}

    folder = rescued.folder
    validated = asked(read_json(folder / "evaluations" / "validation-step-0.json")["rows"])
    held_out = asked(read_json(folder / "evaluations" / "step-0.json"))
    played = asked(read_rows(folder / "rollouts.jsonl")) if rescued.summary["steps"] else set()
    assert validated and not validated & (held_out | played)
    imitated = len(LABELLED) - len(validated) - len(held_out)
    assert f"Supervised training on {imitated} transcripts" in (folder / "run.log").read_text()


def test_a_rescue_resumes_to_the_unbroken_result(rescued, tiny_qwen, tmp_path, monkeypatch):
    from art_unsloth.training.run import Run

    def interrupting(run, step, metrics, record=Run.record):
        record(run, step, metrics)
        if step == 20 and not (tmp_path / "once").exists():
            (tmp_path / "once").touch()
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(Run, "record", interrupting)
    with pytest.raises(KeyboardInterrupt):
        au.train(short_run(tiny_qwen, **LEARNS), tasks=LABELLED, output_dir=tmp_path / "run")
    resumed = au.train(resume=tmp_path / "run", tasks=LABELLED)
    torch.testing.assert_close(weights(resumed.adapter), weights(rescued.adapter))
    assert resumed.summary["eval"] == rescued.summary["eval"]


def test_a_run_does_not_end_on_what_grpo_has_made_worse(tiny_qwen, tmp_path):
    config = short_run(tiny_qwen, grpo__learning_rate=1, grpo__temperature=2, **LEARNS)
    digits = au.reward(lambda rollout: sum(map(str.isdigit, rollout.text)), name="digits")
    result = au.train(config, tasks=LABELLED, rewards=["correctness", digits], output_dir=tmp_path)
    summary = result.summary
    assert summary["grpo"]["after"] < summary["eval"]["after"] == summary["warm_start"]["after"]
    torch.testing.assert_close(weights(result.adapter), weights(tmp_path / "start_adapter"))
    assert "GRPO lowered the validation score" in describe_result(result)


def test_with_rescue_off_the_advice_is_not_to_train_for_longer(tiny_qwen, tmp_path):
    config = short_run(tiny_qwen, grpo__rescue="off", grpo__max_steps=2, **QUICK)
    tasks = [{**row, "label": f"class {row['label']}"} for row in LABELLED]
    result = au.train(config, tasks=tasks, output_dir=tmp_path)
    assert "warm_start" not in result.summary and result.summary["eval"]["after"] == 0
    assert "grpo.rescue: auto" in (said := describe_result(result)) and "longer" not in said


def test_hints_reach_only_failed_training_tasks_and_never_hold_the_answer(tiny_qwen, tmp_path):
    result = au.train(
        short_run(tiny_qwen, grpo__rescue="hints", **QUICK), tasks=SOLVED, output_dir=tmp_path
    )
    rows = read_rows(tmp_path / "rollouts.jsonl")
    hinted = [row for row in rows if "Hint:" in row["prompt"][-1]["content"]]
    assert 0 < len(hinted) <= len(rows) / 2 and result.summary["rescue"]["plan"] == "hints"
    for row in hinted:
        assert "We start with" in (asked := row["prompt"][-1]["content"])
        assert row["answer"].split()[-1] not in asked
    assert all("Hint:" not in file.read_text() for file in (tmp_path / "evaluations").iterdir())
    shares = [row["hints/share"] for row in step_rows(tmp_path)]
    assert shares[-1] > shares[0]  # as they have not helped yet


def test_hints_fade_as_the_model_succeeds_with_them(tiny_qwen, tmp_path):
    @au.reward
    def helped(rollout):
        is_reference = "We add one more" in rollout.text
        return is_reference or "Hint:" in rollout.task.question

    config = short_run(tiny_qwen, grpo__rescue="hints", **QUICK)
    au.train(config, tasks=SOLVED, rewards=[helped], output_dir=tmp_path)
    rows = step_rows(tmp_path)
    assert [row["hints/share"] for row in rows] == pytest.approx([0.75, 0.65, 0.55, 0.45])
    assert {(row["reward"], row["hints/reward"]) for row in rows} == {(0, 1)}


@pytest.mark.parametrize(
    ("answer", "working", "last_word"),
    [
        ("12", "She has 5 and gets 7 more, so twelve eggs in all.", "so"),
        ("3", "Three. He had five of them and lost two.", None),
        ("1/2", r"Of 6 faces 3 are even, which gives $\dfrac{1}{2}$ in all.", "gives"),
        ("0.25", "One of the four is red, which is 25% of them.", "is"),
        ("25%", "One of the four is red, which is 0.25 of them.", "is"),
        ("x = 5", "Halve both sides. Then x is 5 here. That is all.", "is"),
        (r"2\sqrt{3}", r"Square the sides. Its root is $2\sqrt3$ then. We are done.", "is"),
        (r"\frac{\pi}{2}", "Halve the straight angle. It is half of pi.", "angle."),
        (["NYC", "New York City"], "It lies on the Hudson. New York City does. Done.", "York"),
        ("B", "Plants take in carbon. They give off oxygen by day. So it is that.", "off"),
    ],
)
def test_a_hint_ends_before_the_answer_however_that_is_written(answer, working, last_word):
    task = au.Task("Which?\nA. carbon\nB. oxygen", answer, {"solution": working})
    assert ([None, *map(str.strip, hint_words(task))])[-1] == last_word


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        (lambda n: {"text": f"Mail {n}", "label": "xy"[n % 2], "response": "No. " * 9}, "labels"),
        (lambda n: {"question": f"Rate review {n}", "answer": n % 5 + 1}, "answers"),
        (lambda n: {"question": f"Q{n}", "choices": ["p", "q"], "answer": "AB"[n % 2]}, "answers"),
        (lambda n: {"question": f"What is {n} + 1?", "answer": n + 1}, None),
    ],
)
def test_what_a_file_has_to_imitate(tiny_qwen, row, kind):
    column = "label" if kind == "labels" else None
    config = short_run(tiny_qwen, data__answer_column=column, **QUICK)
    job = au.check(config, tasks=map(row, range(60))).require_job()
    assert reference_kind(job.tasks) == kind
    assert not any(map(working_of, job.tasks))


@pytest.mark.parametrize("one_in", [2, 4, 50])
def test_a_model_that_always_gives_the_commonest_label_has_solved_nothing(tiny_qwen, one_in):
    rows = [{"text": f"Mail {n}", "label": "ham" if n % one_in else "spam"} for n in range(200)]
    job = au.check(short_run(tiny_qwen, **QUICK), tasks=rows).require_job()
    groups = [[au.Rollout.of(task, "ham") for _ in range(4)] for task in job.tasks[:12]]
    score_groups(groups, job.rewards)
    assert diagnose(job, groups).plan == "warm_start"


def test_a_warm_start_that_runs_out_of_time_is_reported(tiny_qwen, tmp_path):
    config = short_run(tiny_qwen, grpo__max_time="1s", **LEARNS)
    result = au.train(config, tasks=LABELLED, output_dir=tmp_path)
    assert "ended the warm start at step 1 of 60" in (said := describe_result(result))
    assert "longer --max-time" in said and result.summary["steps"] == 0


def test_a_smoke_test_asks_little_of_a_teacher():
    settings = {"sft": {"teacher": {"model": "big", "base_url": "http://localhost"}}}
    assert au.load_config(settings, test_mode=True).sft.teacher.max_tasks == 16


def test_a_teachers_accepted_episodes_are_imitated_and_cached(tiny_qwen, tmp_path):
    def double(number: int) -> int:
        return 2 * number

    def answer(_):
        """It calls the tool, and then passes on its result, apart from that for 3."""
        *_, last = server.current.body["messages"]
        message = {"content": "seven" if last["content"] == "6" else f"Answer: {last['content']}"}
        if last["role"] == "user":
            function = {"name": "double", "arguments": json.dumps({"number": last["content"][7:]})}
            message = {"content": None, "tool_calls": [{"id": "a", "function": function}]}
        usage = {"prompt_tokens": 100, "completion_tokens": 10}
        return Raw(body=json.dumps({"choices": [{"message": message}], "usage": usage}))

    tasks = [au.Task(f"Double {n}", 2 * n) for n in (3, 100, 200, 300)]
    with JudgeServer(answer) as server:
        teacher = {"model": "big", "base_url": server.settings["judge__base_url"]}
        teacher |= {"cache": str(tmp_path / "cache"), "input_price": 1000}
        changes = {**QUICK, "eval__size": 0, "grpo__max_completion_length": 300}
        config = short_run(tiny_qwen, sft__teacher=teacher, sft__max_steps=2, **changes)
        first, second = (
            au.train(config, tasks=tasks, tools=[double], output_dir=tmp_path / name)
            for name in "ab"
        )
    counted = ("episodes", "accepted", "calls", "cached", "cost")
    assert [first.summary["rescue"]["teacher"][key] for key in counted] == [4, 3, 8, 0, 0.8]
    assert [second.summary["rescue"]["teacher"][key] for key in counted] == [4, 3, 0, 8, 0]
    assert len(server.requests) == 8 and server.requests[0]["tools"]
    assert "Supervised training on 3 transcripts" in (first.folder / "run.log").read_text()


@pytest.mark.parametrize(
    ("tasks", "rewards", "plan"),
    [
        (LABELLED, None, "warm_start"),
        (SOLVED, None, "warm_start"),
        (None, [letters], "grpo"),
        (None, [au.reward(lambda _: 1, name="always")], "already_solved"),
        (None, [au.reward(lambda _: 0, name="never")], "longer_cap"),  # a random model never ends
    ],
)
def test_probe_names_the_plan(tiny_qwen, tasks, rewards, plan):
    found = au.probe(short_run(tiny_qwen, **QUICK), tasks=tasks, rewards=rewards)
    assert found["plan"] == plan
    assert (found["live_groups"] > 0.5) == (plan == "grpo") or tasks
    assert found["seconds_per_run"] > 4 * found["seconds_per_step"] > 0


@pytest.mark.parametrize(("right", "plan"), [(1, "warm_start"), (4, "grpo")])
def test_a_few_lucky_attempts_do_not_pass_for_a_task_that_grpo_can_learn(tiny_qwen, right, plan):
    rows = [
        {"question": f"{n} and {n}?", "answer": f"We add {n} and {n} to get {2 * n}.\n#### {2 * n}"}
        for n in range(40)
    ]
    job = au.check(short_run(tiny_qwen, rewards=["correctness"]), tasks=rows).require_job()
    groups = [[au.Rollout.of(task, "") for _ in range(8)] for task in job.tasks[:12]]
    for number, group in enumerate(groups):
        for place, rollout in enumerate(group):
            rollout.total = rollout.scores["correctness"] = float(number < 4 and place < right)
    assert diagnose(job, groups).plan == plan


def test_the_probe_command_speaks_words_or_json_and_writes_nothing(
    tiny_qwen, tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    command = ["probe", "--preset=smol-demo", f"--model={tiny_qwen}"]
    command += ["--set=grpo.max_completion_length=4", "--set=eval.max_completion_length=4"]
    main(command)
    assert "Plan: " in capfd.readouterr().out
    main([*command, "--json"])
    keys = json.loads(capfd.readouterr().out).keys()
    assert keys >= {"pass_rate", "live_groups", "cut_off", "seconds_per_step", "plan"}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("rate", "is_noted"), [(0.5, True), (1e-9, True), (2e-4, False)])
def test_check_notes_a_learning_rate_that_cannot_work(tiny_qwen, rate, is_noted):
    report = au.check(short_run(tiny_qwen, grpo__learning_rate=rate))
    assert report.ok and any("learning_rate" in note for note in report.notes) == is_noted


def test_the_audit_finds_that_every_real_group_is_dead(tiny_qwen, capfd):
    with pytest.raises(SystemExit, match="1"):
        main(["audit", "--preset=smol-demo", f"--model={tiny_qwen}", "--sample=2"])
    assert "GRPO would learn nothing" in capfd.readouterr().out


def test_a_rescued_run_is_shown_with_its_whole_gain(rescued):
    assert Trained.find(rescued.folder).measured() == rescued.summary["eval"]
    assert [*read_run(rescued.folder).result.values()][-1] == rescued.summary["eval"]


@pytest.mark.parametrize(
    ("teacher", "said"),
    [
        ("big", "is not a teacher"),
        ({"model": "big"}, "sft.teacher.base_url"),
        ({"model": "big", "base_url": "http://localhost", "modle": 1}, "Did you mean model"),
    ],
)
def test_a_mistake_in_the_teachers_settings_is_named(teacher, said):
    with pytest.raises(au.InputError, match=said):
        au.load_config({"sft": {"teacher": teacher}})
