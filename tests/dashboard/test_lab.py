import psutil
import pytest

from art_unsloth.config import load_config
from art_unsloth.dashboard.lab import Lab
from art_unsloth.errors import ExplainedError, InputError

PRESET = "extends: smol-demo\nrewards:\n  - correctness  # first\n  - own.py:mine\n"


def write_reward(folder, body):
    imports = "import os, re, subprocess\nimport art_unsloth as au\n"
    (folder / "own.py").write_text(f"{imports}@au.reward\ndef mine(rollout):\n    {body}\n")


@pytest.fixture
def lab(tmp_path):
    (tmp_path / "mine.yaml").write_text(PRESET)
    write_reward(tmp_path, "print('chatter'); return len(rollout.text) / 100")
    lab = Lab(tmp_path)
    lab.preset = "mine"
    lab.edit_task("2 + 2?", "4", "")
    lab.edit_completions(["4", "", "I would say 5", ""])
    return lab


def totals(lab):
    return [(number, round(rollout.total, 2)) for number, rollout in lab.ranking()]


def test_a_moved_weight_changes_the_ranking_and_is_saved(lab, tmp_path):
    lab.score(30)
    assert totals(lab) == [(1, 1.01), (3, 0.13)]
    lab.weights["mine"] = 10.0
    assert totals(lab) == [(3, 1.3), (1, 1.1)]
    assert lab.ranking()[0][1].advantage == pytest.approx(0.707, abs=1e-3)
    lab.with_weights().save("mine")
    assert [r.weight for r in load_config(tmp_path / "mine.yaml").rewards][1] == 10
    assert "# first" in (tmp_path / "mine.yaml").read_text()


def test_an_edited_reward_file_is_read_again(lab, tmp_path):
    lab.score(30)
    write_reward(tmp_path, "return 2")
    lab.score(30)
    assert totals(lab) == [(1, 3), (3, 2)]


def test_weights_are_not_saved_onto_other_rewards(lab, tmp_path):
    lab.score(30)
    (tmp_path / "mine.yaml").write_text("rewards: [length, format]")
    with pytest.raises(InputError, match="Score again"):
        lab.with_weights()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return 1 / 0", r"'mine' failed .*ZeroDivisionError.*own\.py, line 5"),
        ("os._exit(3)", "status 3"),
        ("re.match('(a+)+b', 'a' * 99)", r"hung in mine \(own\.py, line 5\)"),
    ],
)
def test_a_failing_reward_is_explained(lab, tmp_path, body, cause):
    write_reward(tmp_path, body)
    with pytest.raises(ExplainedError, match=cause):
        lab.score(2)


def test_what_a_hanging_reward_started_ends_with_it(lab, tmp_path):
    note = tmp_path / "pid"
    started = "subprocess.Popen(['sleep', '60'])"
    write_reward(tmp_path, f"p = {started}; open({str(note)!r}, 'w').write(str(p.pid)); p.wait()")
    with pytest.raises(ExplainedError, match="hung in mine"):
        lab.score(2)
    try:
        sleeper = psutil.Process(int(note.read_text()))
        assert psutil.wait_procs([sleeper], 1)[0] or sleeper.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        pass


def test_a_loaded_episode_keeps_what_its_text_leaves_out(lab, tmp_path):
    write_reward(tmp_path, "return len(rollout.messages) + (rollout.stop_reason != 'done') / 2")
    turns = [{"role": role, "content": "4"} for role in ("assistant", "user", "assistant")]
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 2?"}]
    row = {"prompt": prompt, "answer": 4, "completion": turns, "stop_reason": "turn_limit"}
    lab.load_group([row, row])
    lab.edit_task(*lab.task_texts())
    first, second = lab.completion_texts()
    lab.edit_completions([first, second.replace("4", "5")])
    lab.score(30)
    assert [row["scores"]["mine"] for row in lab.scored] == [5.5, 5]


def test_a_built_in_tasks_own_reward_scores_its_sample_task(tmp_path):
    lab = Lab(tmp_path)
    lab.open_preset("qwen-7b")
    lab.pick_task(0)
    lab.edit_task(*lab.task_texts())
    lab.edit_completions([f"<answer>{lab.task['answer']}</answer>", "no idea"])
    lab.score(30)
    assert lab.scored[0]["scores"].keys() == lab.weights.keys()
    name = next(iter(lab.weights))
    lab.weights[name] = 3.0
    assert lab.with_weights().config.rewards[0].weight == 3


def test_the_audit_takes_the_moved_weights(lab):
    lab.score(30)
    assert any("mine" in finding["rewards"] for finding in lab.audit(30)["findings"])
    lab.weights["mine"] = 0.0
    assert lab.audit(30)["ok"]


@pytest.mark.slow
def test_a_group_is_sampled_from_the_model(lab, tmp_path, tiny_qwen):
    model = f"model: {{name: {tiny_qwen}}}\ngrpo: {{num_generations: 2, max_completion_length: 4}}"
    (tmp_path / "mine.yaml").write_text(PRESET + model)
    lab.sample()
    assert [0 < row["tokens"] <= 4 for row in lab.completions] == [True, True]
    assert len(totals(lab)) == 2


def test_a_game_keeps_its_recorded_scores_and_saves_weights_that_can_run(tmp_path):
    lab = Lab(tmp_path)
    lab.preset = "smol-frozenlake"
    won, lost = ({"env": env, "invalid_actions": 1 - env} for env in (1.0, 0.0))
    lab.load_group([{"completion": "down", "scores": each} for each in (lost, won)])
    lab.score(30)
    assert totals(lab) == [(2, 1), (1, -0.1)]
    assert lab.movable_weights == {"env": 1}
    lab.weights["env"] = 2.0
    assert [(each.use, each.weight) for each in lab.with_weights().config.rewards] == [("env", 2)]


def test_a_preset_for_adapt_is_not_shown_with_the_default_tasks(lab):
    with pytest.raises(InputError, match="no tasks until it runs"):
        lab.open_preset("testtime-smol")
    with pytest.raises(InputError, match="no tasks until it runs"):
        lab.score(30)
