import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import art_unsloth as au
from art_unsloth.games.description import GameDescription, describe_value, picture_of


def opening(game, **words):
    observation, _ = game.reset(seed=0)
    return GameDescription.of(game, **words).describe(observation)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.float32([0.123456, -2]), "0.1235 -2"),
        (np.array([[0, 1], [2, 3]]), "0 1\n2 3"),
        ({"at": np.int64(3), "map": np.eye(2, dtype=bool)}, "at: 3\nmap:\n1 0\n0 1"),
        ((14, 10, False), "14, 10, False"),
        ((np.eye(2), 12345.5), "part 1:\n1 0\n0 1\npart 2: 12345.5"),
        (np.ones((25, 25)), "\n".join(["1" * 25] * 25)),
    ],
)
def test_values_of_every_kind_get_words(value, text):
    assert describe_value(value) == text


def test_an_observation_too_large_for_words_is_warned_of():
    with pytest.warns(UserWarning, match="describe"):
        assert describe_value(np.ones((84, 84, 3))).startswith("an array of 84 by 84 by 3, from 1")


def test_a_games_own_words_are_taken_where_they_can_be_used():
    game = gymnasium.make("CartPole-v1").unwrapped
    game.action_names, game.describe = {1: "forth", 0: "back"}, lambda: "A pole on a cart."
    assert GameDescription.of(game).actions == {0: "back", 1: "forth"}
    assert len(opening(game).split()) == 4


def test_frozen_lake_shows_the_player_on_its_map():
    assert opening(gymnasium.make("FrozenLake-v1")) == "P...\n.H.H\n...H\nH..G"


def test_a_numbered_state_comes_with_the_games_own_drawing():
    text = opening(gymnasium.make("Taxi-v4", render_mode="ansi"))
    assert text.startswith("State ") and "[ ]" in text and "\x1b" not in text


def test_a_wrapper_that_changes_the_observation_gets_the_general_words():
    game = gymnasium.wrappers.FilterObservation(gymnasium.make("ArtUnsloth/Tetris-v0"), ["piece"])
    assert opening(game).startswith("piece: ")


def test_action_names_must_match_the_actions():
    with pytest.raises(au.InputError, match="has 2 actions"):
        GameDescription.of(gymnasium.make("CartPole-v1"), action_names=["push", "Push"])


def test_each_seed_has_a_lake_of_its_own():
    game = gymnasium.make("ArtUnsloth/RandomFrozenLake-v0")
    describe = GameDescription.of(game).describe
    lakes = [describe(game.reset(seed=seed)[0]) for seed in (0, 1, 2, 3, 0)]
    assert len(set(lakes)) == 4
    with warnings.catch_warnings(action="error"):
        check_env(game.unwrapped, skip_render_check=True)


def test_grids_are_drawn_and_images_kept():
    assert picture_of({"n": 1, "grid": np.eye(2, 3)}, 20).shape == (40, 60, 3)
    assert len(np.unique(picture_of(np.array([[-1.5, 0, 9.5]]), 1))) == 3
    assert picture_of(image := np.zeros((8, 8, 3), np.uint8), 20) is image
    assert picture_of(np.zeros(4), 20) is None
