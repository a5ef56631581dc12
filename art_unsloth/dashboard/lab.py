"""The reward lab: one task, a group of completions, and what the rewards make of them."""

import json
import math
from contextlib import suppress
from functools import cached_property
from typing import Any

from art_unsloth.config.loading import Settings
from art_unsloth.dashboard import jobs, launch, results, runs
from art_unsloth.dashboard.html import KeyMask, as_text
from art_unsloth.dashboard.page import Page
from art_unsloth.dashboard.presets import Draft
from art_unsloth.dashboard.results import BackgroundJob, Result
from art_unsloth.errors import InputError
from art_unsloth.rewards.scoring import add_up, assign_advantages
from art_unsloth.runs.files import Row
from art_unsloth.types import Reward, Rollout, Task

OF_RUN = "run/"  # before the name of a run whose own settings the lab uses
# In the page's state: the boxes that were typed in, and where the others get their text.
TYPED_TASK, TYPED_COMPLETIONS = "lab/task/", "lab/completion/"
GROUP, SAMPLED = "lab/group", "lab/sampled"  # the place of a run's group, and the id of a result
OWNER = "lab/owner"  # the preset or the run that the typed task and the group belong to

_SAMPLING_SECONDS = 1800  # the weights may have to be downloaded
_AUDIT_FACTOR = 10  # the audit scores a few hundred replies
_MOST_SECONDS = 3600
_BLANK_TASK: Row = {"prompt": [], "answer": None, "info": {}, "seed": 0}
_IN_BOXES = ("prompt", "answer")


def loading(run: str, step: int, group: int) -> dict[str, str | None]:
    """The changes that open a run's group in the lab, with the run's own rewards."""
    cleared = dict.fromkeys((TYPED_TASK, TYPED_COMPLETIONS, SAMPLED, "result/lab", "task"))
    source = dict.fromkeys(("lab", OWNER), OF_RUN + run)
    return {**cleared, **source, GROUP: json.dumps([run, step, group]), "tab": "lab"}


class Lab:
    """It is made anew for each request, so it never holds on to an earlier task or preset."""

    def __init__(self, page: Page, source: str) -> None:
        self.page, self.source = page, source
        self.tasks: list[Row] = []  # those of the settings, once they are read
        self.draft = self._read_draft()
        self.settings: Settings = self.draft.usable_settings()
        self.of_run = self._group_of_run()
        sampled = results.read(page.get(SAMPLED), None)
        self.loaded: list[Row] = sampled.value["rows"] if sampled and sampled.value else self.of_run

    @cached_property
    def picked_task(self) -> Row:
        """As it was before anything was typed."""
        if self.of_run:
            task = {key: self.of_run[0].get(key, blank) for key, blank in _BLANK_TASK.items()}
            # A rollout's row does not repeat the labels of its file.
            known = (each.get("labels", []) for each in self.tasks)
            return task | {"labels": next((x for x in known if str(task["answer"]) in x), [])}
        index = int(self.page.get("task")) if self.page.get("task").isdecimal() else 0
        if self.tasks:
            return self.tasks[min(index, len(self.tasks) - 1)]
        system = self.settings["data"]["system_prompt"]
        return _BLANK_TASK | {"prompt": [{"role": "system", "content": system}] * bool(system)}

    @cached_property
    def mask(self) -> KeyMask:
        return KeyMask(f"{self.picked_task} {self.loaded}")

    def task_texts(self) -> dict[str, str]:
        task = self.picked_task
        texts = {
            "prompt": Task(task["prompt"]).question,
            "answer": "" if task["answer"] is None else task["answer"],
            "columns": {k: v for k, v in task["info"].items() if k not in _IN_BOXES},
        }
        return {name: self.mask.hide(as_text(value)) for name, value in texts.items()}

    def typed(self) -> dict[str, str]:
        """The task's boxes that differ from the picked task."""
        old, boxes = self.task_texts(), self.page.under(TYPED_TASK)
        return {k: self.mask.reveal(v) for k, v in boxes.items() if v != old.get(k, v)}

    def task(self) -> Row:
        task, typed = {**self.picked_task}, self.typed()
        if "prompt" in typed:
            prompt = task["prompt"] = list(task["prompt"])
            asked = [i for i, message in enumerate(prompt) if message["role"] == "user"]
            last = asked[-1] if asked else len(prompt)
            prompt[last : last + 1] = [{"role": "user", "content": typed["prompt"]}]
        if "answer" in typed:
            answer, was_text = typed["answer"] or None, isinstance(task["answer"], str | None)
            task["answer"] = answer if was_text else _json_or(typed["answer"], answer)
        others = task["info"]
        if "columns" in typed and not isinstance(
            others := _json_or(typed["columns"].strip() or "{}", None), dict
        ):
            fix = 'Write them as {"name": "value"}, or leave the box empty.'
            raise InputError("The other columns are not a JSON object.", fix)
        own = {k: task[k] if k in typed else v for k, v in task["info"].items() if k in _IN_BOXES}
        return task | {"info": others | own}

    def task_to_play(self) -> Row:
        """A run's row holds the opening that an environment made, which it now makes again."""
        if not (self.of_run and self.tasks) or Task(**self.tasks[0]).question:
            return self.task()
        if "seed" not in self.of_run[0]:
            cause = "This run did not record its episodes' seeds, so they cannot be played again."
            raise InputError(cause, "Pick one of its sample tasks.")
        return self.task() | {"prompt": self.tasks[0]["prompt"]}

    def completion_texts(self) -> list[str]:
        """What each box shows until it is typed in."""
        texts = [self.mask.hide(_completion_text(row["completion"])) for row in self.loaded]
        count = max([len(texts) or 4, *map(int, self.page.under(TYPED_COMPLETIONS))])
        return texts + [""] * (count - len(texts))

    def completions(self) -> dict[int, Row]:
        """By their boxes' numbers. An empty box does not count, but a model's empty reply does."""
        rows, typed = dict(enumerate(self.loaded, 1)), self.page.under(TYPED_COMPLETIONS)
        for number, old in enumerate(self.completion_texts(), 1):
            if (text := typed.get(str(number), old)) != old:
                rows[number] = {"completion": _as_completion(self.mask.reveal(text))}
        return {number: rows[number] for number in sorted(rows) if rows[number]["completion"] != ""}

    def job(self, kind: str) -> BackgroundJob:
        """`kind` is score, play, sample or audit."""
        if kind == "sample":
            gpu = launch.gpu_for(self.settings["model"]["device"])
            return BackgroundJob(
                jobs.sample, _SAMPLING_SECONDS, self.settings, (self.task_to_play(),), gpu
            )
        if kind == "audit":
            draft = (
                self.with_weights() if self.shows_weights and self.moved_weights() else self.draft
            )
            return BackgroundJob(
                jobs.audit, _AUDIT_FACTOR * self._time_limit(), draft.usable_settings()
            )
        if not (completions := list(self.completions().values())):
            raise InputError("There is nothing to score.", "Type a completion, or load a group.")
        if kind == "score":
            return BackgroundJob(
                jobs.score, self._time_limit(), self.settings, (self.task(), completions)
            )
        seconds = _AUDIT_FACTOR * self._time_limit()
        return BackgroundJob(jobs.play, seconds, self.settings, (self.task_to_play(), completions))

    def result(self, name: str, kind: str) -> Result | None:
        job = None
        with suppress(InputError):
            job = self.job(kind)
        return self.page.result(name, job)

    @cached_property
    def scored(self) -> Result | None:
        """The last group that was scored, played or sampled."""
        kind = self.page.get("lab/kind", "score")
        is_edited = kind == "sample" and [*self.completions().values()] != self.loaded
        return self.page.result("lab", None) if is_edited else self.result("lab", kind)

    @property
    def weights_prefix(self) -> str:
        """Weights were moved for one list of rewards, and mean nothing for another."""
        return f"lab/weight/{results.digest([self.source, self.draft.rewards()])}/"

    @property
    def shows_weights(self) -> bool:
        is_same = self.page.get("lab/scored-with") == self.weights_prefix
        return bool(self.scored and self.scored.value and is_same)

    def moved_weights(self) -> dict[str, float]:
        moved: dict[str, float] = {}
        for name, typed in self.page.under(self.weights_prefix).items():
            with suppress(ValueError):
                moved |= {name: float(typed)} if math.isfinite(float(typed)) else {}
        return moved

    def with_weights(self) -> Draft:
        """The preset with the present weights, not yet saved."""
        if not ((scored := self.scored) and self.shows_weights):
            raise InputError("These rewards have not scored anything yet.", "Score again.")
        weights, draft = scored.value["weights"] | self.moved_weights(), self._read_draft()
        draft.set_weights({k: v for k, v in weights.items() if k not in scored.value["fixed"]})
        return draft

    def ranking(self, scored: Row) -> list[tuple[int, Rollout]]:
        """Each row's place and rollout, best first by the present weights. It calls no reward."""
        group, weights = [], scored["weights"] | self.moved_weights()
        for row in scored["rows"]:
            rollout = Rollout.of(Task(row["prompt"]), row["completion"])
            rollout.scores, rollout.reasons = row["scores"], row["reasons"]
            rollout.error = row.get("error")
            group.append(rollout)
        names = dict.fromkeys(name for rollout in group for name in rollout.scores)
        add_up(group, [Reward(name=x, weight=weights.get(x, 1.0), function=list) for x in names])
        assign_advantages([group], self.settings["grpo"]["scale_rewards"])
        return sorted(enumerate(group), key=lambda place: -place[1].total)

    def _read_draft(self) -> Draft:
        if self.source.startswith(OF_RUN):
            run = runs.run_path(self.page.runs, self.source.removeprefix(OF_RUN))
            return Draft.of_run(self.page.presets, run)
        return Draft(self.page.presets, self.source)

    def _group_of_run(self) -> list[Row]:
        with suppress(InputError, IndexError):  # the run was removed, or resumed from before it
            if place := self.page.get(GROUP):
                run, step, number = json.loads(place)
                return runs.read_groups(runs.run_path(self.page.runs, run), step)[number]
        return []

    def _time_limit(self) -> int:
        if (
            seconds := self.page.number("lab/seconds", "a number of seconds") or 30
        ) > _MOST_SECONDS:
            raise InputError(
                "The time limit is too long.", f"Give at most {_MOST_SECONDS} seconds."
            )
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
