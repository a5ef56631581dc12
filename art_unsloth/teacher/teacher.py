"""A model's opinions, shared by the wrappers of one process."""

import json
import math
import os
import threading
import warnings
import weakref
from typing import Any

from art_unsloth.errors import RunError
from art_unsloth.rewards.judges.judge import Judge
from art_unsloth.rewards.judges.replies import Chat, NoReplyError
from art_unsloth.teacher.config import LLMRewardConfig
from art_unsloth.teacher.models import model_fields, open_model
from art_unsloth.teacher.question import read_score
from art_unsloth.threads import settle
from art_unsloth.types import Message

_STATES_TO_WARN = 20
_ANSWERS_IN_A_SMALL_GAME = 50  # which may not have that many states
_teachers: "weakref.WeakValueDictionary[str, Teacher]" = weakref.WeakValueDictionary()
_sharing = threading.Lock()


class Teacher:
    def __init__(self, model: Chat) -> None:
        self.judge, self._users, self._pid = Judge(model), 0, os.getpid()
        self._answers = self._failures = 0
        self._states, self._scores = set[str](), set[float]()
        weakref.finalize(self, _close, model, self._pid)  # also at exit

    @classmethod
    def join(cls, cfg: LLMRewardConfig) -> "Teacher":
        """Call `leave` once for each time."""
        fields = model_fields(cfg)
        key = json.dumps([os.getpid(), fields], default=float)
        with _sharing:
            teacher = _teachers[key] = _teachers.get(key) or cls(open_model(fields))
            teacher._users += 1
        return teacher

    def leave(self) -> None:
        with _sharing:
            self._users -= 1
            if not self._users:
                _close(self.judge, self._pid)

    def ask(
        self, messages: list[Message], schema: dict[str, Any], state: str, patience: int
    ) -> dict[str, Any] | None:
        """None for an unusable reply. `patience` of them in a row raise."""
        try:
            verdict = settle(self.judge.ask(messages, schema, _checked))
        except NoReplyError as error:
            self._failures += 1
            if 0 < patience <= self._failures:
                cause = f"The teacher failed {self._failures} times in a row: {error}"
                fix = "Check the model, its address and n_ctx. max_failures=0 never stops."
                raise RunError(cause, fix) from None
            return None
        self._failures = 0  # also by an answer from the cache, which the judge does not count
        if len(self._scores) < 2:
            self._warn_if_constant(state, read_score(verdict))
        return verdict

    def _warn_if_constant(self, state: str, score: float) -> None:
        self._answers += 1
        self._states.add(state)
        self._scores.add(score)
        least = 2 if self._answers >= _ANSWERS_IN_A_SMALL_GAME else _STATES_TO_WARN
        if len(self._scores) == 1 and len(self._states) >= least:
            self._scores.add(math.nan)  # once is enough
            warnings.warn(
                f"The teacher gave {len(self._states)} different states the same score, "
                f"{score:g}. That teaches nothing about them, and only pays for longer or shorter "
                "episodes. Try a larger model, or a clearer goal or description.",
                stacklevel=5,
            )


def _checked(verdict: dict[str, Any]) -> dict[str, Any]:
    read_score(verdict)
    return verdict


def _close(model: Chat | Judge, owner: int) -> None:
    if os.getpid() == owner:  # a forked copy must not end its parent's connection
        model.close()
