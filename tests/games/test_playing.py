import pytest
from hypothesis import given
from hypothesis import strategies as st

import art_unsloth as au
from art_unsloth.envs.gym import read_action
from art_unsloth.rollout.episodes import play
from art_unsloth.types import Sampling
from tests.judge_server import JudgeServer
from tests.runs_on_disk import step_rows
from tests.scripted import ScriptedSampler

MOVES = dict(enumerate(["left", "down", "right", "up"]))
LAKE = {"id": "FrozenLake-v1", "kwargs": {"desc": ["SF", "HG"], "is_slippery": False}}


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        (" Down.", 1),
        ("2", 2),
        ("Step 1: I go right, yes, right!", 2),
        ("<think>up or left?</think><answer>left</answer>", 0),
        ("Up is a wall, so my action: down", 1),
        ("**Action:** down\nReason: left is a hole", 1),
        ("<think>go left", None),
        ("left or right", None),
        ("upwards", None),
        ("-1", None),
        ("1.5", None),
        ("12", None),
        ("", None),
    ],
)
def test_a_reply_names_one_action_or_none(reply, action):
    assert read_action(reply, MOVES) == action


@given(st.text(), st.lists(st.text(min_size=1), min_size=1, max_size=3))
def test_any_reply_and_any_names_can_be_read(reply, names):
    assert read_action(reply, dict(enumerate(names))) in (None, *range(len(names)))


def settings(model, **changes):
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return au.load_config(
        "smol-frozenlake", {"model.name": str(model), "grpo.max_completion_length": 999, **changes}
    )


def played(model, replies, **changes):
    job = au.check(settings(model, env__max_reply_length=20, **changes)).require_job()
    sampler = ScriptedSampler(job.chat, replies)
    return play(job.tasks[:8], 2, job.episode, sampler, Sampling(), seed=0)


def test_an_invalid_action_is_answered_and_counted_and_moves_nothing(tiny_qwen):
    options = LAKE | {"invalid_penalty": 0.25}
    rollout = played(tiny_qwen, ["right", "jump", "down"], env__options=options)[0][0]
    shown = [message["content"] for message in rollout.messages if message["role"] == "user"]
    request = "Answer with one word: left, down, right or up."
    assert shown[0].endswith(f"\nP.\nHG\n{request}")
    assert shown[1:] == [".P\nHG", request, "..\nHP"]
    assert (rollout.scores, rollout.total) == ({"env": 1, "invalid_actions": 1}, 0.75)


def test_a_group_shares_its_seed_and_groups_differ(tiny_qwen):
    groups = played(
        tiny_qwen, ["stay low"] * 14, data__train="tetris", grpo__max_completion_length=3000
    )
    assert all(first.messages == second.messages for first, second in groups)
    assert len({str(first.messages) for first, _ in groups}) == 8


def test_the_teachers_shaping_is_a_reward_beside_the_true_return(tiny_qwen):
    with JudgeServer(lambda _: {"score": -0.5, "next_action": 1}) as server:
        teacher = {
            "backend": "openai",
            "model": "m",
            "base_url": server.settings["judge__base_url"],
        }
        options = LAKE | {"goal": "Get home.", "teacher": teacher | {"call_every": 1}}
        groups = played(tiny_qwen, ["right", "down"], env__options=options)
    assert groups[0][0].scores == {"env": 1, "invalid_actions": 0, "teacher": pytest.approx(-0.2)}
    assert len(server.requests) == 2 and "Get home." in str(server.requests[0]["messages"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"id": "FrozenLak-v1"}, "Did you mean: `FrozenLake`"),
        ({"id": "Pendulum-v1"}, "not Discrete"),
        ({"kwarg": {}}, "Did you mean kwargs"),
        ({"kwargs": {"size": 1}}, "size must be"),
        ({"teacher": {"call_every": 0}}, "call_every is 0"),
        ({"teacher": {}}, "hf download"),
    ],
)
def test_check_explains_a_game_that_cannot_be_played(tiny_qwen, options, words):
    assert words in "".join(map(str, au.check(settings(tiny_qwen, env__options=options)).problems))


def test_a_game_and_its_description_can_come_from_beside_the_preset(tiny_qwen, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from gymnasium.envs.classic_control import CartPoleEnv as Cart\n"
        "def tilt(observation):\n    return 'leaning' if observation[2] else 'upright'\n"
    )
    options = "{id: 'mine.py:Cart', describe: 'mine.py:tilt', action_names: [back, forth]}"
    (file := tmp_path / "cart.yaml").write_text(
        f"extends: smol-demo\ndata: {{train: seeds}}\nenv: {{use: gym, options: {options}}}"
    )
    job = au.check(au.load_config(file, {"model.name": str(tiny_qwen)})).require_job()
    assert job.metric == "env"
    assert "leaning\nAnswer with one word: back or forth." in job.chat.reply_text(
        job.check_prompt()
    )


def test_a_game_trains(tiny_qwen, tmp_path):
    changes = {
        "grpo__max_steps": 1,
        "eval__size": 2,
        "env__max_turns": 2,
        "wandb__mode": "disabled",
    }
    result = au.train(settings(tiny_qwen, **changes), output_dir=tmp_path / "run")
    [row] = step_rows(result.folder)
    assert result.summary["eval"]["metric"] == "env" and row["rewards/invalid_actions/mean"] > 0
