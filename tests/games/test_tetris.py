import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

from art_unsloth.games.tetris import Tetris, experts
from art_unsloth.games.tetris.rules import (
    FULL_ROW,
    PIECES,
    SHAPES,
    Board,
    placements,
    read_placement,
)

seeds = st.integers(0, 2**31)
pieces = st.integers(0, 6)
nearly_full = st.integers(0, 9).map(lambda x: FULL_ROW & ~(1 << x))
boards = st.lists(st.integers(1, FULL_ROW - 1) | nearly_full, max_size=20).map(
    lambda rows: Board(tuple(rows))
)


def cells_of(rows, left=0, bottom=0):
    return {(x + left, y + bottom) for y, row in enumerate(rows) for x in range(10) if row >> x & 1}


def dropped(board, shape, column):
    """The rules again, cell by cell: the cells after a drop, the lines, and the piece's top."""
    taken, y = cells_of(board.rows), 30
    while y and not cells_of(shape.rows, column, y - 1) & taken:
        y -= 1
    taken |= cells_of(shape.rows, column, y)
    full = [row for row in range(30) if all((x, row) in taken for x in range(10))]
    left = {(x, row - sum(f < row for f in full)) for x, row in taken if row not in full}
    return left, len(full), y + len(shape.rows)


@pytest.mark.parametrize("actions", ["placements", "experts"])
def test_gymnasium_accepts_it_without_a_warning(actions):
    with warnings.catch_warnings(action="error"):
        check_env(gymnasium.make("ArtUnsloth/Tetris-v0", actions=actions).unwrapped)


def test_the_pieces_are_the_seven_tetrominoes():
    assert (PIECES, [*map(len, SHAPES)]) == ("IOTSZJL", [2, 1, 4, 2, 2, 4, 4])
    shapes = {frozenset(cells_of(shape.rows)) for each in SHAPES for shape in each}
    assert len(shapes) == 19 and {len(shape) for shape in shapes} == {4}


@given(boards, pieces, st.integers(0, 39))
def test_a_piece_falls_until_it_meets_something_and_full_rows_go(board, piece, action):
    move = read_placement(piece, action)
    cells, lines, top = dropped(board, *move)
    after, cleared = board.placed(*move)
    assert (cells_of(after.rows), cleared, board.fits(*move)) == (cells, lines, top <= 20)
    heights = [max((y + 1 for x, y in cells if x == column), default=0) for column in range(10)]
    assert (after.heights, after.holes) == (heights, sum(heights) - len(cells))
    effect = board.effect(*move)
    assert (effect.lines, effect.landing, effect.bumpiness) == (
        lines,
        top,
        abs(np.diff(heights)).sum(),
    )
    assert lines or effect.holes == after.holes - board.holes


@given(boards, pieces)
def test_each_expert_is_the_best_at_its_own_aim(board, piece):
    effects = {a: board.effect(*read_placement(piece, a)) for a in placements(piece)}
    possible = [each for each in effects.values() if each.landing <= 20] or effects.values()
    proposals = experts.propose(board, piece)
    assert all(effects[action] == effect in possible for action, effect in proposals)
    clearing, careful, low, flat = (effect for _, effect in proposals)
    assert clearing.lines == max(each.lines for each in possible)
    assert careful.holes == min(each.holes for each in possible)
    assert low.landing == min(each.landing for each in possible)
    assert flat.bumpiness == min(each.bumpiness for each in possible)


@given(seeds, st.sampled_from(["placements", "experts"]))
def test_a_game_deals_whole_bags_keeps_every_cell_and_repeats_from_its_seed(seed, actions):
    game, twin = Tetris(actions), Tetris(actions)
    game.action_space.seed(seed)
    (seen, _), dealt, returned = game.reset(seed=seed), [], 0
    twin.reset(seed=seed)
    for _ in range(60):
        before, action = seen, game.action_space.sample()
        seen, reward, is_over, _, info = game.step(action)
        assert seen in game.observation_space
        assert game.describe(seen) == twin.describe(twin.step(action)[0])
        if is_over:
            assert (seen["board"] == before["board"]).all() and info["height"] > 16
            break
        dealt.append(int(before["piece"]))
        returned += reward
        assert seen["piece"] == before["next_piece"] and info["lines"] == returned
        assert seen["board"].sum() == 4 * len(dealt) - 10 * returned
    assert all(len(set(bag := dealt[i : i + 7])) == len(bag) for i in range(0, len(dealt), 7))


def test_it_renders_as_text_and_as_a_picture():
    text, picture = Tetris(render_mode="ansi"), Tetris(render_mode="rgb_array")
    for game in (text, picture):
        game.reset(seed=0)
        game.step(0)
    rows = text.render().splitlines()
    assert "".join(rows).count("#") == "".join(rows).count("@") == 4 and "#" in rows[22]
    centres = picture.render()[10::20, 10::20]
    assert [[cell != "." for cell in row] for row in rows[:23]] == (centres[..., 0] > 100).tolist()


def test_wrong_arguments_are_refused():
    with pytest.raises(ValueError, match="'placements' or 'experts'"):
        Tetris("macro")
    game = Tetris("experts")
    game.reset()
    with pytest.raises(ValueError, match="0 to 3"):
        game.step(-1)
