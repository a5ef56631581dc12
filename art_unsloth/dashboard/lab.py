"""The reward lab: one task, a group of completions, and what a preset's rewards make of them."""

import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from art_unsloth.dashboard import jobs
from art_unsloth.dashboard.html import KeyMask, as_text
from art_unsloth.dashboard.presets import TASK_SECONDS, Draft
from art_unsloth.errors import InputError
from art_unsloth.rewards.scoring import add_up, assign_advantages
from art_unsloth.runs.files import Row
from art_unsloth.types import Reward, Rollout, Task

_TASKS_OFFERED = 50
_SAMPLING_SECONDS = 1800  # the weights may have to be downloaded
_AUDIT_FACTOR = 10  # the audit scores a few hundred replies
_MOST_SECONDS = 3600
_BLANK_TASK: Row = {"prompt": [], "answer": None, "info": {}, "seed": 0}


class Lab:
    """One page's lab. It keeps what the text boxes leave out of a row, until they are edited."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._mask = folder, KeyMask()
        self.busy = threading.Lock()
        self.preset: str | None = None
        self.tasks: list[Row] = []
        self.task = _BLANK_TASK
        self.completions: list[Row] = [{"completion": ""} for _ in range(4)]
        self.is_own_work = False  # once the user has typed or loaded something, it is kept
        self.scored: list[Row] = []
        self._numbers: list[int] = []  # of the boxes that the scored rows came from
        self.weights: dict[str, float] = {}
        self._saved_weights: dict[str, float] = {}
        self._fixed: list[str] = []  # the environment's own rewards, which `rewards` cannot name
        self._tasks_from: Draft | None = None
        self._scored_with: Draft | None = None

    def __deepcopy__(self, _: object) -> "Lab":
        """Gradio gives each page a copy of a blank lab, and a lock cannot be copied."""
        return Lab(self.folder)

    def open_preset(self, name: str) -> None:
        self.preset, self.tasks, self.scored = name, [], []
        self.weights, self._saved_weights, self._tasks_from = {}, {}, None
        draft = self._read_preset()
        settings = draft.usable_settings()
        self.tasks, _ = jobs.call(jobs.first_tasks, TASK_SECONDS, settings, _TASKS_OFFERED)
        self._tasks_from = draft

    @property
    def has_current_tasks(self) -> bool:
        return self._tasks_from is not None and not self._tasks_from.is_stale

    def pick_task(self, index: int) -> None:
        self.task, self.scored = self.tasks[index], []

    def load_group(self, rows: list[Row]) -> None:
        """The rows are those of rollouts.jsonl."""
        self.task = {key: rows[0].get(key, blank) for key, blank in _BLANK_TASK.items()}
        self.completions, self.scored, self.is_own_work = list(rows), [], True

    def task_texts(self) -> list[str]:
        """The question, the answer and the other columns."""
        question, answer = Task(self.task["prompt"]).question, self.task["answer"]
        others = {k: v for k, v in self.task["info"].items() if k not in ("prompt", "answer")}
        values = (question, "" if answer is None else answer, others)
        return [self._mask.hide(as_text(value)) for value in values]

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
        self._score_with(jobs.score, _time_limit(seconds), list(filled.values()))
        self._numbers = list(filled)

    def sample(self) -> None:
        self._score_with(jobs.sample, _SAMPLING_SECONDS)
        self._numbers = list(range(1, len(self.scored) + 1))
        self.completions, self.is_own_work = list(self.scored), True

    def audit(self, seconds: float | None) -> dict[str, Any]:
        """Uses the weights as they stand here, and returns what `audit --json` prints."""
        draft = self.with_weights() if self.has_moved_weights else self._read_preset()
        return jobs.call(jobs.audit, _AUDIT_FACTOR * _time_limit(seconds), draft.usable_settings())

    def ranking(self) -> list[tuple[int, Rollout]]:
        """Each box's number and rollout, best first by the present weights. It calls no reward."""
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
        return sorted(zip(self._numbers, group, strict=True), key=lambda place: -place[1].total)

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

    def _score_with(self, job: Callable[..., Any], seconds: float, *arguments: Any) -> None:
        draft = self._read_preset()
        reply = jobs.call(job, seconds, draft.usable_settings(), self.task, *arguments)
        if reply["weights"] != self._saved_weights:  # otherwise, sliders stay where they were moved
            self.weights, self._saved_weights = reply["weights"], dict(reply["weights"])
        self.scored, self._scored_with, self._fixed = reply["rows"], draft, reply["fixed"]

    def _read_preset(self) -> Draft:
        if self.preset is None:
            raise InputError("No preset is chosen.", "Choose the preset whose rewards to try.")
        return Draft(self.folder, self.preset)


def _time_limit(seconds: float | None) -> float:
    if seconds is None or not 0 < seconds <= _MOST_SECONDS:
        fix = f"Give a number of seconds above 0, and at most {_MOST_SECONDS}."
        raise InputError("The time limit cannot be used.", fix)
    return seconds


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
