import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from art_unsloth import RunError, api
from art_unsloth.cli import main
from art_unsloth.training.run import RunResult

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    """Runs a command line in a fresh folder. A traceback would fail the test as an exception."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(line, *more):
        capfd.readouterr()
        status = 0
        try:
            main([*line.split(), *map(str, more)])
        except SystemExit as exit_:
            status = exit_.code
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture
def tiny(tiny_qwen):
    return "--model", tiny_qwen, "--set", "model.backend=torch", "--max-samples", 20


def lines(result):
    assert result.status == 0, result.err
    return [json.loads(line) for line in result.out.splitlines()]


def write_rows(*rows):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_help_lists_the_commands_and_the_default_ones_options(run):
    result = run("--help")
    assert result.status == 0
    assert all(word in result.out for word in ("check", "score", "--preset", "--resume"))


def test_train_is_the_default_and_flags_override_set_config_and_preset(run, monkeypatch):
    seen = []

    def pretend(_kind, config, output_dir, **_):
        seen.append(config)
        return RunResult(
            output_dir, Path("adapter"), {"kind": "grpo", "model": "m", "steps": 7, "eval": None}
        )

    monkeypatch.setattr(api, "run_job", pretend)
    Path("c.yaml").write_text("lora: {r: 4, lora_alpha: 4}")
    result = run(
        "--max-steps 7 --set grpo.max_steps=9 --set lora.r=2 --config c.yaml --preset smol-demo "
        "--learning-rate 3e-5 --no-wandb --train-file t --eval-file e --output-dir out"
    )
    (config,) = seen
    assert (config.grpo.max_steps, config.grpo.learning_rate) == (7, 3e-5)
    assert (config.lora.r, config.lora.lora_alpha, config.grpo.save_steps) == (2, 4, 10)
    assert (config.data.train, config.data.eval) == (str(Path.cwd() / "t"), str(Path.cwd() / "e"))
    assert config.wandb.mode == "disabled"
    assert "--resume out --max-steps 14" in result.out


@pytest.mark.parametrize(("error", "status"), [(RunError("a", "b"), 1), (KeyboardInterrupt, 130)])
def test_a_run_that_ends_early_has_its_status(run, monkeypatch, error, status):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(api, "run_job", fail)
    assert run("").status == status


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--preset qwen-tset", "Did you mean qwen-test?"),
        ("--config gone.yaml", "There is no file"),
        ("--config ~nobody-at-all/c.yaml", "There is no file"),
        ("--set lora.rnak=8", "lora.rnak: There is no such setting"),
        ("--max-steps many", "grpo.max_steps: 'many'"),
        ("--learning-rate -1", "grpo.learning_rate"),
        ("--train-file gone.csv", "gone.csv does not exist"),
        ("--set lora.target_modules=c_attn", "Choose from: q_proj"),
        ("--resume .", "not a run folder"),
        ("--prest x", "--preset"),
        ("chek", "No such command"),
        ("tasks --set data.train=leters", "Did you mean letters?"),
        ("tasks --preset testtime-smol", "no tasks until it runs"),
        ("score", "--input"),
        ("score --input gone.jsonl", "does not exist"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(run, tiny, line, said):
    result = run(line, *tiny)
    assert (result.status, result.out) == (2, "")
    assert said in result.err
    assert not [*Path.cwd().iterdir()]


def test_check_passes(run, tiny):
    result = run("check --preset smol-demo", *tiny)
    assert result.status == 0
    assert "Tasks: 20 to train on, 128 held out" in result.out
    report = json.loads(run("check --json", *tiny).out)
    assert (report["ok"], report["problems"], report["rewards"]) == (True, [], {"correctness": 1})


def test_check_exits_with_1_for_what_makes_train_exit_with_2(run, tiny):
    faults = "--set lora.r=0 --set eval.metric=x --train-file gone.csv"
    checked, trained = run(f"check --json {faults}", *tiny), run(faults, *tiny)
    report = json.loads(checked.out)
    assert (checked.status, trained.status, report["ok"]) == (1, 2, False)
    assert [p["key"] for p in report["problems"]] == ["lora.r", "data.train", "eval.metric"]
    assert all(p["cause"] in trained.err and p["fix"] in trained.err for p in report["problems"])


def test_check_finds_an_output_folder_that_is_taken(run, tiny):
    Path("run.json").write_text("{}")
    result = run("check --output-dir .", *tiny)
    assert result.status == 1
    assert "already holds a run" in result.out


def test_check_gives_json_even_for_an_unreadable_preset(run):
    result = run("check --json --preset nope")
    assert (result.status, json.loads(result.out)["ok"]) == (2, False)


def test_tasks_prints_each_as_read(run):
    Path("t.csv").write_text("q,answer\nBond?,007\nBond?,007\nBond?,007\n")
    options = "--set data.prompt_column=q --set data.system_prompt=Hi --max-samples 2"
    options += " --set rewards=length"
    prompt = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "Bond?"}]
    task = {"prompt": prompt, "answer": "007", "info": {"q": "Bond?", "answer": "007"}}
    assert lines(run(f"tasks --train-file t.csv {options}")) == [task, task]


def test_score_keeps_the_order_and_groups_rows_of_one_task(run):
    Path("r.py").write_text(
        "import os\nprint('loading')\n"
        "def bonus(completions, worth):\n    os.system('echo from a child')\n    return worth"
    )
    write_rows(
        {"prompt": "2+2?", "completion": "4", "answer": 4, "worth": 6},
        {"prompt": "3+3?", "completion": "", "answer": 6},
        {"prompt": "2+2?", "completion": [{"role": "assistant", "content": "5"}], "answer": 4},
    )
    result = run(
        "score --input rows.jsonl --set rewards=correctness,r.py:bonus --set rewards.1.weight=0.5"
    )
    assert [(row["total"], row["scores"]) for row in lines(result)] == [
        (4, {"correctness": 1, "bonus": 6}),
        (0, {"correctness": 0, "bonus": None}),
        (3, {"correctness": 0, "bonus": None}),
    ]
    assert "loading" in result.err
    assert "from a child" in result.err


def test_score_takes_what_tasks_prints_and_uses_the_built_in_tasks_reward(run):
    (task,) = lines(run("tasks --max-samples 1"))
    replies = (task["answer"], task["info"]["target"])
    write_rows(*({**task, "completion": f"<answer>{reply}</answer>"} for reply in replies))
    assert [row["total"] for row in lines(run("score --input rows.jsonl"))] == [1, 0]


def test_a_reward_that_fails_exits_with_2(run):
    Path("r.py").write_text("def broken(completions):\n    return 1 / 0")
    write_rows({"prompt": "2+2?", "completion": "4"})
    result = run("score --input rows.jsonl --set rewards=r.py:broken")
    assert (result.status, result.out) == (2, "")
    assert all(part in result.err for part in ("'broken'", "r.py, line 2", "'2+2?'", "Fix:"))


def test_import_help_and_check_load_no_torch(tiny):
    program = (
        "import sys, art_unsloth.cli as cli\n"
        "cli.main(['--help']); cli.main(['check', *sys.argv[1:]])\n"
        "print({'torch', 'transformers', 'trl', 'datasets', 'wandb'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", program, *map(str, tiny)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout.endswith("No problems found.\nset()\n")


def test_a_reader_that_stops_early_causes_no_traceback():
    command = [sys.executable, ROOT / "train_agent.py", "tasks", "--preset", "smol-demo"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert "prompt" in json.loads(process.stdout.readline())
        process.stdout.close()
        assert process.stderr.read() == b""
