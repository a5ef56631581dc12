"""Whether a model still answers easy questions on other subjects, as it did before training.

A question is passed once the reply holds its answer, in any form. So a change of style costs
nothing, and a reply can be stopped there, which keeps the check cheap.
"""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from art_unsloth.training.evaluation.verdict import Comparison, direction, paired
from art_unsloth.training.job import Job
from art_unsloth.types import Request, Sampler, derive_seed

# A reply is read after each of these many tokens. Only one whose answer the model used to know goes
# on to the last, so that having learned to reason at length does not pass for forgetting.
_READ_AFTER, _LONGEST_REPLY = (12, 40), 320


@dataclass
class Answer:
    question: str
    accepted: list[str]
    prompt_ids: list[int]
    reply_ids: list[int] = field(default_factory=list)
    reply: str = ""
    has_ended: bool = False

    @property
    def is_right(self) -> bool:
        either = "|".join(map(re.escape, self.accepted))
        return bool(re.search(rf"\b({either})\b", self.reply, re.IGNORECASE))

    def as_row(self) -> dict[str, object]:
        return {"question": self.question, "reply": self.reply, "is_right": self.is_right}


def ask(job: Job, sampler: Sampler, before: Sequence[Answer] = ()) -> list[Answer]:
    """With no system prompt and no tools. `before` are the answers of the untrained model."""
    with Path(__file__).with_name("retention.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    answers = []
    for row in rows:
        ids = job.chat.prompt_ids([{"role": "user", "content": row["question"]}])
        if len(ids) + _READ_AFTER[-1] <= job.context_length:
            answers.append(Answer(row["question"], row["answers"].split("|"), ids))
    with sampler.session():
        for length in _READ_AFTER:
            _go_on(dict(enumerate(answers)), length, job, sampler)
        known = {place: answers[place] for place, old in enumerate(before) if old.is_right}
        thinks_first = not before and job.chat.template.thinks
        _go_on(dict(enumerate(answers)) if thinks_first else known, _LONGEST_REPLY, job, sampler)
    return answers


def _go_on(answers: dict[int, Answer], length: int, job: Job, sampler: Sampler) -> None:
    requests = []
    for place, answer in answers.items():
        ids = answer.prompt_ids + answer.reply_ids
        room = min(length - len(answer.reply_ids), job.context_length - len(ids))
        if room > 0 and not (answer.has_ended or answer.is_right):
            requests.append(Request(ids, room, derive_seed("retention", place, length), place))
    samples = sampler.sample(requests, job.decoding) if requests else []
    for request, sample in zip(requests, samples, strict=True):
        answer = answers[request.episode]
        answer.reply_ids += sample.token_ids
        answer.reply = job.chat.reply_text(answer.reply_ids)
        answer.has_ended = sample.finish_reason == "stop"


def compare_answers(before: Sequence[Answer], after: Sequence[Answer]) -> Comparison:
    pairs = ((float(a.is_right), float(b.is_right)) for a, b in zip(before, after, strict=True))
    comparison = paired(pairs, "retention")
    return comparison | {"worse": direction(comparison) < 0}
