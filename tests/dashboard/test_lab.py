import json

import psutil
import pytest

from art_unsloth.config import load_config
from art_unsloth.dashboard.lab import Lab, loading
from art_unsloth.dashboard.page import Page
from art_unsloth.dashboard.tabs.lab import begin
from tests.dashboard.visitor import Visitor
from tests.written_runs import rollout, write_rollouts, write_run

PRESET = "extends: smol-demo\nrewards:\n  - correctness  # first\n  - own.py:mine\n"
OLD = "This result is old"


def write_reward(folder, body):
    imports = "import os, re, subprocess\nimport art_unsloth as au\n"
    (folder / "own.py").write_text(f"{imports}@au.reward\ndef mine(rollout):\n    {body}\n")


@pytest.fixture
def user(tmp_path):
    (tmp_path / "mine.yaml").write_text(PRESET)
    write_reward(tmp_path, "print('chatter'); return len(rollout.text) / 100")
    user = Visitor(tmp_path, tab="lab", preset="mine")
    user.type({"lab/task/prompt": "2 + 2?", "lab/task/answer": "4"})
    user.type({"lab/completion/1": "4", "lab/completion/3": "I would say 5"})
    return user


def lab_of(user):
    return Lab(user.page, user.page.get("lab") or user.page.get("preset"))


def totals(user):
    lab = lab_of(user)
    return [(place, round(each.total, 2)) for place, each in lab.ranking(lab.scored.value)]


def move(user, name, weight):
    user.type({lab_of(user).weights_prefix + name: str(weight)})


def load(user, preset, *rows):
    folder = write_run(user.page.runs / "past")
    folder.config.write_text(preset)
    write_rollouts(folder, *rows)
    user.type(loading("past", 1, 0))


def test_a_moved_weight_changes_the_ranking_and_is_saved(user, tmp_path):
    assert "3 I would say 5" in user.press("lab.begin", "score")
    assert totals(user) == [(0, 1.01), (1, 0.13)]
    move(user, "mine", 10)
    assert totals(user) == [(1, 1.3), (0, 1.1)]
    assert "1.30 +0.71" in user.look() and OLD not in user.look()
    user.press("lab.save", "mine")
    assert [r.weight for r in load_config(tmp_path / "mine.yaml").rewards][1] == 10
    assert "# first" in (tmp_path / "mine.yaml").read_text()


def test_a_result_is_old_once_a_module_that_the_reward_imports_changes(user, tmp_path):
    (tmp_path / "helper.py").write_text("BONUS = 1")
    write_reward(tmp_path, "import helper; return helper.BONUS")
    assert OLD not in user.press("lab.begin", "score")
    (tmp_path / "helper.py").write_text("BONUS = 2")
    assert OLD in user.look()
    assert OLD not in user.press("lab.begin", "score")
    assert totals(user) == [(0, 3), (1, 2)]
    user.type({"lab/completion/2": "5"})
    assert OLD in user.look()


def test_weights_are_not_saved_onto_other_rewards(user, tmp_path):
    user.press("lab.begin", "score")
    (tmp_path / "mine.yaml").write_text(other := "rewards: [length, format]")
    user.press("lab.save", "mine")
    assert "Score again" in user.page.get("message")
    assert (tmp_path / "mine.yaml").read_text() == other


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return 1 / 0", "ZeroDivisionError: division by zero (own.py, line 5)"),
        ("os._exit(3)", "status 3"),
        ("re.match('(a+)+b', 'a' * 99)", "hung in mine (own.py, line 5)"),
    ],
)
def test_a_failing_reward_is_explained(user, tmp_path, body, cause):
    write_reward(tmp_path, body)
    user.type({"lab/seconds": "2"})
    assert cause in user.press("lab.begin", "score")


def test_what_a_hanging_reward_started_ends_with_it(user, tmp_path):
    note = tmp_path / "pid"
    started = "subprocess.Popen(['sleep', '60'])"
    write_reward(tmp_path, f"p = {started}; open({str(note)!r}, 'w').write(str(p.pid)); p.wait()")
    user.type({"lab/seconds": "2"})
    assert "hung in mine" in user.press("lab.begin", "score")
    try:
        sleeper = psutil.Process(int(note.read_text()))
        assert psutil.wait_procs([sleeper], 1)[0] or sleeper.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        pass


def test_a_loaded_episode_keeps_what_its_text_leaves_out(user, tmp_path):
    write_reward(tmp_path, "return len(rollout.messages) + (rollout.stop_reason != 'done') / 2")
    turns = [{"role": role, "content": "4"} for role in ("assistant", "user", "assistant")]
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 2?"}]
    row = rollout(1, prompt=prompt, answer=4, completion=turns, stop_reason="turn_limit")
    load(user, f"rewards: [{tmp_path}/own.py:mine]", row, row)
    user.type({"lab/completion/2": json.dumps(turns).replace("4", "5")})
    user.press("lab.begin", "score")
    assert totals(user) == [(0, 5.5), (1, 5)]


def test_the_audit_takes_the_moved_weights(user):
    user.press("lab.begin", "score")
    assert "mine:" in user.press("lab.audit")
    move(user, "mine", 0)
    assert OLD in user.look()
    assert "No findings" in user.press("lab.audit")


@pytest.mark.slow
def test_each_sampled_group_is_a_new_one(user, tmp_path, tiny_qwen):
    model = f"model: {{name: {tiny_qwen}}}\ngrpo: {{num_generations: 2, max_completion_length: 4}}"
    (tmp_path / "mine.yaml").write_text(PRESET + model)
    groups = []
    for _ in range(2):
        assert OLD not in user.press("lab.begin", "sample")
        groups.append(lab_of(user).completion_texts())
    assert len(groups[0]) == len(totals(user)) == 2 and groups[0] != groups[1]


def test_a_game_keeps_its_recorded_scores_and_saves_weights_that_can_run(user, tmp_path):
    rows = (rollout(1, scores={"env": env, "invalid_actions": 1 - env}) for env in (0.0, 1.0))
    load(user, "extends: smol-frozenlake", *rows)
    shown = user.press("lab.begin", "score")
    assert totals(user) == [(1, 1), (0, -0.1)]
    assert "Weight of env" in shown and "Weight of invalid_actions" not in shown
    move(user, "env", 2)
    user.press("lab.save", "lake")
    assert [(x.use, x.weight) for x in load_config(tmp_path / "lake.yaml").rewards] == [("env", 2)]


def test_a_preset_for_adapt_is_not_shown_with_the_default_tasks(user):
    user.type({"preset": "testtime-smol"})
    assert "no tasks until it runs" in user.look()


def test_a_job_that_ends_while_a_tab_is_drawn_is_running_in_all_of_that_drawing(user, tmp_path):
    go = tmp_path / "go"
    write_reward(tmp_path, f"while not os.path.exists({str(go)!r}): os.sched_yield()")
    user.look()
    drawing = Page(tmp_path, user.page.runs, user.page.state, user.page.id)
    begin(drawing, "score")
    assert drawing.result("lab", None).is_running
    go.touch()
    assert "Scoring…" not in user.look()
    assert drawing.result("lab", None).is_running
