"""Tetris as a Gymnasium environment. One move turns a piece, moves it and drops it."""

from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium import spaces

from art_unsloth.games.description import draw_grid
from art_unsloth.games.tetris import experts
from art_unsloth.games.tetris.rules import (
    FULL_ROW,
    HEIGHT,
    PIECES,
    SHAPES,
    WIDTH,
    Board,
    Effect,
    placements,
    read_placement,
)

Observation = dict[str, Any]

_PLACEMENTS = 4 * WIDTH
_CELLS = ((np.arange(FULL_ROW + 1)[:, None] >> np.arange(WIDTH)) & 1).astype(np.uint8)
_MASKS = [np.isin(range(_PLACEMENTS), placements(p)).astype(np.int8) for p in range(len(PIECES))]
_MOST = Effect(
    lines=4, holes=4 * HEIGHT, landing=HEIGHT + 4, bumpiness=WIDTH * (HEIGHT + 4), crowding=WIDTH
)
_CELL_PIXELS = 20
_PREVIEW_ROWS = 3


class Tetris(gymnasium.Env[Observation, Any]):
    """The reward is the lines cleared. A piece that would stick out at the top ends the game."""

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 4}  # noqa: RUF012
    goal = (
        "This is Tetris. Clear as many lines as you can by filling whole rows. Holes and a high "
        f"stack are bad: the game ends above {HEIGHT} rows."
    )

    def __init__(
        self,
        actions: Literal["placements", "experts"] = "placements",
        render_mode: str | None = None,
    ) -> None:
        if actions not in ("placements", "experts"):
            raise ValueError(f"actions is {actions!r}, and must be 'placements' or 'experts'")
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(f"render_mode is {render_mode!r}, and must be 'ansi' or 'rgb_array'")
        self.render_mode, self._has_experts = render_mode, actions == "experts"
        parts: dict[str, spaces.Space[Any]] = {
            "board": spaces.Box(0, 1, (HEIGHT, WIDTH), np.uint8),
            "piece": spaces.Discrete(len(PIECES)),
            "next_piece": spaces.Discrete(len(PIECES)),
        }
        if self._has_experts:
            parts["proposals"] = spaces.Box(0, np.array([_MOST] * len(experts.AIMS), np.float32))
            self.action_names = list(experts.AIMS)
        else:
            self.action_names = [f"r{a // WIDTH}c{a % WIDTH}" for a in range(_PLACEMENTS)]
            self.goal += " The action r1c4 drops the piece in rotation 1, from column 4 rightwards."
        self.observation_space = spaces.Dict(parts)
        self.action_space = spaces.Discrete(len(self.action_names))
        self.board, self.lines = Board(), 0
        self._queue: list[int] = []
        self._proposals: list[tuple[int, Effect]] = []

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        self.board, self.lines, self._queue = Board(), 0, []
        return self._observe(), self._info()

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        if not 0 <= (action := int(action)) < len(self.action_names):
            raise ValueError(f"{action} is not an action: take 0 to {len(self.action_names) - 1}")
        placement = self._proposals[action][0] if self._has_experts else action
        move, cleared = read_placement(self._queue[0], placement), 0
        if fits := self.board.fits(*move):
            self.board, cleared = self.board.placed(*move)
            self.lines += cleared
            del self._queue[0]
        return self._observe(), float(cleared), not fits, False, self._info()

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        cells = np.concatenate([np.zeros((_PREVIEW_ROWS, WIDTH), np.uint8), self._cells()])
        for y, row in enumerate(reversed(SHAPES[self._queue[0]][0].rows)):
            cells[y] = 2 * _CELLS[row << 3]
        if self.render_mode == "rgb_array":
            return draw_grid(cells, _CELL_PIXELS)
        return f"{_as_text(cells)}\nNext: {PIECES[self._queue[1]]}  Lines: {self.lines}\n"

    def describe(self, observation: Observation) -> str:
        """The observation as text for a language model, without the empty rows at the top."""
        board, piece = observation["board"], int(observation["piece"])
        stack = board[board.any(axis=1)]
        lines = [f"The stack is {len(stack)} high.", _as_text(stack)]
        lines.append(f"Piece: {PIECES[piece]}. Next: {PIECES[observation['next_piece']]}.")
        if self._has_experts:
            for name, row in zip(experts.AIMS, observation["proposals"], strict=True):
                effect = Effect(*map(int, row))
                lines.append(
                    f"{name}: lines {effect.lines}, holes {effect.holes}, top {effect.landing}, "
                    f"bumps {effect.bumpiness}"
                )
        else:
            for rotation, shape in enumerate(SHAPES[piece]):
                drawn = _CELLS[list(shape.rows[::-1]), : len(shape.tops)]
                lines += [f"r{rotation}:", _as_text(drawn)]
        return "\n".join(filter(None, lines))

    def _observe(self) -> Observation:
        if len(self._queue) < 2:
            self._queue += self.np_random.permutation(len(PIECES)).tolist()
        piece, following = self._queue[:2]
        observation = {
            "board": self._cells(),
            "piece": np.int64(piece),
            "next_piece": np.int64(following),
        }
        if self._has_experts:
            self._proposals = experts.propose(self.board, piece)
            observation["proposals"] = np.array([e for _, e in self._proposals], np.float32)
        return observation

    def _cells(self) -> np.ndarray:
        return _CELLS[[*[0] * (HEIGHT - len(self.board.rows)), *self.board.rows[::-1]]]

    def _info(self) -> dict[str, Any]:
        info: dict[str, Any] = {
            "lines": self.lines,
            "height": len(self.board.rows),
            "holes": self.board.holes,
        }
        return info if self._has_experts else info | {"action_mask": _MASKS[self._queue[0]].copy()}


def _as_text(cells: np.ndarray) -> str:
    return "\n".join("".join(".#@"[cell] for cell in row) for row in cells)
