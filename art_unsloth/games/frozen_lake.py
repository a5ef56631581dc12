"""Gymnasium's FrozenLake with a map for each seed, and any FrozenLake in words."""

from typing import Any

import numpy as np
from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv, generate_random_map

ACTION_NAMES = ("left", "down", "right", "up")
GOAL = "Walk from P to G on this map. Do not step on a hole, H."


class RandomFrozenLake(FrozenLakeEnv):
    """Draws a map for each seed. With one fixed map, held-out games would be the training game."""

    def __init__(
        self,
        size: int = 4,
        frozen: float = 0.8,
        is_slippery: bool = False,
        render_mode: str | None = None,
    ) -> None:
        if size < 2 or not 0.3 <= frozen <= 1:
            raise ValueError("size must be 2 or more, and frozen a share from 0.3 to 1")
        self._size, self._frozen, self._is_slippery = size, frozen, is_slippery
        self.render_mode = render_mode
        self._lay_out(seed=0)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        actions, observations = self.action_space, self.observation_space  # they may be seeded
        self._lay_out(int(self.np_random.integers(2**31)))
        self.action_space, self.observation_space = actions, observations
        return super().reset(options=options)

    def map_of(self, seed: int) -> str:
        self.reset(seed=seed)
        return describe(self, 0)

    def _lay_out(self, seed: int) -> None:
        rows = generate_random_map(self._size, self._frozen, seed)
        super().__init__(self.render_mode, desc=rows, is_slippery=self._is_slippery)


def describe(lake: FrozenLakeEnv, position: int) -> str:
    """The map as text. Gymnasium's own text is no use, as it marks the player only by colour."""
    cells = list(np.asarray(lake.desc).tobytes().decode().replace("S", ".").replace("F", "."))
    cells[position] = "P"
    return "\n".join("".join(cells[i : i + lake.ncol]) for i in range(0, len(cells), lake.ncol))
