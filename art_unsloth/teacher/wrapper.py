"""The wrapper that asks the teacher."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from art_unsloth.errors import InputError, RunError, excerpt
from art_unsloth.games.drawing import picture_of
from art_unsloth.games.narration import Narration
from art_unsloth.rewards.judges.replies import NoReplyError
from art_unsloth.teacher.config import LLMRewardConfig
from art_unsloth.teacher.question import NO_ADVICE, answer_schema, question, read_advice, read_score
from art_unsloth.teacher.teacher import Teacher

Script = Callable[[Any, Any, dict[str, Any]], Mapping[str, Any]]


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
        self._narration = Narration.of(env, cfg.goal, cfg.action_names, cfg.describe)
        self._schema = answer_schema(self._narration)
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
                score, advice = read_score(verdict), read_advice(verdict, self._narration)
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
        self._teacher = self._teacher or Teacher.join(self.cfg)  # it was closed, and is used again
        image = self._picture(observation) if self.cfg.backend == "qwen2_5_vl" else None
        state = str(self._narration.describe(observation))
        if self.cfg.info_keys is not None:
            info = {key: info[key] for key in self.cfg.info_keys if key in info}
        messages = question(self._narration, state, action, info, image)
        return self._teacher.ask(messages, self._schema, state, self.cfg.max_failures)

    def _picture(self, observation: Any) -> np.ndarray:
        if self.env.render_mode == "rgb_array":
            return np.asarray(self.env.render())
        if (picture := picture_of(observation, self.cfg.vlm_cell_px)) is None:
            fix = 'Make it with render_mode="rgb_array", or take a teacher that reads text.'
            raise InputError("This environment's observation holds no grid or image to show.", fix)
        return picture
