"""Observations as pictures."""

from collections.abc import Iterator
from typing import Any

import numpy as np

_PALETTE = np.array(
    [
        (24, 24, 32),
        (235, 235, 235),
        (240, 170, 40),
        (70, 150, 240),
        (220, 70, 70),
        (80, 190, 100),
        (170, 100, 220),
        (60, 200, 200),
        (240, 130, 190),
        (150, 110, 70),
    ],
    np.uint8,
)
_LINE = (70, 70, 80)
_LARGEST_GRID = 64  # cells a side; a larger array is a picture already


def draw_grid(cells: np.ndarray, cell_pixels: int) -> np.ndarray:
    """Small whole numbers get a colour each, and any other values a shade of grey."""
    values = np.nan_to_num(cells.astype(np.float64), posinf=0, neginf=0)
    if np.isin(values, range(len(_PALETTE))).all():
        colours = _PALETTE[values.astype(int)]
    else:
        shades = 255 * (values - values.min()) / (np.ptp(values) or 1)
        colours = np.stack([shades.astype(np.uint8)] * 3, axis=-1)
    image = colours.repeat(cell_pixels, 0).repeat(cell_pixels, 1)
    if cell_pixels > 3:
        image[::cell_pixels] = image[:, ::cell_pixels] = _LINE
    return image


def picture_of(observation: Any, cell_pixels: int) -> np.ndarray | None:
    """The observation's first image or grid, if it has one."""
    for array in _arrays(observation):
        if array.ndim == 3 and array.shape[2] == 3 and array.dtype == np.uint8:
            return array
        if (flat := array.squeeze() if array.ndim == 3 else array).ndim == 2:
            return draw_grid(flat, cell_pixels if max(flat.shape) <= _LARGEST_GRID else 1)
    return None


def _arrays(value: Any) -> Iterator[np.ndarray]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, dict | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _arrays(part)
