"""What a teacher is asked after a step, and how its answer is read."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from art_unsloth.games.narration import Narration, describe_value
from art_unsloth.rewards.judges.judge import as_data
from art_unsloth.rewards.judges.replies import number_between
from art_unsloth.types import Message

NO_ADVICE = -1
# llama-server enforces a schema's enums, and not its bounds.
_SCORES = [-1, -0.75, -0.5, -0.25, 0, 0.25, 0.5, 0.75, 1]
_MOST_LISTED_ACTIONS = 256
_LONGEST_INFO = 60  # characters of one value
_INSTRUCTIONS = (
    "You coach an agent that plays a game. You get its goal, its last action and the state that "
    'followed. Answer with one JSON object, {"score": S, "next_action": N}. S rates how good the '
    "state is for the goal, from -1 (very bad) through 0 (neutral) to 1 (very good). N is the "
    f"number of the action that you would take next, or {NO_ADVICE} if none are listed."
)


def question(
    narration: Narration,
    state: str,
    action: Any,
    info: Mapping[str, Any],
    image: np.ndarray | None,
) -> list[Message]:
    """What never changes comes first, for a server's prefix cache."""
    actions = _listed(narration)
    facts = {str(key): describe_value(value) for key, value in info.items() if _is_small(value)}
    material = as_data(
        {
            "goal": narration.goal,
            "actions": ", ".join(
                f"{n}" if f"{n}" == name else f"{n} = {name}" for n, name in actions.items()
            ),
            "last_action": (actions and actions.get(int(action))) or describe_value(action),
            "info": {key: text for key, text in facts.items() if len(text) <= _LONGEST_INFO},
            "state": state.splitlines(),
        }
    )
    if image is None:
        return [{"role": "system", "content": _INSTRUCTIONS}, {"role": "user", "content": material}]
    parts = [
        {"type": "image", "url": _as_url(image)},
        {"type": "text", "text": f"{_INSTRUCTIONS}\n{material}"},
    ]
    return [{"role": "user", "content": parts}]


def answer_schema(narration: Narration) -> dict[str, Any]:
    fields = {
        "score": {"type": "number", "enum": _SCORES},
        "next_action": {"type": "integer", "enum": list(_listed(narration)) or [NO_ADVICE]},
    }
    return {
        "type": "object",
        "properties": fields,
        "required": list(fields),
        "additionalProperties": False,
    }


def read_score(verdict: Mapping[str, Any]) -> float:
    return number_between(verdict.get("score"), -1, 1)


def read_advice(verdict: Mapping[str, Any], narration: Narration) -> int:
    """By its number or its name. Advice that is no action does not spoil the score."""
    advice = str(verdict.get("next_action")).removesuffix(".0")
    by_text = {name: n for n, name in narration.actions.items()} | {
        str(n): n for n in narration.actions
    }
    return by_text.get(advice, NO_ADVICE)


def _is_small(value: Any) -> bool:
    return not isinstance(value, np.ndarray) or value.size <= _LONGEST_INFO


def _listed(narration: Narration) -> dict[int, str]:
    return narration.actions if len(narration.actions) <= _MOST_LISTED_ACTIONS else {}


def _as_url(image: np.ndarray) -> str:
    from PIL import Image

    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
