"""The built-in rewards that check a reply by rules: correctness, code, length and tool_usage."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import Any, Literal

from pydantic import PositiveInt

from art_unsloth.coding.formats import problem_of
from art_unsloth.coding.grading import Grader
from art_unsloth.coding.problems import CodingProblem
from art_unsloth.coding.programs import program_in
from art_unsloth.coding.sandbox import Sandbox
from art_unsloth.columns import name_key
from art_unsloth.config.schema import SandboxSettings
from art_unsloth.data.answers import with_decimal_point
from art_unsloth.data.layout import as_text
from art_unsloth.data.rows import is_blank
from art_unsloth.errors import InputError, excerpt
from art_unsloth.rewards.answers.comparison import Kind, compare, only_field
from art_unsloth.rewards.answers.extraction import MAX_CHARACTERS, FinalAnswer, final_answer
from art_unsloth.rewards.answers.numbers import lone_number
from art_unsloth.rewards.answers.prose import HEDGED, NoAnswerError, only_object
from art_unsloth.rewards.answers.words import TRUTH, label_key, normalised, stated_label
from art_unsloth.thinking import after_thinking, split_thinking
from art_unsloth.types import Reward, Rollout, Score, Task, ToolCall

FIELD = "field."  # starts the name of each field's own score
GIVEN_LABEL = "label"  # the key in a rollout's reasons that holds the label it gave
_MOST_WORKERS = 8  # each may take sandbox.memory_mib
_DEFAULT_LIMIT = 128
CHARACTERS_A_TOKEN = 4
_ANY_COMMA = re.compile(r"(?<![\d.])[\d.]++,\d++")
# It is no thousands separator, and is not in a longer list or in a pair such as (3,5).
_DECIMAL_COMMA = re.compile(r"(?<![\d.,])\d[\d.]*+,(?!\d{3}\b)\d++(?![,.]\d|[)\]]|\\\})")


def correctness(
    *, kind: Kind = "auto", tolerance: float = 1e-6
) -> Callable[[Rollout], Score | None]:
    """Scores 1 if the reply's final answer is right, and 0 if not, or if it gives several.

    A task without an answer goes unscored. `kind` says how to compare; `auto` decides for each
    reference. Numbers may differ by `tolerance`. If the answer is a mapping, the reply must be
    JSON, and each right field earns a share.
    """
    if not 0 <= tolerance < math.inf:
        raise InputError(
            f"tolerance is {tolerance}, but must be a finite number, 0 or more.",
            "Give the largest difference that still counts as right, such as 0.01.",
        )

    def judge(answer: FinalAnswer, references: list[str], question: str = "") -> Score:
        return max(compare(answer, each, kind, tolerance, question) for each in references)

    def score_field(value: Any, wanted: Any, task: Task) -> Score:
        if value == wanted or (is_blank(value) and is_blank(wanted)):
            return Score(1)
        if isinstance(wanted, list) and isinstance(value, list):  # the order does not matter
            given, listed = (
                sorted(normalised(as_text(x)) for x in side) for side in (value, wanted)
            )
            return Score(given == listed)
        if is_blank(value) or is_blank(wanted) or isinstance(wanted, list):
            return Score(0)
        reference, text = as_text(wanted), as_text(value)
        if isinstance(value, str):
            text = _with_decimal_points(text, task, wanted)
        own_kind = "text" if kind == "auto" and _is_a_name(reference, text) else kind
        return compare(FinalAnswer(text, marked=True), reference, own_kind, tolerance)

    def score_fields(rollout: Rollout, reply: str) -> Score:
        found = only_object(after_thinking(reply)[-MAX_CHARACTERS:]) or {}
        given = {name_key(key): value for key, value in found.items()}
        shares = {
            name: float(
                (key := name_key(name)) in given and score_field(given[key], wanted, rollout.task)
            )
            for name, wanted in rollout.task.answer.items()
        }
        rollout.scores |= {f"{FIELD}{name}": share for name, share in shares.items()}
        wrong = ", ".join(str(name) for name, share in shares.items() if not share)
        reason = f"is wrong in {wrong}" if given else "gives no single JSON object"
        return Score(
            sum(shares.values()) / len(shares), reason if wrong else "is right in every field"
        )

    def label_in(answer: FinalAnswer, labels: tuple[str, ...]) -> str:
        if answer.contradicted:
            raise NoAnswerError(HEDGED)
        if not all(label.casefold() in TRUTH for label in labels):
            return stated_label(only_field(answer).text, labels)
        # Compare by meaning, so that "yes" matches "true".
        if found := [label for label in labels if judge(answer, [label])]:
            return found[0]
        raise NoAnswerError("names no label")

    def score(rollout: Rollout) -> Score | None:
        task = rollout.task
        references = _references(task.answer)
        if not references:
            return None
        if rollout.completion and rollout.completion[-1]["role"] == "tool":
            return Score(0, "ends on a tool call, with no answer")
        reply = rollout.text
        if rollout.tools:
            thinking, said = split_thinking(reply)
            reply = thinking + said.partition("<tool_call>")[0]
        if isinstance(task.answer, Mapping):
            return score_fields(rollout, reply)
        reply = _with_decimal_points(reply, task, task.answer)
        answer = final_answer(_without_echo(reply, task, references), task.question)
        if not task.labels:
            return judge(answer, references, task.question)
        try:
            known = set(map(label_key, task.labels))
            unknown = (x.strip() for x in references if label_key(x) not in known)
            label = rollout.reasons[GIVEN_LABEL] = label_in(answer, (*task.labels, *unknown))
        except NoAnswerError as error:
            return Score(0, str(error))
        is_right = label_key(label) in map(label_key, references)
        verb = "matches" if is_right else "does not match"
        return Score(is_right, f"{excerpt(label)} {verb} {excerpt(references[0])}")

    return score


def _is_a_name(reference: str, given: str) -> bool:
    """An address or a code holds digits too, but is neither a quantity nor maths."""
    if not (number := lone_number(reference)):
        return bool(re.search(r"[^\W\d]", reference)) and "\\" not in reference
    words = reference[number.end :].split()
    # "2 nights" may be given as 2, but "12 broadway" not as "12 oak".
    return bool(words and not number.unit and (words[1:] or re.search(r"[^\W\d]", given)))


def _with_decimal_points(text: str, task: Task, answer: object) -> str:
    """Where one number is wanted, 12,5 can only have a decimal comma. For 1,250 the row decides."""
    cells = (cell for cell in task.info.values() if isinstance(cell, str) and "," in cell)
    if any(cell != answer == with_decimal_point(cell) for cell in cells):
        return _ANY_COMMA.sub(lambda found: with_decimal_point(found[0]), text)
    if _DECIMAL_COMMA.search(text) and all(map(lone_number, _references(answer))):
        return _DECIMAL_COMMA.sub(lambda found: with_decimal_point(found[0]), text)
    return text


def _references(answer: object) -> list[str]:
    """Every right answer, as text."""
    if isinstance(answer, list | tuple):
        return [text for item in answer for text in _references(item)]
    if isinstance(answer, Mapping):
        return [json.dumps(dict(answer), default=str)] if answer else []
    if answer is None or (isinstance(answer, float) and math.isnan(answer)):
        return []
    # str() refuses an int of thousands of digits.
    text = str(Decimal(answer) if type(answer) is int else answer)
    return [text] if text.strip() else []


def _without_echo(reply: str, task: Task, references: list[str]) -> str:
    """Remove the prompt from the reply, as its last number may happen to be the right answer."""
    for message in task.prompt:
        asked = message["content"].strip()
        could_be_an_answer = asked.count(" ") < 2 or any(asked in each for each in references)
        if message["role"] != "assistant" and not could_be_an_answer:
            reply = reply.replace(asked, " ")
    return reply


def code(*, sandbox: SandboxSettings, tasks: Sequence[Task] | None, plus: bool = True) -> Reward:
    """The share of the task's tests that the reply's program passes (the hidden ones, if any).

    `plus` also counts the plus tests of HumanEval+ and MBPP+.
    """
    for task in tasks or ():
        _require_tests(task)
    grader = Grader(Sandbox(sandbox), sandbox.timeout, plus)

    def score(group: list[Rollout]) -> list[Score | None]:
        # A run's group shares one task, but the rows of `score` each have their own.
        distinct = {id(rollout.task): rollout.task for rollout in group}
        problems = {key: problem_of(task) for key, task in distinct.items()}
        tries = [(p := problems[id(r.task)], _program(r, p)) for r in group]
        with ThreadPoolExecutor(_workers()) as pool:
            running = {
                key: pool.submit(grader.share_passed, *each)
                for key, each in {(p.digest, text): (p, text) for p, text in tries}.items()
            }
        return [running[problem.digest, program].result() for problem, program in tries]

    return Reward("code", score)


def _program(rollout: Rollout, problem: CodingProblem) -> str | None:
    asked = "\n".join(message["content"] for message in rollout.task.prompt)
    is_told = re.search(rf"\b{problem.statement.function}\b", asked)
    return program_in(rollout.text, problem.statement, any_name=not is_told)


def _workers() -> int:
    """One program for each core at most, or a program's time would depend on the others."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_WORKERS)


def _require_tests(task: Task) -> None:
    suites = problem_of(task).read_suites()
    if not (suites.base or suites.plus):
        raise InputError(
            f"code needs tests, and the task {task.label} has none. "
            f"Its columns are {excerpt([*task.info], 200)}.",
            "Add a column named tests, with lines such as `assert add(1, 2) == 3`. "
            "docs/sandbox.md has the other formats.",
        )


def length(
    *,
    limit: PositiveInt | None = None,
    target: PositiveInt | None = None,
    unit: Literal["tokens", "words", "characters"] = "tokens",
) -> Callable[[Rollout], Score]:
    """Scores 1 up to `limit` or at `target`, falling to 0 at twice that. An empty reply gets 0."""
    if limit and target:
        raise InputError("length takes a limit or a target, not both.", "Keep one.")
    mark = target or limit or _DEFAULT_LIMIT

    def score(rollout: Rollout) -> Score:
        text = "".join(m["content"] for m in rollout.completion if m["role"] == "assistant")
        if not (text.strip() or rollout.tool_calls):
            return Score(0, "the reply is empty")
        about, count = "", len(text.split()) if unit == "words" else len(text)
        if unit == "tokens":  # text that no model sampled has no tokens, so estimate them
            about = "" if rollout.loss_mask else "about "
            count = rollout.sampled_tokens or math.ceil(count / CHARACTERS_A_TOKEN)
        miss = abs(count - mark) if target else max(0, count - mark)
        goal = "target" if target else "limit"
        return Score(max(0, 1 - miss / mark), f"{about}{count} {unit}, for a {goal} of {mark}")

    return score


def tool_usage(
    *, expected: list[str | dict[str, Any]] | None = None, column: str = "expected_tools"
) -> Callable[[Rollout], Score]:
    """The share of calls that worked and were not repeats, times that of expected calls made.

    An expected call is a tool's name, or its `name` with `arguments` that the call must include.
    A task's own `column` overrides `expected`. With neither, any one good call is enough.
    """
    general = None if expected is None else _expected_calls(expected)

    def score(rollout: Rollout) -> Score:
        own = rollout.task.info.get(column)
        wanted = general if is_blank(own) else _expected_calls(own)
        good, faults = _good_calls_and_faults(rollout)
        if wanted == []:
            has_called = good or faults
            return Score(0, "calls a tool needlessly") if has_called else Score(1, "needs no tool")
        if not good:
            return Score(0, "; ".join(faults) or "calls no tool")
        quality = len(good) / (len(good) + len(faults))
        missing, unused = [], list(good)
        # Match those with arguments first, so that a bare name cannot use up their call.
        for each in sorted(wanted or (), key=lambda call: -len(call.arguments)):
            if found := next((call for call in unused if _matches(call, each)), None):
                unused.remove(found)
            else:
                missing.append(f"no call of {each.name} {each.arguments or ''}".strip())
        coverage = 1 - len(missing) / len(wanted) if wanted else 1
        return Score(quality * coverage, "; ".join(faults + missing) or "every call worked")

    return score


def _good_calls_and_faults(rollout: Rollout) -> tuple[list[ToolCall], list[str]]:
    """The same call again is a repeat only if it also gets the same result."""
    good: list[ToolCall] = []
    seen: list[tuple[str, dict[str, Any], str | None]] = []
    results = [message for message in rollout.completion if message["role"] == "tool"]
    faults = ["a call is malformed" for each in results if each.get("error") == "malformed"]
    answers = iter(each for each in results if each.get("error") != "malformed")
    for call in rollout.tool_calls:
        answer = next(answers, {})
        if error := answer.get("error"):
            faults.append(f"{call.name} failed ({error})")
        elif (exchange := (call.name, call.arguments, answer.get("content"))) in seen:
            faults.append(f"{call.name} is repeated")
        else:
            seen.append(exchange)
            good.append(call)
    return good, faults


def _matches(call: ToolCall, wanted: ToolCall) -> bool:
    given = call.arguments
    return call.name == wanted.name and all(
        key in given and (given[key] == value or str(given[key]) == str(value))
        for key, value in wanted.arguments.items()
    )


def _expected_calls(value: Any) -> list[ToolCall]:
    """Read a list, or a table's cell that holds JSON or names separated by commas."""
    try:
        if isinstance(value, str):
            is_json = value.lstrip().startswith(("[", "{"))
            value = json.loads(value) if is_json else [name.strip() for name in value.split(",")]
        listed = [value] if isinstance(value, dict) else value
        entries = [{"name": each} if isinstance(each, str) else each for each in listed]
        return ToolCall.all_in({"tool_calls": entries})
    except (InputError, TypeError, ValueError, RecursionError) as error:
        fix = 'List names, or calls such as {"name": "add", "arguments": {"a": 1}}.'
        raise InputError(f"{excerpt(value)} is not a list of expected calls.", fix) from error
