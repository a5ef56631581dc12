"""Any Gymnasium environment in words, and its observations as pictures."""

import functools
import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv

from art_unsloth.errors import InputError
from art_unsloth.games import frozen_lake

_MOST_VALUES = 512  # an array with more values is only summarised
_MOST_DIGITS = 64 * 64  # the same for a grid that needs only one digit for each cell
_HIGHLIGHTED = re.compile(r"\x1b\[[\d;]*4[0-7][\d;]*m(?:\x1b\[[\d;]*m)*([^\x1b]*)")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_RGB = "181820 ebebeb f0aa28 4696f0 dc4646 50be64 aa64dc 3cc8c8 f082be 966e46"
_PALETTE = np.frombuffer(bytes.fromhex(_RGB), np.uint8).reshape(-1, 3)
_LINE = (70, 70, 80)
_LARGEST_GRID = 64  # cells on each side; a larger array already is a picture


@dataclass(frozen=True)
class GameDescription:
    goal: str
    actions: dict[int, str]  # empty unless the action space is Discrete
    describe: Callable[[Any], str]

    @classmethod
    def of(
        cls,
        env: gymnasium.Env[Any, Any],
        goal: str | None = None,
        action_names: Sequence[str] | None = None,
        describe: Callable[[Any], str] | None = None,
    ) -> "GameDescription":
        """Whatever is not given comes from the environment's attribute of the same name."""
        inner = env.unwrapped
        known = _own_words(inner)
        # A wrapper may have changed what the observations or the actions mean.
        if env.observation_space is not inner.observation_space:
            known.pop("describe", None)
        if env.action_space is not inner.action_space:
            known.pop("action_names", None)
        name = env.spec.id if env.spec else type(inner).__name__
        return cls(
            goal or known.get("goal") or f"Earn as much reward as you can in {name}.",
            _named_actions(env.action_space, action_names or known.get("action_names")),
            describe or known.get("describe") or functools.partial(_describe, env),
        )


def describe_value(value: Any) -> str:
    if isinstance(value, Mapping):
        parts = {key: describe_value(item) for key, item in value.items()}
        return "\n".join(
            f"{k}:\n{text}" if "\n" in text else f"{k}: {text}" for k, text in parts.items()
        )
    if isinstance(value, tuple):
        texts = [*map(describe_value, value)]
        if any("\n" in text for text in texts):
            return describe_value({f"part {n}": text for n, text in enumerate(texts, 1)})
        return ", ".join(texts)
    if not isinstance(value, np.ndarray | np.number | float):
        return str(value)
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        return str(array)
    if array.size > _MOST_VALUES:
        if array.ndim == 2 and array.size <= _MOST_DIGITS and np.isin(array, range(10)).all():
            return "\n".join("".join(map(str, row)) for row in array.astype(int))
        warnings.warn(
            "An observation is too large to put in words, so only its range and mean are shown. "
            "Give a `describe` function.",
            stacklevel=1,
        )
        size = " by ".join(map(str, array.shape))
        span = f"from {array.min():.4g} to {array.max():.4g}"
        return f"an array of {size}, {span}, mean {array.mean():.4g}"
    if array.ndim > 1:
        return ("\n" * (array.ndim - 1)).join(map(describe_value, array))
    is_float = array.dtype.kind == "f"
    return " ".join(
        f"{x:.{4 if abs(x) < 100 else 7}g}" if is_float else str(int(x)) for x in array.reshape(-1)
    )


def _own_words(inner: gymnasium.Env[Any, Any]) -> dict[str, Any]:
    if isinstance(inner, FrozenLakeEnv):
        return {
            "goal": frozen_lake.GOAL,
            "action_names": frozen_lake.ACTION_NAMES,
            "describe": functools.partial(frozen_lake.describe, inner),
        }
    goal, describe = getattr(inner, "goal", None), getattr(inner, "describe", None)
    meanings = getattr(inner, "get_action_meanings", lambda: None)()  # Atari's
    return {
        "goal": goal if isinstance(goal, str) else None,  # in many games it is a position
        "action_names": getattr(inner, "action_names", meanings),
        "describe": describe if _takes_one_argument(describe) else None,
    }


def _takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError):
        return False
    return True


def _named_actions(space: spaces.Space[Any], names: Sequence[str] | None) -> dict[int, str]:
    if not isinstance(space, spaces.Discrete):
        return {}
    numbers = range(int(space.start), int(space.start + space.n))
    if isinstance(names, Mapping):
        names = [names.get(number, number) for number in numbers]
    words = [str(name).strip() for name in names or numbers]
    if not len(numbers) == len(words) == len({word.casefold() for word in words if word}):
        cause = f"The environment has {len(numbers)} actions, and action_names is {words}."
        raise InputError(cause, "Give each a name of its own, in their order.")
    return dict(zip(numbers, words, strict=True))


def _describe(env: gymnasium.Env[Any, Any], observation: Any) -> str:
    space = env.observation_space
    if not isinstance(space, spaces.Discrete):
        return describe_value(observation)
    state = f"State {observation}, of {space.n}."
    if env.render_mode != "ansi":
        return state
    # A state's number says little. What the terminal would highlight goes in brackets.
    drawn = _COLOUR.sub("", _HIGHLIGHTED.sub(r"[\1]", str(env.render())))
    return f"{state}\n{drawn.strip()}"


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
