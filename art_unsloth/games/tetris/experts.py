"""Four scripted Tetris players, each with a single aim."""

from collections.abc import Callable
from typing import Any

from art_unsloth.games.tetris.rules import (
    HEIGHT,
    PIECES,
    Board,
    Effect,
    placements,
    read_placement,
)

# Each expert minimises its function. In a tie it takes the first placement.
AIMS: dict[str, Callable[[Effect], Any]] = {
    "clear lines": lambda effect: (-effect.lines, -effect.crowding),
    "avoid holes": lambda effect: effect.holes,
    "stay low": lambda effect: effect.landing,
    "stay flat": lambda effect: effect.bumpiness,
}
_MOVES = [
    {action: read_placement(piece, action) for action in placements(piece)}
    for piece in range(len(PIECES))
]


def propose(board: Board, piece: int) -> list[tuple[int, Effect]]:
    """Each expert's placement and its effect. No expert ends the game if it can avoid that."""
    effects = {board.effect(*move): action for action, move in reversed(_MOVES[piece].items())}
    ordered = sorted(effects, key=effects.__getitem__)
    possible = [effect for effect in ordered if effect.landing <= HEIGHT] or ordered
    chosen = [min(possible, key=aim) for aim in AIMS.values()]
    return [(effects[effect], effect) for effect in chosen]
