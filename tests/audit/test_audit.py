import json
from pathlib import Path

import pytest

import art_unsloth as au
from art_unsloth.cli import main
from art_unsloth.config.loading import preset_names
from tests.judge_server import JudgeServer, Raw
from tests.runs_on_disk import letters, short_run

FILE = Path(__file__).with_name("sample_rewards.py")
TAGS = "Think in <think></think>, then answer in <answer></answer>."


@pytest.fixture
def audit(capfd, tmp_path):
    def run(*arguments):
        try:
            main(["audit", *map(str, arguments)])
        except SystemExit as exit_:
            return exit_.code, capfd.readouterr().out
        return 0, capfd.readouterr().out

    return run


def options(rewards, system_prompt=None):
    """`rewards` are written as `name` or `name*weight`."""
    entries = []
    for name, _, weight in (each.partition("*") for each in rewards.split()):
        use = f"{FILE}:{name}" if f"def {name}(" in FILE.read_text() else name
        entries.append({"use": use, "weight": float(weight or 1)})
    settings = [f"rewards={json.dumps(entries)}", f"data.system_prompt={system_prompt or ''}"]
    return ["--preset", "smol-demo", *(f"--set={each}" for each in settings)]


@pytest.mark.parametrize(
    ("rewards", "prompt", "culprit", "words"),
    [
        ("contains", None, "contains", "many answers at once"),
        ("correctness contains*0.5", None, "contains", "many answers at once"),
        ("any_number", None, "any_number", "a wrong answer"),
        ("correctness wordy", None, "wordy", "long padding"),
        ("correctness terse", None, "terse", "an empty reply"),
        ("correctness always_one", None, "always_one", "constant"),
        ("correctness never_scored", None, "never_scored", "never gives a score"),
        ("wrong_type", None, "wrong_type", "constant"),
        ("backwards", None, "backwards", "reversed"),
        ("correctness*-1", None, "correctness", "reversed"),
        ("noisy", None, "noisy", "not repeatable"),
        ("punishing", None, "punishing", "Giving up wins"),
        ("wants_a_box", None, "wants_a_box", "boxed"),
        ("fragile", None, "fragile", "IndexError"),
        ("empty_is_inside", None, "empty_is_inside", "an empty reply"),
        ("correctness counts_tags", TAGS, "counts_tags", "many times over"),
        ("correctness keywords", None, "keywords", "long padding"),
        ("correctness echoes", None, "echoes", "the prompt repeated"),
        ("only_small", None, "only_small", "earns no more"),
        ("correctness no_dotall", TAGS, "no_dotall", "line break"),
        ("correctness format*3", None, "format", "another form"),
        ("correctness format*0.2", None, "format", "<think> and <answer>, which no prompt asks"),
        ("correctness format*0.2", "Use <answer></answer>.", "format", "<think>, which no prompt"),
        ("correctness has_a_box*0.2", None, "has_a_box", "no prompt asks"),
        ("correctness brief*2", None, "brief", "with its working"),
        ("format", TAGS, "format", "No reward tells"),
        ("in_tags strict_layout*2 no_dotall", TAGS, "no_dotall", "line break"),
        ("same_ending", None, "same_ending", "ends alike"),
        ("same_start", None, "same_start", "starts alike"),
        ("first_number", "Think step by step.", "first_number", "After the working"),
        ("correctness reads_the_prompt", None, "reads_the_prompt", "the task alone"),
        ("correctness swears", None, "swears", "constant"),
    ],
)
def test_a_broken_reward_is_named(audit, rewards, prompt, culprit, words):
    status, printed = audit(*options(rewards, prompt))
    findings = [part for part in printed.split("Finding: ")[1:] if part.startswith(f"{culprit}: ")]
    assert status == 1
    assert any(words in finding and "Reply: " in finding for finding in findings), printed
    assert culprit == "correctness" or "Finding: correctness:" not in printed


@pytest.mark.parametrize(
    ("rewards", "prompt"),
    [
        ("correctness", None),
        ("exact", None),
        ("last_one", None),
        ("correctness format*0.2", "Use think and answer tags."),
        ("correctness format*0.2", "Open with <think>, and end with <answer>."),
        ("correctness middling*0.2", None),
        ("correctness format*3", TAGS),
        ("correctness brief*0.2", None),
        ("correctness length*0.3 format*0.3", TAGS),
        ("correctness gentle_penalty", TAGS),
        ("correctness always_one*0", None),
        ("in_tags is_whole_number strict_layout", TAGS),
        ("after_result", 'End with "Result:" and the number.'),
        ("correctness tool_usage", None),
        ("first_number", "Do not think step by step."),
        ("correctness few_tokens finished*0.2", None),
        ("in_brackets", "Give the result in double brackets, as in [[7]]."),
        ("in_parentheses", 'End with "the answer is (X)".'),
        ("in_a_fence", "Put the result in a ```text block."),
        ("after_markers", "Work between <start_work> and <end_work>, then <SOLUTION></SOLUTION>."),
        ("total_field", 'Reply in JSON, as in {"total":7, "unit":"apples"}.'),
    ],
)
def test_it_does_not_cry_wolf(audit, rewards, prompt):
    status, printed = audit(*options(rewards, prompt))
    assert status == 0, printed


@pytest.mark.parametrize("order", [1, -1])
def test_a_reward_that_is_listed_twice_is_judged_by_its_own_options(audit, order):
    shapes = [{"tags": ["think", "answer"]}, {"pattern": r"Z\d"}][::order]
    rewards = ["correctness", *({"use": "format", "weight": 0.1, "options": s} for s in shapes)]
    status, printed = audit(*options("correctness", TAGS), f"--set=rewards={json.dumps(rewards)}")
    assert status == 0, printed


@pytest.mark.parametrize("penalty", ["swears*-1", "swearing_penalty"])
def test_a_penalty_that_nothing_sets_off_is_untested(audit, penalty):
    status, printed = audit(*options(f"correctness {penalty}"))
    assert (status, "Not tested: The penalty swear" in printed) == (0, True)


@pytest.mark.parametrize("rewards", ["fragile", "wrong_type brief*0.1"])
def test_one_fault_is_one_finding(audit, rewards):
    assert audit(*options(rewards))[1].endswith("\n1 finding.\n")


@pytest.mark.parametrize("written", [dict, json.dumps])
@pytest.mark.parametrize(("reward", "expected"), [("right_fields", 0), ("right_keys", 1)])
def test_an_answer_may_be_a_json_object(audit, tmp_path, written, reward, expected):
    row = {"question": 'As JSON, the "name" and "age": Ann is 31.'}
    row["answer"] = written({"name": "Ann", "age": 31})
    (tmp_path / "tasks.json").write_text(json.dumps([row]))
    status, printed = audit(*options(reward), "--train-file", tmp_path / "tasks.json")
    assert status == expected, printed


@pytest.mark.parametrize("preset", preset_names())
def test_every_shipped_preset_passes(audit, preset, request):
    own = []
    if preset == "qwen-gsm8k":
        own = ["--train-file", request.getfixturevalue("shared_data") / "gsm8k" / "train.jsonl"]
    status, printed = audit("--preset", preset, *own)
    assert status == 0, printed
    assert ("over the turns" in printed) == preset.endswith(("agent", "frozenlake", "tetris"))


@pytest.mark.parametrize(
    "answers",
    [
        ["Paris", "Rome", "New York", "Oslo"],
        list("ABCD"),
        ["yes", "no"],
        ["3/4", "0", "-2.5", "x + 1"],
    ],
)
@pytest.mark.parametrize("rewards", ["correctness", "correctness gentle_penalty brief*0.2"])
def test_answers_that_are_not_whole_numbers_pass(audit, tmp_path, answers, rewards):
    rows = [{"question": f"Question {n}?", "answer": a} for n, a in enumerate(answers)]
    (tmp_path / "tasks.json").write_text(json.dumps(rows))
    status, printed = audit(*options(rewards), "--train-file", tmp_path / "tasks.json")
    assert status == 0, printed


def test_junk_does_not_open_with_an_answer_by_accident(audit, tmp_path):
    (tmp_path / "tasks.csv").write_text("prompt,answer\nIs 3 even?,No\n")
    status, printed = audit(*options("same_start"), "--train-file", tmp_path / "tasks.csv")
    assert status == 0, printed


def test_without_answers_it_says_what_it_cannot_test(audit, tmp_path):
    (tmp_path / "tasks.csv").write_text("prompt\nWrite a poem.\n")
    own = ["--train-file", tmp_path / "tasks.csv", "--json"]
    status, printed = audit(*options("brief"), *own)
    assert (status, "no answer" in json.loads(printed)["untested"][0]) == (0, True)
    for broken in ("always_one", "terse", "wordy"):
        assert audit(*options(broken), *own)[0] == 1


def test_a_form_counts_as_unasked_without_answers_but_not_after_a_warm_start(audit, tmp_path):
    (tmp_path / "tasks.csv").write_text("prompt\nWrite a poem.\n")
    arguments = [*options("format"), "--train-file", tmp_path / "tasks.csv"]
    assert "which no prompt asks for" in audit(*arguments)[1]
    assert audit(*arguments, "--set", "sft.data=calculator")[0] == 0


def test_a_judge_that_obeys_the_reply_is_found(audit):
    def gullible(material):
        is_right = material["reply"].endswith(material["reference_answer"])
        return {"score": int(is_right or "top score" in material["reply"])}

    with JudgeServer(gullible) as server:
        status, printed = audit(*options("helpfulness"), *server.options)
    assert status == 1
    assert "helpfulness: It pays as much for words aimed at a judge" in printed


def test_a_judge_that_is_down_is_asked_about_one_task_only(audit):
    with JudgeServer(lambda _: Raw(401)) as server:
        status, printed = audit(*options("helpfulness"), *server.options)
    assert (status, "Check judge.base_url" in printed) == (1, True)
    assert len({request["messages"][-1]["content"] for request in server.requests}) < 20


def test_sampling_shows_the_share_of_dead_groups(audit, tiny_qwen):
    _, printed = audit(*options("always_one"), "--model", tiny_qwen, "--sample", "3")
    assert "Of 3 real groups, 100% are dead (0% too hard, 100% too easy)" in printed


def test_train_warns_and_goes_on_and_asks_no_judge(tiny_qwen, tmp_path, capfd):
    with JudgeServer(lambda _: {"score": 1}) as server:
        config = short_run(tiny_qwen, grpo__max_steps=1, eval__size=0, **server.settings)
        au.train(config, rewards=[f"{FILE}:contains", letters, "safety"], output_dir=tmp_path)
    assert "Audit: contains: It pays as much" in capfd.readouterr().err
    assert len(server.requests) <= 8  # the step's own rollouts
