"""The reward lab: one task, a group of completions, and what a preset's rewards make of them."""

import json
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from art_unsloth.dashboard.services import child
from art_unsloth.dashboard.services.draft import Draft
from art_unsloth.dashboard.services.redaction import Mask
from art_unsloth.dashboard.services.rollouts import read_groups, step_range
from art_unsloth.dashboard.services.run_list import run_path
from art_unsloth.errors import InputError, excerpt
from art_unsloth.rewards.scoring import add_up, assign_advantages, is_dead
from art_unsloth.runs.step_log import Row
from art_unsloth.types import Reward, Rollout, Task

_TASKS_OFFERED = 50
_SAMPLING_SECONDS = 1800  # the weights may have to be downloaded
_AUDIT_FACTOR = 10  # it scores a few hundred replies
_MOST_SECONDS = 3600
_BLANK_TASK: Row = {"prompt": [], "answer": None, "info": {}, "seed": 0}


@dataclass(frozen=True)
class Ranking:
    places: list[tuple[int, Rollout]]  # best first, each with its number among the completions
    is_dead: bool


class Lab:
    """What is on the page is text. What the text leaves out is kept here until it is edited."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._mask = folder, Mask()
        self.busy = threading.Lock()
        self.preset: str | None = None
        self.tasks: list[Row] = []
        self.task = _BLANK_TASK
        self.completions: list[Row] = [{"completion": ""} for _ in range(4)]
        self.is_own_work = False  # whether the group is more than a suggestion
        self.scored: list[Row] = []
        self.weights: dict[str, float] = {}
        self._saved_weights: dict[str, float] = {}
        self._fixed: list[str] = []  # the environment's own rewards, which `rewards` cannot name
        self._tasks_from: Draft | None = None
        self._scored_with: Draft | None = None

    def __deepcopy__(self, _: object) -> "Lab":
        """Each page starts from a copy of a blank one, and a lock cannot be copied."""
        return Lab(self.folder)

    def open_preset(self, name: str) -> None:
        self.preset, self.tasks, self.scored = name, [], []
        self.weights, self._saved_weights, self._tasks_from = {}, {}, None
        draft = self._read_preset()
        self.tasks, _ = draft.first_tasks(_TASKS_OFFERED)
        self._tasks_from = draft

    @property
    def has_current_tasks(self) -> bool:
        return self._tasks_from is not None and not self._tasks_from.is_stale

    def pick_task(self, index: int) -> None:
        self.task, self.scored = self.tasks[index], []

    def load_group(self, rows: list[Row]) -> None:
        """Rows of rollouts.jsonl."""
        self.task = {key: rows[0].get(key, blank) for key, blank in _BLANK_TASK.items()}
        self.completions, self.scored, self.is_own_work = list(rows), [], True

    def task_texts(self) -> tuple[str, str, str]:
        """The question, the answer and the other columns."""
        answer = self.task["answer"]
        texts = (
            Task(self.task["prompt"]).question,
            "" if answer is None else _as_text(answer),
            _as_text(self._other_columns()),
        )
        question, answer, columns = map(self._mask.hide, texts)
        return question, answer, columns

    def edit_task(self, question: str, answer: str, columns: str) -> None:
        old_question, old_answer, _ = self.task_texts()
        task = {**self.task, "info": {**self.task["info"]}}
        if question != old_question:
            prompt = list(task["prompt"])
            asked = [i for i, message in enumerate(prompt) if message["role"] == "user"]
            last = asked[-1] if asked else len(prompt)
            prompt[last : last + 1] = [{"role": "user", "content": self._mask.reveal(question)}]
            task["prompt"] = prompt
        if answer != old_answer:
            answer = self._mask.reveal(answer)
            was_text = isinstance(task["answer"], str | None)
            task["answer"] = (answer or None) if was_text else _json_or(answer, answer or None)
        others = _json_or(self._mask.reveal(columns.strip() or "{}"), None)
        if not isinstance(others, dict):
            fix = 'Write them as {"name": "value"}, or leave the box empty.'
            raise InputError("The other columns are not a JSON object.", fix)
        own = {k: v for k, v in task["info"].items() if k in ("prompt", "answer")}
        task["info"] = others | {
            k: v if task[k] == self.task[k] else task[k] for k, v in own.items()
        }
        self.is_own_work |= task != self.task
        self.task = task

    def completion_texts(self) -> list[str]:
        return [self._mask.hide(_completion_text(row["completion"])) for row in self.completions]

    def edit_completions(self, texts: list[str]) -> None:
        for index, (text, old) in enumerate(zip(texts, self.completion_texts(), strict=False)):
            if text != old:
                self.completions[index] = {"completion": _as_completion(self._mask.reveal(text))}
                self.is_own_work = True

    def score(self, seconds: float | None) -> None:
        """Boxes that were left empty do not count. An empty reply from a model does."""
        self.scored = []
        filled = {n: row for n, row in enumerate(self.completions, 1) if row["completion"] != ""}
        if not filled:
            raise InputError("There is nothing to score.", "Type a completion, or load a group.")
        rows = list(filled.values())
        self._ask("score", _time_limit(seconds), list(filled), completions=rows)

    def sample(self) -> None:
        self._ask("sample", _SAMPLING_SECONDS, None)
        self.completions, self.is_own_work = list(self.scored), True

    def audit(self, seconds: float | None) -> dict[str, Any]:
        """Of the weights as they stand here. The report is what `audit --json` prints."""
        draft = self.with_weights() if self.has_moved_weights else self._read_preset()
        limit = _AUDIT_FACTOR * _time_limit(seconds)
        return child.call("audit", limit, settings=draft.usable_settings())

    def ranking(self) -> Ranking:
        """Under the present weights, with no reward called again."""
        group = []
        for row in self.scored:
            rollout = Rollout.of(Task(row["prompt"]), row["completion"])
            rollout.scores, rollout.reasons = row["scores"], row["reasons"]
            group.append(rollout)
        rewards = [
            Reward(name=name, weight=self.weights.get(name, 1.0), function=list)
            for name in group[0].scores
        ]
        add_up(group, rewards)
        assert self._scored_with and self._scored_with.config
        assign_advantages([group], self._scored_with.config.grpo.scale_rewards)
        places = zip((row["number"] for row in self.scored), group, strict=True)
        return Ranking(sorted(places, key=lambda place: -place[1].total), is_dead(group))

    @property
    def movable_weights(self) -> dict[str, float]:
        return {name: weight for name, weight in self.weights.items() if name not in self._fixed}

    @property
    def has_moved_weights(self) -> bool:
        return self.weights != self._saved_weights

    def with_weights(self) -> Draft:
        """The preset with the present weights, not yet saved."""
        draft = self._read_preset()
        if not (self._scored_with and self.weights):
            raise InputError("There are no weights yet.", "Score some completions first.")
        if draft.rewards() != self._scored_with.rewards():
            raise InputError("The preset's rewards changed after scoring.", "Score again.")
        draft.set_weights(self.movable_weights)
        return draft

    def adopt(self, saved: Draft) -> None:
        self.preset, self._saved_weights = saved.name, dict(self.weights)
        self._scored_with = self._tasks_from = saved

    def _ask(self, errand: str, seconds: float, numbers: list[int] | None, **more: Any) -> None:
        draft = self._read_preset()
        reply = child.call(
            errand, seconds, settings=draft.usable_settings(), task=self.task, **more
        )
        counted = numbers or range(1, len(reply["rows"]) + 1)
        self.scored = [{**row, "number": n} for n, row in zip(counted, reply["rows"], strict=True)]
        if reply["weights"] != self._saved_weights:  # otherwise those that were moved stay moved
            self.weights, self._saved_weights = reply["weights"], dict(reply["weights"])
        self._scored_with, self._fixed = draft, reply["fixed"]

    def _read_preset(self) -> Draft:
        if self.preset is None:
            raise InputError("No preset is chosen.", "Choose the one whose rewards to try.")
        return Draft(self.folder, self.preset)

    def _other_columns(self) -> Row:
        return {k: v for k, v in self.task["info"].items() if k not in ("prompt", "answer")}


def past_group(runs: Path, run: str | None, step: str, number: int) -> list[Row]:
    """An empty `step` is the last one. Groups count from 1."""
    if not run:
        raise InputError("No run is chosen.", "Start one in the Runs tab, or type completions.")
    folder = run_path(runs, run)
    if not (steps := step_range(folder)):
        raise InputError(f"{run} has no rollouts.", "Wait for its first step, or choose another.")
    step = step or str(steps[1])
    groups = read_groups(folder, int(step)) if step.isdecimal() and len(step) < 12 else []
    if not groups:
        fix = f"Give a step from {steps[0]} to {steps[1]}."
        raise InputError(f"{run} has no rollouts at step {excerpt(step)}.", fix)
    if not 1 <= number <= len(groups):
        fix = f"Give a number from 1 to {len(groups)}."
        raise InputError(f"Step {step} has no group {number}.", fix)
    return groups[number - 1]


def _time_limit(seconds: float | None) -> float:
    if seconds is None or not 0 < seconds <= _MOST_SECONDS:
        fix = f"Give a number of seconds above 0, and at most {_MOST_SECONDS}."
        raise InputError("The time limit cannot be used.", fix)
    return seconds


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _json_or(text: str, fallback: Any) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return fallback


def _completion_text(completion: str | list[Row]) -> str:
    """An episode of several turns, or with tool calls, is edited as its messages."""
    if isinstance(completion, str):
        return completion
    if len(completion) == 1 and not completion[0].get("tool_calls"):
        return completion[0]["content"]
    return json.dumps(completion, ensure_ascii=False, indent=1)


def _as_completion(text: str) -> str | list[Row]:
    parsed = _json_or(text, None)
    is_list = isinstance(parsed, list) and parsed
    return parsed if is_list and all(isinstance(m, dict) and "role" in m for m in parsed) else text
