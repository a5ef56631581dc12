"""Tetris's placements a second, and what the teacher's wrapper adds to a step without a call.

`python -m benchmarks.tetris_speed`
"""

import statistics
import time

import gymnasium
import numpy as np

from art_unsloth.teacher import LLMRewardConfig, LLMRewardWrapper

STEPS = 4000


def seconds_a_step(game):
    """Resets included."""
    actions = np.random.default_rng(0).integers(game.action_space.n, size=STEPS).tolist()
    game.reset(seed=0)
    began = time.perf_counter()
    for action in actions:
        if any(game.step(action)[2:4]):
            game.reset()
    return (time.perf_counter() - began) / STEPS


def main():
    for actions in ("placements", "experts"):
        game = gymnasium.make("ArtUnsloth/Tetris-v0", actions=actions)
        seconds = statistics.median(seconds_a_step(game) for _ in range(3))
        print(f"{actions:12}{1 / seconds:8,.0f} placements a second")
    game = gymnasium.make("ArtUnsloth/Tetris-v0")
    never = LLMRewardConfig(enabled=True, call_every=10**9)
    wrapped = LLMRewardWrapper(game, never, script=print)
    added = statistics.median(seconds_a_step(wrapped) - seconds_a_step(game) for _ in range(7))
    print(f"The wrapper adds {added * 1e6:.1f} microseconds to a step without a call.")


if __name__ == "__main__":
    main()
