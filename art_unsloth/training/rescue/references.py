"""What a task's own row can teach: a whole reply to imitate, or the start of its solution."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal

from text_to_num import alpha2digit

from art_unsloth.columns import name_key
from art_unsloth.data.answers import options_in
from art_unsloth.errors import InputError
from art_unsloth.rewards.answers.extraction import final_answer
from art_unsloth.rewards.answers.numbers import lone_number, numerals, with_plain_numerals
from art_unsloth.rewards.answers.prose import plain
from art_unsloth.rewards.forms import (
    AnswerFormat,
    asked_forms,
    asks_for_working,
    reference_answer,
    references_of,
    short_answer,
)
from art_unsloth.rewards.scoring import score_groups
from art_unsloth.types import Reward, Rollout, Task

# "answers" come from a small set too, but a model may have to reason its way to one.
ReferenceKind = Literal["labels", "fields", "answers", "worked solutions"]

_SOLUTION_COLUMNS = ("solution", "rationale", "reasoning", "explanation", "response", "completion")
_CALCULATOR_NOTE = re.compile(r"<<[^<>]*>>")  # as in GSM8K
_MARKUP = re.compile(r"\\[dt]?frac|\\left|\\right|[\W_]")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n+")
_LEAST_WORDS = 5  # of working
_LOOKED_AT, _TRIED, _MOST_ANSWERS = 100, 8, 10


def reference_kind(tasks: Sequence[Task]) -> ReferenceKind | None:
    """What most of the tasks hold, if that is enough to write a whole reply from."""
    sample = tasks[:: len(tasks) // _LOOKED_AT + 1]
    answered = [task for task in sample if _answer(task)]
    direct = [task for task in answered if not asks_for_working(task)]
    distinct = len(set(map(_answer, answered)))
    do_recur = 1 < distinct <= min(_MOST_ANSWERS, len(answered) / 3)
    holding: dict[ReferenceKind, int] = {
        "worked solutions": sum(bool(working_of(task)) for task in answered),
        "fields": sum(isinstance(task.answer, Mapping) for task in direct),
        "labels": sum(bool(task.labels) for task in direct),
        "answers": sum(bool(do_recur or x.labels or options_in(x.question)) for x in answered),
    }
    return next((kind for kind, count in holding.items() if 2 * count > len(sample)), None)


def working_of(task: Task) -> str:
    """The steps of its worked solution, without a last line that only states the answer."""
    if (task.labels or isinstance(task.answer, Mapping)) and not asks_for_working(task):
        return ""  # a ticket's `response` column does not explain its label
    written = [task.answer] if isinstance(task.answer, str) else []
    written = [text for text in written if final_answer(text).marked]
    written += [cell for name, cell in task.info.items() if name_key(name) in _SOLUTION_COLUMNS]
    for text in written if _answer(task) else ():
        *lines, last = _CALCULATOR_NOTE.sub("", str(text or "")).strip().split("\n")
        is_only_the_answer = final_answer(last).marked and len(last.split()) < _LEAST_WORDS
        working = "\n".join(lines if is_only_the_answer else [*lines, last]).strip()
        if len(working.split()) >= _LEAST_WORDS and working != _answer(task):
            return working
    return ""


def _answer(task: Task) -> str | None:
    answer = reference_answer(task)
    if answer and isinstance(task.answer, Mapping):  # so that "é" is not taught as an escape
        return json.dumps(dict(task.answer), ensure_ascii=False, default=str)
    return answer


def reply_of(task: Task, form: AnswerFormat) -> str | None:
    """As a model should write it."""
    answer = _answer(task)
    return None if answer is None else form.write(working_of(task), answer)


def paid_form(tasks: Sequence[Task], rewards: Sequence[Reward], metric: str) -> AnswerFormat | None:
    """The best paid of the forms that the prompts ask for.

    It is None if the rewards do not prefer the references to nonsense, as those then teach nothing.
    """
    answered = [task for task in tasks[:: len(tasks) // _LOOKED_AT + 1] if _answer(task)][:_TRIED]
    if not answered:
        return None
    # A question's own words may look like a form, so the system message comes first.
    system = [message for message in answered[0].prompt if message["role"] == "system"]
    is_json = isinstance(answered[0].answer, Mapping)
    forms = [*asked_forms(Task(system), is_json)[:3], *asked_forms(answered[0], is_json)[:3]]
    groups = [
        [Rollout.of(task, text or "") for text in ("?", *(reply_of(task, x) for x in forms))]
        for task in answered
    ]
    groups = [group for group in groups if _try_to_score(group, rewards)]
    best = max(range(len(forms)), key=lambda n: sum(group[n + 1].total for group in groups))
    wins = [_score(group[best + 1], metric) > _score(group[0], metric) for group in groups]
    return forms[best] if 2 * sum(wins) > len(wins) else None


def _try_to_score(group: list[Rollout], rewards: Sequence[Reward]) -> bool:
    """A reward may need a played episode, or fail just this once."""
    with suppress(InputError):
        score_groups([group], rewards)
        return True
    return False


def _score(rollout: Rollout, metric: str) -> float:
    return rollout.scores.get(metric, rollout.total) or 0


def hint_words(task: Task) -> list[str]:
    """The words of its solution, each with the space after it, up to the final answer."""
    answers = [plain(short_answer(each)) for each in references_of(task)]
    options, working = options_in(task.question), working_of(task)
    answers += [plain(options[each]) for each in answers if each in options]
    if not all(map(lone_number, answers)):
        # An expression or a phrase can be written in many ways, most often in the last sentence.
        working = working[: max((end.end() for end in _SENTENCE_END.finditer(working)), default=0)]
    words, reach = re.findall(r"\S+\s*", working), max(map(len, answers), default=0) + 2
    for count in range(1, len(words) + 1):
        end = plain("".join(words[max(0, count - reach) : count]))
        is_announced = final_answer(end).marked or re.search(r"\\boxed|\banswer\b", end, re.I)
        if is_announced or any(_gives_away(end, answer) for answer in answers):
            return words[: count - 1]
    return words


def _gives_away(text: str, answer: str) -> bool:
    if (number := lone_number(answer.rpartition("=")[2].strip())) and number.value is not None:
        wanted = {abs(number.value), abs(number.value) / (100 if number.percent else 1)}
        for each in numerals(with_plain_numerals(alpha2digit(text, "en", threshold=0))):
            value = None if each.value is None else abs(each.value)
            if value in wanted or (value and each.percent and value / 100 in wanted):
                return True
        return False
    if len(bare := _MARKUP.sub("", answer).casefold()) > 2:
        return bare in _MARKUP.sub("", text).casefold()
    return bool(re.search(rf"(?<!\w){re.escape(answer)}(?!\w)", text))
