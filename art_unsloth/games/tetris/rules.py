"""The pieces and the board. A row is a bit mask, and rows count from the floor."""

import operator
from dataclasses import dataclass
from typing import NamedTuple

WIDTH, HEIGHT = 10, 20
FULL_ROW = 2**WIDTH - 1
_DRAWN = {
    "I": ["####"],
    "O": ["##", "##"],
    "T": [".#.", "###"],
    "S": [".##", "##."],
    "Z": ["##.", ".##"],
    "J": ["#..", "###"],
    "L": ["..#", "###"],
}
PIECES = "".join(_DRAWN)


@dataclass(frozen=True)
class Rotation:
    """A piece in one rotation."""

    rows: tuple[int, ...]
    bottoms: tuple[int, ...]  # of each column: the empty cells below it
    tops: tuple[int, ...]

    @classmethod
    def of(cls, drawn: list[str]) -> "Rotation":
        upwards = drawn[::-1]
        columns = ["".join(cells) for cells in zip(*upwards, strict=True)]
        return cls(
            tuple(sum(1 << x for x, cell in enumerate(row) if cell == "#") for row in upwards),
            tuple(column.index("#") for column in columns),
            tuple(column.rindex("#") + 1 for column in columns),
        )


def _rotations(drawn: list[str]) -> list[Rotation]:
    """A piece's distinct rotations, in clockwise order."""
    shapes: list[Rotation] = []
    while (shape := Rotation.of(drawn)) not in shapes:
        shapes.append(shape)
        drawn = ["".join(cells) for cells in zip(*drawn[::-1], strict=True)]
    return shapes


SHAPES = [_rotations(drawn) for drawn in _DRAWN.values()]


class Effect(NamedTuple):
    """What a placement would do."""

    lines: int
    holes: int  # empty cells that it covers
    landing: int  # the height of the piece's top, before any line clears
    bumpiness: int  # the sum of the steps between neighbouring columns, after it
    crowding: int  # the cells of the fullest row that it touches


class Board:
    """A board is never changed once it is made."""

    def __init__(self, rows: tuple[int, ...] = ()) -> None:
        self.rows = rows  # up to the highest that holds a cell
        self.heights = [0] * WIDTH
        unseen = FULL_ROW
        for y in range(len(rows), 0, -1):
            new, unseen = rows[y - 1] & unseen, unseen & ~rows[y - 1]
            while new:
                self.heights[(new & -new).bit_length() - 1] = y
                new &= new - 1

    @property
    def holes(self) -> int:
        return sum(self.heights) - sum(map(int.bit_count, self.rows))

    def resting_row(self, shape: Rotation, column: int) -> int:
        return max(map(operator.sub, self.heights[column:], shape.bottoms))

    def fits(self, shape: Rotation, column: int) -> bool:
        return self.resting_row(shape, column) + len(shape.rows) <= HEIGHT

    def placed(self, shape: Rotation, column: int) -> tuple["Board", int]:
        """The next board, and the lines that were cleared."""
        y = self.resting_row(shape, column)
        rows = [*self.rows, *[0] * (y + len(shape.rows) - len(self.rows))]
        for offset, cells in enumerate(shape.rows):
            rows[y + offset] |= cells << column
        return Board(tuple(row for row in rows if row != FULL_ROW)), rows.count(FULL_ROW)

    def effect(self, shape: Rotation, column: int) -> Effect:
        y, end = self.resting_row(shape, column), column + len(shape.tops)
        holes = y * len(shape.tops) + sum(shape.bottoms) - sum(self.heights[column:end])
        below = (*self.rows[y : y + 4], 0, 0, 0, 0)
        filled = [
            (row | cells << column).bit_count()
            for row, cells in zip(below, shape.rows, strict=False)
        ]
        if lines := filled.count(WIDTH):
            heights = self.placed(shape, column)[0].heights
        else:
            heights = self.heights.copy()
            heights[column:end] = [y + top for top in shape.tops]
        bumpiness = sum(map(abs, map(operator.sub, heights, heights[1:])))
        return Effect(lines, holes, y + len(shape.rows), bumpiness, max(filled))


def placements(piece: int) -> list[int]:
    """The distinct actions. An action is 10 times the rotation, plus the leftmost column."""
    return [
        WIDTH * rotation + column
        for rotation, shape in enumerate(SHAPES[piece])
        for column in range(WIDTH + 1 - len(shape.tops))
    ]


def read_placement(piece: int, action: int) -> tuple[Rotation, int]:
    """Every action is a move: rotations wrap round, and a piece stops at the right wall."""
    rotation, column = divmod(action, WIDTH)
    shape = SHAPES[piece][rotation % len(SHAPES[piece])]
    return shape, min(column, WIDTH - len(shape.tops))
