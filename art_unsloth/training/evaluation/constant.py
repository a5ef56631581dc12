"""One answer that is right for many tasks, which a model can give without reading them."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from art_unsloth.rewards.forms import reference_answer
from art_unsloth.training.job.split import plain_text
from art_unsloth.types import Task

_LOOKED_AT = 2000
_LEAST_SHARE, _LEAST_COUNT = 0.1, 4


@dataclass(frozen=True)
class CommonAnswer:
    answer: str
    share: float  # of the tasks that have an answer

    def is_answer_of(self, task: Task) -> bool:
        return plain_text(reference_answer(task) or "") == plain_text(self.answer)


def commonest_answer(tasks: Sequence[Task]) -> CommonAnswer | None:
    """None if every answer is rare."""
    sample = random.Random(0).sample(tasks, min(len(tasks), _LOOKED_AT))
    answers = [answer for answer in map(reference_answer, sample) if answer]
    for plain, count in Counter(map(plain_text, answers)).most_common(1):
        if count >= max(_LEAST_COUNT, _LEAST_SHARE * len(answers)):
            written = next(answer for answer in answers if plain_text(answer) == plain)
            return CommonAnswer(written, count / len(answers))
    return None
