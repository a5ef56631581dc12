"""Any Gymnasium environment with discrete actions, as a conversation."""

import dataclasses
import functools
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import gymnasium
from pydantic import JsonValue, ValidationError

from art_unsloth.config.section import Float, Section
from art_unsloth.envs.live import EnvSpec
from art_unsloth.errors import InputError, suggest
from art_unsloth.games.description import GameDescription
from art_unsloth.teacher import LLMRewardConfig, LLMRewardWrapper
from art_unsloth.teacher.shared import Teacher
from art_unsloth.thinking import after_thinking
from art_unsloth.types import Env, Message, Reward, Rollout, Step, Task
from art_unsloth.user_code import describe_failure, load_object, split_reference

_DEFAULT_TURNS = 16


class GymOptions(Section):
    id: str  # as registered, or file.py:Name
    kwargs: dict[str, JsonValue] = {}  # noqa: RUF012
    goal: str | None = None
    action_names: list[str] | None = None
    describe: str | None = None  # file.py:function
    invalid_penalty: Float = 0.0
    teacher: dict[str, Any] | None = None


class Game(Env):
    def __init__(self, options: GymOptions, teacher: LLMRewardConfig | None) -> None:
        self.game = _make(options)
        self._description = GameDescription.of(self.game, *_words(options))
        if not self._description.actions:
            cause = f"The actions of {options.id} are {self.game.action_space}, not Discrete."
            raise InputError(cause, "Wrap it in DiscretizeAction, or choose another game.")
        self._has_teacher = teacher is not None
        if teacher:
            self.game = LLMRewardWrapper(self.game, teacher)
        *others, last = names = self._description.actions.values()
        # Small models obey "one word" three times as often as "one action".
        form = "one word" if all(map(str.isalpha, names)) else "only one of these"
        self._request = f"Answer with {form}: {', '.join(others)}{' or ' * bool(others)}{last}."
        self.invalid_actions, self.shaping = 0, 0.0

    def reset(self, task: Task) -> list[Message]:
        observation, _ = self.game.reset(seed=task.seed)
        state = self._description.describe(observation)
        opening = f"{self._description.goal}\n{state}\n{self._request}"
        if task.prompt and task.prompt[-1]["role"] == "user":
            return [*task.prompt[:-1], {"role": "user", "content": f"{task.question}\n\n{opening}"}]
        return [*task.prompt, {"role": "user", "content": opening}]

    def step(self, reply: Message) -> Step:
        action = read_action(reply["content"], self._description.actions)
        if action is None:
            self.invalid_actions += 1
            return Step(self._request)
        observation, reward, terminated, truncated, info = self.game.step(action)
        own = info["reward_env"] if self._has_teacher else float(reward)
        self.shaping += float(reward) - own
        return Step(
            str(self._description.describe(observation)), own, bool(terminated or truncated)
        )

    def close(self) -> None:
        self.game.close()


def read_action(reply: str, actions: dict[int, str]) -> int | None:
    """The action that the reply gives by name or else by number. None unless it is just one."""
    answer = after_thinking(reply).rpartition("<answer>")[2].partition("</answer>")[0]
    *before, answer = re.split(r"\b(?:action|answer)\W*:[\s*]*", answer.casefold())
    answer = answer.partition("\n")[0] if before else answer
    for words in (
        {name.casefold(): n for n, name in actions.items()},
        {str(n): n for n in actions},
    ):
        either = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
        found = re.findall(rf"(?<![\w-])(?<!\d\.)(?:{either})(?!\w|\.\d)", answer)
        if named := {words[word] for word in found}:
            return named.pop() if len(named) == 1 else None
    return None


def gym_spec(written: dict[str, Any]) -> EnvSpec:
    """Shaping and penalties are rewards of their own, so that `env` stays the true return."""
    options = _validated(written)
    teacher = _teacher_config(options)
    weight = 0 - options.invalid_penalty  # a bare minus would make it -0.0
    rewards = [_from_game("invalid_actions", lambda game: game.invalid_actions, weight)]
    if teacher:  # join it for the whole run, or its model would be loaded again in each step
        shaping = _from_game("teacher", lambda game: game.shaping, 1.0)
        held = SimpleNamespace(close=functools.cache(Teacher.join(teacher).leave))
        rewards.append(dataclasses.replace(shaping, model=held))
    make = functools.partial(Game, options, teacher)
    make().close()
    return EnvSpec("gym", make, _DEFAULT_TURNS, is_users=True, has_return=True, rewards=rewards)


def make_game(written: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    return _make(_validated(written))


def _from_game(name: str, measure: Callable[[Game], float], weight: float) -> Reward:
    def score(group: list[Rollout]) -> list[float | None]:
        return [measure(each.env) if isinstance(each.env, Game) else None for each in group]

    return Reward(name, score, weight, is_built_in=True)


def _validated(written: dict[str, Any]) -> GymOptions:
    try:
        return GymOptions(**written)
    except ValidationError as error:
        detail = error.errors()[0]
        name = str(detail["loc"][0])
        fixes = {
            "extra_forbidden": suggest(name, GymOptions.model_fields),
            "missing": "Name the game, as in {id: FrozenLake-v1}.",
        }
        fix = fixes.get(detail["type"], "Change it.")
        raise InputError(f"{detail['msg']}.", fix, f"env.options.{name}") from None


def _teacher_config(options: GymOptions) -> LLMRewardConfig | None:
    if options.teacher is None:
        return None
    words = dict(zip(("goal", "action_names", "describe"), _words(options), strict=True))
    try:
        teacher = LLMRewardConfig(**{"enabled": True, **words, **options.teacher})
    except (TypeError, ValueError) as error:
        fix = "Its keys are the fields of LLMRewardConfig."
        raise InputError(str(error), fix, "env.options.teacher") from None
    return teacher if teacher.enabled else None


def _words(options: GymOptions) -> tuple[Any, Any, Any]:
    reference = split_reference(options.describe or "")
    if options.describe and not reference:
        fix = "Write it as file.py:name."
        raise InputError(
            "This is not the name of a function in a file.", fix, "env.options.describe"
        )
    return options.goal, options.action_names, load_object(*reference) if reference else None


def _make(options: GymOptions) -> gymnasium.Env[Any, Any]:
    kwargs: dict[str, Any] = options.kwargs
    try:
        if reference := split_reference(options.id):
            return load_object(*reference)(**kwargs)
        game = gymnasium.make(options.id, **kwargs)
        # A state's number says nothing to a language model, and the game's own drawing may.
        is_numbered = isinstance(game.observation_space, gymnasium.spaces.Discrete)
        if is_numbered and "ansi" in game.metadata.get("render_modes", ()):
            game.close()
            return gymnasium.make(options.id, **{"render_mode": "ansi", **kwargs})
        return game
    except InputError:
        raise
    except Exception as error:
        cause = f"The game {options.id!r} cannot be made: {describe_failure(error)}"
        raise InputError(cause, "Correct id and kwargs.", "env.options") from error
