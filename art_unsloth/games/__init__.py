"""Our own Gymnasium games. Importing this package registers them."""

import gymnasium

gymnasium.register("ArtUnsloth/Tetris-v0", "art_unsloth.games.tetris:Tetris", max_episode_steps=500)
gymnasium.register(
    "ArtUnsloth/RandomFrozenLake-v0",
    "art_unsloth.games.frozen_lake:RandomFrozenLake",
    max_episode_steps=100,
)
