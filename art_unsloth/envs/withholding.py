"""Which of the tasks' columns an agent may be shown without giving their answers away."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from art_unsloth.columns import name_key
from art_unsloth.config.schema import DataSettings
from art_unsloth.data.layout import LABELS
from art_unsloth.rewards.forms import references_of, short_answer
from art_unsloth.types import Task

_TELLING_NAME = re.compile(
    r"answer|solution|truth|rationale|reasoning|explanation|expected|gold|correct|equation|"
    r"formula|proof|^ans(_|idx|index|key|$)|^(reference|code|program|cot|generation|"
    rf"response|completion|chosen|output|target|expression|metadata|{'|'.join(LABELS)})s?$"
)
_LOOKED_AT = 200


def columns_to_show(tasks: Sequence[Task], data: DataSettings) -> list[str]:
    """It goes by whole columns, as a cell that is missing in one task would point at its answer."""
    sample = tasks[:: len(tasks) // _LOOKED_AT + 1]
    named = {name_key(x) for column in data.answer_columns for x in (column, column.split(".")[0])}
    shown = []
    for column in dict.fromkeys(name for task in sample for name in task.info):
        having = [task for task in sample if task.info.get(column) not in (None, "")]
        names = {name_key(column), *(x for task in having for x in _keys(task.info[column]))}
        is_telling = name_key(column) in named or any(map(_TELLING_NAME.search, names))
        is_holding = 2 * sum(_holds_answer(x, column) for x in having) >= max(1, len(having))
        if not (is_telling or is_holding or _stands_for_answer(having, column)):
            shown.append(column)
    return shown


def _stands_for_answer(tasks: Sequence[Task], column: str) -> bool:
    """Such as a choice's index or a label's number: a few values, and one for each answer."""
    pairs = {(repr(task.info[column]), repr(task.answer)) for task in tasks}
    cells, answers = ({pair[side] for pair in pairs} for side in (0, 1))
    return 1 < len(pairs) == len(cells) == len(answers) <= len(tasks) / 4


def _holds_answer(task: Task, column: str) -> bool:
    """The question may contain the answer too, and so may a list of choices."""
    answers = [short_answer(each) for each in references_of(task)]
    texts, asked = [*_texts(task.info[column])], " ".join(m["content"] for m in task.prompt)
    if texts not in [[answer] for answer in answers]:
        texts = [text for text in texts if text not in asked]
    wanted = [_plain(answer) for answer in answers if answer]
    # A unit may follow a number directly, as in 2000kg.
    ends = (re.escape(x) + (r"(?!\d)" if x[-1].isdigit() else r"(?!\w)") for x in wanted)
    either = re.compile(rf"(?<!\w)({'|'.join(ends) or '(?!)'})", re.IGNORECASE)
    return any(either.search(_plain(text)) for text in texts)


def _plain(text: str) -> str:
    """With 2,000 and 2000.0 both written as 2000."""
    return re.sub(r"(?<=\d)(,(?=\d{3})|\.0+(?!\d))", "", text)


def _texts(cell: Any) -> Iterator[str]:
    if isinstance(cell, Mapping | list | tuple):
        for part in cell.values() if isinstance(cell, Mapping) else cell:
            yield from _texts(part)
    else:
        yield cell.strip() if isinstance(cell, str) else json.dumps(cell, default=str)


def _keys(cell: Any) -> Iterator[str]:
    if isinstance(cell, Mapping):
        for key, part in cell.items():
            yield from (name_key(key), *_keys(part))
    elif isinstance(cell, list | tuple):
        for part in cell:
            yield from _keys(part)
