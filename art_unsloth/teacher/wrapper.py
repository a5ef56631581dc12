"""The Gymnasium wrapper, and the question that it puts to the teacher after a step."""

import base64
import io
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from art_unsloth.errors import InputError, RunError, excerpt
from art_unsloth.games.description import GameDescription, describe_value, picture_of
from art_unsloth.rewards.judge import NoReplyError, as_data, object_schema
from art_unsloth.teacher.config import LLMRewardConfig
from art_unsloth.teacher.shared import Teacher, read_score
from art_unsloth.types import Message

Script = Callable[[Any, Any, dict[str, Any]], Mapping[str, Any]]
NO_ADVICE = -1
# These are listed because llama-server enforces a schema's enums, but not its bounds.
_SCORES = [-1, -0.75, -0.5, -0.25, 0, 0.25, 0.5, 0.75, 1]
_MOST_LISTED_ACTIONS = 256
_LONGEST_INFO = 60  # characters of one value
_INSTRUCTIONS = (
    "You coach an agent that plays a game. You get its goal, its last action and the state that "
    'followed. Answer with one JSON object, {"score": S, "next_action": N}. S rates how good the '
    "state is for the goal, from -1 (very bad) through 0 (neutral) to 1 (very good). N is the "
    f"number of the action that you would take next, or {NO_ADVICE} if none are listed."
)


class LLMRewardWrapper(
    gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs
):
    """Adds `alpha` times the teacher's score to the reward of every `call_every`-th step.

    `script(observation, action, info)` answers in place of a model, with the same two fields.
    """

    def __init__(
        self, env: gymnasium.Env[Any, Any], cfg: LLMRewardConfig, script: Script | None = None
    ) -> None:
        if not cfg.enabled:
            raise ValueError("cfg.enabled is False. Set it to True, or leave the wrapper out.")
        gymnasium.utils.RecordConstructorArgs.__init__(
            self, cfg=cfg, script=script, _disable_deepcopy=True
        )
        gymnasium.Wrapper.__init__(self, env)
        self.cfg, self._script, self._steps = cfg, script, 0
        self.counts: Counter[str] = Counter()  # "questions", and the "failures" among them
        self._description = GameDescription.of(env, cfg.goal, cfg.action_names, cfg.describe)
        self._schema = object_schema(
            score={"type": "number", "enum": _SCORES},
            next_action={
                "type": "integer",
                "enum": list(_listed(self._description)) or [NO_ADVICE],
            },
        )
        self._teacher = None if script else Teacher.join(cfg)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._steps = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        score, advice = 0.0, NO_ADVICE
        if self._steps % self.cfg.call_every == 0:
            verdict = self._ask(observation, action, info)
            self.counts.update(questions=1, failures=int(verdict is None))
            if verdict is not None:
                score, advice = read_score(verdict), read_advice(verdict, self._description)
        shaped = float(reward) + self.cfg.alpha * score
        added = {
            "llm_score": score,
            "llm_next_action": advice,
            "reward_env": float(reward),
            "reward_shaped": shaped,
        }
        return observation, shaped, terminated, truncated, {**info, **added}

    def close(self) -> None:
        teacher, self._teacher = self._teacher, None
        if teacher:
            teacher.leave()
        super().close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy joins the teacher by itself, with its first question."""
        return {**vars(self), "_teacher": None}

    def _ask(self, observation: Any, action: Any, info: dict[str, Any]) -> Mapping[str, Any] | None:
        if self._script:
            verdict = self._script(observation, action, info)
            try:
                read_score(verdict)
            except (NoReplyError, AttributeError):
                fix = 'Return {"score": S, "next_action": N}, with S from -1 to 1.'
                raise RunError(f"The teacher's script gave {excerpt(verdict)}.", fix) from None
            return verdict
        self._teacher = self._teacher or Teacher.join(self.cfg)  # if this is a copy, or was closed
        image = self._picture(observation) if self.cfg.backend == "qwen2_5_vl" else None
        state = str(self._description.describe(observation))
        if self.cfg.info_keys is not None:
            info = {key: info[key] for key in self.cfg.info_keys if key in info}
        messages = question(self._description, state, action, info, image)
        return self._teacher.ask(messages, self._schema, state, self.cfg.max_failures)

    def _picture(self, observation: Any) -> np.ndarray:
        if self.env.render_mode == "rgb_array":
            return np.asarray(self.env.render())
        if (picture := picture_of(observation, self.cfg.vlm_cell_px)) is None:
            fix = 'Make it with render_mode="rgb_array", or choose a teacher that reads text.'
            raise InputError("This environment's observation holds no grid or image to show.", fix)
        return picture


def question(
    description: GameDescription,
    state: str,
    action: Any,
    info: Mapping[str, Any],
    image: np.ndarray | None,
) -> list[Message]:
    """The parts that never change come first, so that a server can cache them."""
    actions = _listed(description)
    facts = {str(key): describe_value(value) for key, value in info.items() if _is_small(value)}
    material = as_data(
        {
            "goal": description.goal,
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


def read_advice(verdict: Mapping[str, Any], description: GameDescription) -> int:
    """Find the advised action by its number or name. Bad advice does not spoil the score."""
    advice = str(verdict.get("next_action")).removesuffix(".0")
    actions = description.actions
    by_text = {name: n for n, name in actions.items()} | {str(n): n for n in actions}
    return by_text.get(advice, NO_ADVICE)


def _is_small(value: Any) -> bool:
    return not isinstance(value, np.ndarray) or value.size <= _LONGEST_INFO


def _listed(description: GameDescription) -> dict[int, str]:
    return description.actions if len(description.actions) <= _MOST_LISTED_ACTIONS else {}


def _as_url(image: np.ndarray) -> str:
    from PIL import Image

    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
