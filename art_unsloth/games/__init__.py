"""Gymnasium games, and any game in words. Importing this registers our own."""

import gymnasium

gymnasium.register(
    "ArtUnsloth/Tetris-v0", "art_unsloth.games.tetris.env:Tetris", max_episode_steps=500
)
gymnasium.register(
    "ArtUnsloth/RandomFrozenLake-v0",
    "art_unsloth.games.frozen_lake:RandomFrozenLake",
    max_episode_steps=100,
)
