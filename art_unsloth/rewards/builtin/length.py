"""The `length` reward."""

import math
from collections.abc import Callable
from typing import Literal

from pydantic import PositiveInt

from art_unsloth.errors import InputError
from art_unsloth.types import Rollout, Score

_DEFAULT_LIMIT = 128
CHARACTERS_A_TOKEN = 4


def length(
    *,
    limit: PositiveInt | None = None,
    target: PositiveInt | None = None,
    unit: Literal["tokens", "words", "characters"] = "tokens",
) -> Callable[[Rollout], Score]:
    """1 up to `limit` or at `target`, falling to 0 at twice that. An empty reply gets 0."""
    if limit and target:
        raise InputError("length takes a limit or a target, not both.", "Keep one.")
    mark = target or limit or _DEFAULT_LIMIT

    def score(rollout: Rollout) -> Score:
        text = "".join(m["content"] for m in rollout.completion if m["role"] == "assistant")
        if not (text.strip() or rollout.tool_calls):
            return Score(0, "the reply is empty")
        about, count = "", len(text.split()) if unit == "words" else len(text)
        if unit == "tokens":  # written text has none, so `score` and `audit` estimate them
            about = "" if rollout.loss_mask else "about "
            count = sum(rollout.loss_mask) or math.ceil(count / CHARACTERS_A_TOKEN)
        miss = abs(count - mark) if target else max(0, count - mark)
        goal = "target" if target else "limit"
        return Score(max(0, 1 - miss / mark), f"{about}{count} {unit}, for a {goal} of {mark}")

    return score
