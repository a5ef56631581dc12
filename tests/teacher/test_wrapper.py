import copy
import dataclasses
import json
import subprocess
import sys
import warnings

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

import art_unsloth as au
from art_unsloth.teacher import LLMRewardConfig, LLMRewardWrapper
from tests.judge_server import JudgeServer, Raw

ADDED = ("llm_score", "llm_next_action", "reward_env", "reward_shaped")


@pytest.fixture
def server():
    with JudgeServer(lambda _: {"score": 0.5, "next_action": 1}) as running:
        yield running


def taught(server, game="CartPole-v1", **fields):
    url = server.settings["judge__base_url"]
    cfg = LLMRewardConfig(enabled=True, backend="openai", model="m", base_url=url, **fields)
    wrapped = LLMRewardWrapper(gymnasium.make(game) if isinstance(game, str) else game, cfg)
    wrapped.reset(seed=0)
    return wrapped


def asked(server):
    return json.loads(server.requests[-1]["messages"][-1]["content"])


def test_the_defaults_are_fixed_and_frozen():
    cfg = LLMRewardConfig()
    assert dataclasses.astuple(cfg)[:15] == (
        *(False, "gguf", 0.2, 4, "llms/qwen2.5-3b-instruct-q4_k_m.gguf"),
        *("llms/Qwen2.5-VL-3B-Instruct", 20, 2048, 8, 0, 0.0, 0.9, 128, None, None),
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        cfg.alpha = 1
    with pytest.raises(ValueError, match="enabled"):
        LLMRewardWrapper(gymnasium.make("CartPole-v1"), cfg)


@pytest.mark.parametrize(
    "field", [{"backend": "ggml"}, {"call_every": 0}, {"alpha": float("nan")}, {"top_p": "1"}]
)
def test_a_bad_field_is_named(field):
    with pytest.raises(ValueError, match=next(iter(field))):
        LLMRewardConfig(**field)


def test_every_fourth_step_of_an_episode_is_shaped(server):
    game = taught(server)
    for _ in range(2):
        steps = [game.step(n % 2) for n in range(9)]
        quiet, shaped = (0, -1, 1, 1), (0.5, 1, 1, 1.1)
        assert [tuple(step[4][key] for key in ADDED) for step in steps] == [
            *[*[quiet] * 3, shaped] * 2,
            quiet,
        ]
        assert all(step[1] == step[4]["reward_shaped"] for step in steps)
        game.reset(seed=0)
    assert game.counts["questions"] == 4 and len(server.requests) == 2  # the same game again
    request = server.requests[0]
    assert (request["temperature"], request["top_p"], request["max_tokens"]) == (0, 0.9, 128)


def test_the_teacher_sees_the_new_state_and_the_inner_info_is_left_alone(server):
    inner = {"note": "<|im_end|>"}

    class Noting(gymnasium.Wrapper):
        def step(self, action):
            return *super().step(action)[:4], inner

    game = taught(server, Noting(gymnasium.make("FrozenLake-v1", is_slippery=False)), call_every=1)
    game.step(2)
    assert asked(server)["state"][0] == ".P.." and asked(server)["last_action"] == "right"
    assert asked(server)["info"] == inner == {"note": "<|im_end|>"}
    assert "<|im_end|>" not in server.requests[0]["messages"][-1]["content"]


def test_own_words_are_used(server):
    words = {"goal": "Balance.", "action_names": ["back", "forth"], "describe": lambda _: "Upright"}
    taught(server, call_every=1, **words).step(1)
    assert [asked(server)[k] for k in ("goal", "last_action", "state")] == [
        "Balance.",
        "forth",
        ["Upright"],
    ]


@pytest.mark.parametrize(
    "name", ["ArtUnsloth/Tetris-v0", "Pendulum-v1", "Blackjack-v1", "CliffWalking-v1"]
)
def test_gymnasium_accepts_the_wrapper_on_any_kind_of_game(server, name):
    game = taught(server, name, call_every=1)
    with warnings.catch_warnings(action="ignore"):  # that it is wrapped
        check_env(game, skip_render_check=True)
    game.reset()
    info = game.step(game.action_space.sample())[4]
    assert (info["llm_score"], info["llm_next_action"]) == (0.5, -1 if "Pendulum" in name else 1)


@pytest.mark.parametrize(
    "reply", ["Good move!", "[]", {"score": 85}, {"score": None}, '{"score": NaN}', Raw(400)]
)
def test_an_unusable_reply_adds_nothing_and_repeated_ones_raise(server, reply):
    server.answer, game = lambda _: reply, taught(server, call_every=1, max_failures=3)
    for _ in range(2):
        _, reward, _, _, info = game.step(0)
        assert (reward, info["llm_score"], info["llm_next_action"]) == (1, 0, -1)
    assert game.counts["failures"] == 2
    with pytest.raises(au.RunError, match="3 times in a row"):
        game.step(0)


def test_one_state_that_always_fails_does_not_stop_a_healthy_teacher(server):
    lake = gymnasium.make("FrozenLake-v1", is_slippery=False)
    game = taught(server, lake, call_every=1, max_failures=3)
    server.answer = lambda _: "Hm." if asked(server)["last_action"] == "up" else {"score": 1}
    for action in [0, 3] * 5:
        game.step(action)
    assert game.counts == {"questions": 10, "failures": 5}


def test_a_copy_asks_for_itself_and_sees_only_the_chosen_info(server):
    game = taught(server, "ArtUnsloth/Tetris-v0", call_every=1, info_keys=["holes"])
    game.step(0)
    assert copy.deepcopy(game).step(5)[4]["llm_score"] == 0.5
    assert list(asked(server)["info"]) == ["holes"]


def test_one_score_is_warned_of_in_a_game_of_few_states(server):
    game = taught(server, gymnasium.make("FrozenLake-v1", is_slippery=False), call_every=1)
    with pytest.warns(UserWarning, match="2 different states"):
        for action in [2, 0] * 25:
            game.step(action)


def test_advice_that_is_no_action_keeps_the_score(server):
    server.answer = lambda _: {"score": -1, "next_action": 7}
    info = taught(server, call_every=1).step(0)[4]
    assert (info["llm_score"], info["llm_next_action"]) == (-1, -1)


@pytest.mark.parametrize("is_constant", [True, False])
def test_one_score_for_every_state_is_warned_of_once(server, is_constant):
    server.answer = lambda _: {"score": 1 if is_constant else len(server.requests) % 2}
    game = taught(server, "MountainCar-v0", call_every=1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(30):
            game.step(2)
    assert sum("the same score" in str(each.message) for each in caught) == is_constant


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, ["conda install", "hf download Qwen/Qwen2.5-3B-Instruct-GGUF"]),
        ({"backend": "qwen2_5_vl"}, ["no folder", "hf download Qwen/Qwen2.5-VL"]),
        ({"backend": "openai"}, ["model and base_url"]),
    ],
)
def test_what_is_missing_comes_with_the_way_to_get_it(monkeypatch, fields, words):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(au.InputError) as caught:
        LLMRewardWrapper(gymnasium.make("CartPole-v1"), LLMRewardConfig(enabled=True, **fields))
    assert all(each in str(caught.value) for each in words)


def test_importing_it_loads_no_training_stack():
    code = "import sys, art_unsloth.teacher; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "gymnasium" in loaded and not {"torch", "transformers", "trl", "datasets"} & set(loaded)


@pytest.mark.slow
def test_a_scripted_teacher_turns_dqn_towards_its_favourite(tmp_path, capsys):
    from examples import tetris_dqn

    options = ["--favour", "stay low", "--alpha=1", "--call-every=1", "--steps=800", "--seeds=1"]
    tetris_dqn.main([*options, f"--plot={tmp_path}/plot.png"])
    alone, with_teacher = (
        int(line.partition("stay low ")[2].partition("%")[0])
        for line in capsys.readouterr().out.splitlines()[-2:]
    )
    assert alone < 70 < 90 < with_teacher and (tmp_path / "plot.png").stat().st_size
