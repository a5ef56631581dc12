"""Finds the columns that make a row's prompt and answer, and reads them as chat messages."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from art_unsloth.columns import name_key, spelling_of
from art_unsloth.config.schema import DataSettings
from art_unsloth.data.answers import OPTION_COLUMN, Choices, options_in
from art_unsloth.data.rows import Row, check_nesting, flag, is_blank, located, written_list
from art_unsloth.errors import InputError, excerpt, suggest
from art_unsloth.types import Message, as_messages

_PLAIN_PROMPTS = ("prompt", "messages", "question", "problem")
_TEXTS = ("text", "sentence", "input")  # these hold a text to label, not a request
_PROMPTS = (*_PLAIN_PROMPTS, "conversations", "conversation", "instruction", "query", *_TEXTS)
_ANSWERS = (
    *("final_answer", "answer", "reward_model.ground_truth", "ground_truth", "answerKey"),
    *("correct_answer", "answers.text", "solution", "expected_output", "output", "target"),
)
LABELS = ("label_text", "label", "category", "class", "intent", "sentiment")
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|\\n(?![a-z])")  # a shell leaves \n as typed
_ROLES = ("system", "user", "assistant", "tool")
_USUAL_ROLES = {"developer": "system", "human": "user", "gpt": "assistant", "chatgpt": "assistant"}
_USUAL_ROLES |= dict.fromkeys(("function", "ipython", "observation", "function_response"), "tool")
_WRITTEN_TEXTS = re.compile(r"""\s*\[\s*["']""")  # with no quotes, [1, 2] may be an interval
_WRITTEN_MESSAGES = re.compile(
    r"""\s*\[\s*\{(?=.*["'](?:role|from)["']\s*:).*["'](?:content|value)["']\s*:""", re.S
)


def expected_columns(settings: DataSettings) -> list[str]:
    """The column names to look for, which tell a table's header from a title above it."""
    named = filter(None, _PLACEHOLDER.findall(settings.prompt_template or ""))
    prompts = [settings.prompt_column] if settings.prompt_column else _PROMPTS
    return [*named, *prompts, *(settings.answer_columns or (*_ANSWERS, *LABELS))]


@dataclass(frozen=True)
class Layout:
    """The role of each column. Each field lists its candidate columns, the likeliest first."""

    settings: DataSettings
    prompts: Sequence[str]
    answers: Sequence[str]
    systems: Sequence[str] = ()
    before: Sequence[str] = ()  # the passage that a question is about
    after: Sequence[str] = ()  # Alpaca's input
    options: Sequence[str] = ()
    flags: Sequence[str] = ()  # as KTO's label, these say whether a reply is to be learned

    @classmethod
    def of(cls, row: Row, settings: DataSettings, alike: Sequence[Row] = ()) -> "Layout":
        """`alike` are all the rows with these columns, whose cells may tell a column's role."""
        rows = alike[:: len(alike) // 100 + 1] or [row]  # a sample

        def having(*names: str | None) -> list[str]:
            return [name for name in names if name and any(_has(each, name) for each in rows)]

        def spare(*names: str) -> list[str]:  # a named answer has no other role
            return [name for name in having(*names) if name_key(name) not in map(name_key, named)]

        plain, named = settings.as_written, settings.answer_columns
        prompts = having(settings.prompt_column)
        if not settings.prompt_column:
            prompts = [*find_columns(row, _PLAIN_PROMPTS if plain else _PROMPTS)]
            prompts = [name for name in prompts if name_key(name) not in _TEXTS] or prompts[:1]
        if template := settings.prompt_template:
            prompts = [name for name in _PLACEHOLDER.findall(template) if name]
        if plain:
            return cls(settings, prompts, having(*named or ("answer", "solution")))
        kind = name_key(prompts[0]) if prompts else ""
        options = spare("choices", "options")[:1] or _option_columns(spare(*map(str, row.values)))
        answers = [*_ANSWERS, *["correct", "answer_key", "answer_index"] * bool(options)]
        answers += ["response"] * (kind == "instruction")
        if not (replies := having("completion", "response", "chosen")):  # a label would rate them
            answers += LABELS if kind in (*_TEXTS, "query") or template else LABELS[:2]
        answers = having(*named or answers)
        if not named:  # a column that is empty throughout must not hide another
            answers.sort(key=lambda name: not any(_texts(each, [name]) for each in alike))
        if options and re.fullmatch(r"[a-j]|(?i:answer.*)", options[0]):
            options *= any(_are_options(each, options, prompts, answers) for each in rows)
        passages = spare("context", "passage", "body", "article", "paragraph")
        texts = spare("text", "sentence") * (kind != "instruction")
        if not all(_joined(each, prompts[:1]) in _joined(each, texts) for each in rows):
            passages = passages or texts  # otherwise it is the whole example, answer and all
        is_request = kind in ("question", "problem", "instruction", "query") and not template
        has_system = kind not in ("text", "sentence") or bool(replies or having("output"))
        shows_options = not template or {*map(name_key, prompts)} & {*map(name_key, options)}
        flags = spare("label", "kto_tag", "loss", "train", *["rejected"] * (not having("chosen")))
        return cls(
            settings,
            prompts,
            answers,
            systems=spare("system", "system_prompt") * has_system,
            before=passages * is_request,
            after=spare("input") * is_request,
            options=options * bool(shows_options),
            flags=[x for x in flags if _are_flags({_joined(each, [x]) for each in alike} - {""})],
        )

    def rejects(self, row: Row, has_reply: bool) -> bool:
        """Whether a flag says not to learn the row. With no other reply, a label is the answer."""
        for name in (x for x in self.flags if has_reply or x not in self.answers[:1]):
            if (said := flag(value := cell(row.values, name))) is None and not is_blank(value):
                cause = f"{row.where}: {name} is {excerpt(value)}, but true or false elsewhere."
                fix = "Write true or false. If the column does not rate the replies, rename it."
                raise InputError(cause, fix)
            if said is (name == "rejected"):
                return True
        return False

    def unused(self, row: Row) -> list[str]:
        settings, filled = self.settings, [x for x in self.answers if _texts(row, [x])]
        used = [*self.prompts[: None if settings.prompt_template else 1], "seed", *self.systems]
        used += [*self.answers[: len(settings.answer_columns) or 1], *filled[:1]]
        used += [*self.before, *self.after, *self.flags]
        keys = {name_key(x) for name in (*used, *self.options) for x in (name, name.split(".")[0])}
        return [str(column) for column in row.values if name_key(column) not in keys]

    def options_of(self, row: Row) -> Choices | None:
        cells = [cell(row.values, name) for name in self.options]
        return Choices.read(cells, row.where) if cells else None

    def messages(self, row: Row) -> list[Message]:
        """The row's prompt as chat messages, including any replies that it holds."""
        options, settings = self.options_of(row), self.settings
        if settings.prompt_template:
            messages = [{"role": "user", "content": self._filled_in(row, options)}]
        else:
            filled = (name for name in self.prompts if not is_blank(cell(row.values, name)))
            messages = next(filter(None, (messages_in(row, name, "user") for name in filled)), [])
        for asking in [message for message in messages if message["role"] == "user"][-1:]:
            question = asking["content"]
            before, after = (_texts(row, names) for names in (self.before, self.after))
            parts = [*(x for x in before if x not in question), question, *after]
            is_listed = options and options_in(question) == options_in(str(options)) != {}
            if options and not (settings.prompt_template or is_listed):
                parts.append(str(options))
            asking["content"] = "\n\n".join(parts)
        history = row.values.get("history") if self.after else None  # Alpaca's earlier turns
        for asked, answered in reversed(history) if isinstance(history, list) else ():
            messages[:0] = as_messages(str(asked)) + as_messages(str(answered), "assistant")
        system = next(iter(_texts(row, self.systems)), settings.system_prompt)
        return with_system_prompt(messages, system) if messages else []

    def answer(self, row: Row) -> Any:
        """The answer as the row has it. Several answer columns give a mapping."""
        if isinstance(self.settings.answer_column, list):
            return {name: cell(row.values, name) for name in self.answers} or None
        # A solution or a label does not stand in for the answer that one row lacks.
        others = [x for x in self.answers if self.options or re.search("answer|truth", x)]
        name = next((x for x in (*self.answers[:1], *others) if _texts(row, [x])), "")
        answer = cell(row.values, name) if name else None
        if self.settings.as_written:
            return answer
        if name.endswith(("final_answer", "ground_truth")) and _WRITTEN_TEXTS.match(str(answer)):
            answer = written_list(str(answer)) or answer
        if isinstance(answer, dict):
            answer = answer.get("ground_truth", answer)
        if isinstance(answer, dict) and {"value", "aliases"} <= answer.keys():  # as in TriviaQA
            answer = [answer["value"], *answer["aliases"]]
        elif isinstance(answer, dict) and answer.keys() == {"target"}:
            answer = answer["target"]
        if isinstance(answer, list) and name == "final_answer":  # all its parts
            answer = ", ".join(map(str, answer))
        return None if is_blank(answer) else answer

    def no_prompt(self, row: Row) -> InputError:
        if self.prompts:
            return InputError(f"{row.where}: the prompt is empty.", "Fill it in or delete the row.")
        if named := self.settings.prompt_column:
            return missing_column(row, named, "data.prompt_column")
        return InputError(
            f"{row.where}: there is no prompt among the columns {excerpt([*row.values], 200)}.",
            "Call its column prompt, or name it in data.prompt_column or data.prompt_template. "
            "A table needs a header row.",
            "data.prompt_column",
        )

    def _filled_in(self, row: Row, options: Choices | None) -> str:
        def text(found: re.Match[str]) -> str:
            if not (name := found[1]):
                return "\n" if found[0] == "\\n" else found[0][0]
            if not _has(row, name):
                raise missing_column(row, name, "data.prompt_template")
            is_options = options and [name_key(name)] == self.options
            return str(options) if is_options else _joined(row, [name])

        return _PLACEHOLDER.sub(text, str(self.settings.prompt_template))


def _has(row: Row, name: str) -> bool:
    return bool(find_columns(row, (name,))) or cell(row.values, name) is not None


def _texts(row: Row, names: Sequence[str]) -> list[str]:
    return [as_text(value) for name in names if not is_blank(value := cell(row.values, name))]


def _joined(row: Row, names: Sequence[str]) -> str:
    return "".join(_texts(row, names))


def _option_columns(names: list[str]) -> list[str]:
    """In the order of their letters or numbers. Bare letters count only if they run from A."""
    names = sorted(filter(OPTION_COLUMN.fullmatch, names), key=lambda x: (len(x), x.casefold()))
    bare = [x for x, letter in zip(names, "abcdefghij", strict=False) if x.casefold() == letter]
    return next((own for own in ([x for x in names if x[1:]], bare) if own[1:]), [])


def _are_options(row: Row, names: list[str], prompts: list[str], answers: list[str]) -> bool:
    """The columns a, b and c may instead hold the numbers or words that the question is about."""
    has_words = re.search(r"[^\W\d]", names[0][1:] + _joined(row, [*names, *answers[:1]]))
    is_new = any(text not in _joined(row, prompts) for text in _texts(row, names))
    return bool(answers and has_words and is_new)


def _are_flags(texts: set[str]) -> bool:
    """One flag is enough, except among numbers: 0 and 1 may be two of many classes or scores."""
    holds = any if any(re.search(r"[^-+\d.\s]", text) for text in texts) else all
    return holds(flag(text) is not None for text in texts)


def as_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def with_system_prompt(prompt: list[Message], system_prompt: str | None) -> list[Message]:
    if not system_prompt or any(message["role"] == "system" for message in prompt):
        return prompt
    return [{"role": "system", "content": system_prompt}, *prompt]


def shared_system_prompt(prompts: Iterable[Sequence[Message]]) -> str | None:
    """The system message that all of them begin with, if there is one."""
    firsts = {p[0]["content"] if p and p[0]["role"] == "system" else None for p in prompts}
    return firsts.pop() if len(firsts) == 1 else None


def find_columns(row: Row, names: tuple[str, ...]) -> tuple[str, ...]:
    """The row's own spellings of those of `names` that it has, in the order of `names`."""
    try:
        return _match(tuple(row.values), names)
    except InputError as error:
        raise located(error, row.where) from None


@lru_cache(maxsize=256)  # most files have the same columns in every row
def _match(columns: tuple[str, ...], names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(own for name in names if (own := spelling_of(name, columns)) is not None)


def cell(values: Any, name: str) -> Any:
    """`a.b` is also the key b inside the column a. A cell that is missing is None."""
    values = written_list(values) if isinstance(values, str) else values  # as a table holds it
    values = {str(i): x for i, x in enumerate(values)} if isinstance(values, list) else values
    if isinstance(values, Mapping) and (own := spelling_of(name, values)) is not None:
        return values[own]
    outer, dot, inner = name.partition(".")
    return cell(cell(values, outer), inner) if dot else None


def missing_column(row: Row, wanted: str, key: str) -> InputError:
    inner = [f"{k}.{name}" for k, x in row.values.items() if isinstance(x, dict) for name in x]
    fix = suggest(wanted, [*map(str, row.values), *inner])
    return InputError(f"{row.where}: there is no column {wanted!r}.", fix, key)


def messages_in(row: Row, column: str, role: str) -> list[Message]:
    """The cell as chat messages. Text, or a reply that is a number, is one message by `role`."""
    value, where = cell(row.values, column), f"{row.where}, column {column!r}"
    if role == "assistant" and isinstance(value, int | float):
        value = str(value)
    may_be_written_out = row.text_only or name_key(column) in ("messages", "conversations")
    if may_be_written_out and isinstance(value, str) and _WRITTEN_MESSAGES.match(value):
        if (value := written_list(value)) is None:
            fix = 'Write it as [{"role": "user", "content": "2 + 2?"}].'
            raise InputError(f"{where}: these messages are not valid JSON.", fix)
        check_nesting(value, row.where)
    try:
        is_list = isinstance(value, list | tuple)
        turns = [*map(_from_sharegpt, value)] if is_list else _from_sharegpt(value)
        return [with_known_role(message) for message in as_messages(turns, role)]
    except InputError as error:
        raise located(error, where) from None


def _from_sharegpt(turn: Any) -> Any:
    if not (isinstance(turn, Mapping) and {"from", "value"} <= turn.keys()):
        return turn
    rest = {key: item for key, item in turn.items() if key not in ("from", "value")}
    if turn["from"] != "function_call":
        return {"role": turn["from"], "content": turn["value"], **rest}
    calls = written_list(turn["value"]) if isinstance(turn["value"], str) else turn["value"]
    functions = [{"function": call} for call in (calls if isinstance(calls, list) else [calls])]
    return {"role": "assistant", "tool_calls": functions, **rest}


def with_known_role(message: Message) -> Message:
    """Some chat templates leave out a message whose role they do not know."""
    role = _USUAL_ROLES.get(name_key(message["role"]), name_key(message["role"]))
    if role not in _ROLES:
        raise InputError(f"{excerpt(message['role'])} is not a chat role.", suggest(role, _ROLES))
    message["role"] = role
    return message
