"""Reasoning tasks made from triples, and the rewards that check a reply by running code.

Deduction asks for a program's output, and abduction for an input that gives an output. Induction
shows half of a program's triples, and asks for a program that gives the other half.
"""

import itertools
import random
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from difflib import SequenceMatcher

from art_unsloth.coding.problems import Statement
from art_unsloth.coding.programs import agrees, program_in
from art_unsloth.coding.sandbox import Outcome
from art_unsloth.coding.statements import shown_in
from art_unsloth.config import Config
from art_unsloth.config.adapt_schema import AdaptSettings, ExerciseKind
from art_unsloth.testtime.triples import (
    Executor,
    Triple,
    answer_in,
    read_input,
    read_output,
    read_written_input,
    without_comments,
    write_output,
)
from art_unsloth.types import Reward, Rollout, Score, Task

TasksByKind = dict[ExerciseKind, list[Task]]

_MOST_FOR_A_MISS = 0.5  # the highest closeness that a wrong output can get
_CODE_TOKEN = re.compile(r"\w+|\S")


def make_tasks(
    statement: Statement,
    triples: Sequence[Triple],
    looks_right: Callable[[str], bool],
    fits: Callable[[Task], bool],
    settings: AdaptSettings,
    rng: random.Random,
) -> TasksByKind:
    """A task's `answer` is one right answer. Its `info` has the triples that check a reply."""
    thinks, is_shown = settings.use_azr_templates, shown_in(statement)
    made: dict[ExerciseKind, dict[str, Task]] = {}

    def add(kind: ExerciseKind, prompt: str, answer: str, checked: Sequence[Triple]) -> None:
        info = {"problem": statement.id, "kind": kind, "triples": [*map(asdict, checked)]}
        if settings.task_distribution[kind] and fits(task := Task(prompt, answer, info)):
            made.setdefault(kind, {})[prompt] = task

    for shown, held_back in _splits(triples):
        # Next to the examples of a wrong program, the statement would teach that program. And the
        # statement's own examples must not give away the triples that are held back.
        gives_away = any(is_shown(read_written_input(statement, t.input)) for t in held_back)
        program = shown[0].program
        hint = statement.text if looks_right(program) and not gives_away else ""
        add("induction", induction_prompt(statement, shown, hint, thinks), program, held_back)
    for triple in rng.sample(triples, len(triples)):
        add("deduction", deduction_prompt(statement, triple, thinks), triple.output, [triple])
    for triple in rng.sample(triples, len(triples)):
        add("abduction", abduction_prompt(statement, triple, thinks), triple.input, [triple])
    return {kind: [*tasks.values()][: settings.max_tasks_per_type] for kind, tasks in made.items()}


def draw_tasks(tasks: TasksByKind, settings: AdaptSettings, rng: random.Random) -> Iterator[Task]:
    """Never ends. It picks a kind by its share, and yields the next task of that kind."""
    queues = [itertools.cycle(each) for each in tasks.values()]
    shares = [settings.task_distribution[kind] for kind in tasks]
    while True:
        yield next(rng.choices(queues, shares)[0])


def _splits(triples: Sequence[Triple]) -> Iterator[tuple[list[Triple], list[Triple]]]:
    """Splits each program's triples into those shown and those held back, in every rotation."""
    by_program: dict[str, list[Triple]] = {}
    for triple in triples:
        by_program.setdefault(triple.program, []).append(triple)
    for turn in range(len(triples)):
        for own in by_program.values():
            if turn < len(own) > 1:
                rotated, shown = own[turn:] + own[:turn], (len(own) + 1) // 2
                yield rotated[:shown], rotated[shown:]


def deduction_prompt(statement: Statement, triple: Triple, thinks: bool) -> str:
    if statement.function:
        question, answer = f"What does `{triple.input}` return?", "the value as a Python literal"
    else:
        question = f"What does it print for this input?\n{_block(triple.input)}"
        answer = "its output"
    return f"{_listing(triple)}\n\n{question}\n\n{_form(answer, thinks)}"


def abduction_prompt(statement: Statement, triple: Triple, thinks: bool) -> str:
    if statement.function:
        question = f"Find arguments for which {statement.function} returns `{triple.output}`."
        answer = f"one call, {statement.function}(...), with literal arguments"
    else:
        question = f"Find an input for which it prints this:\n{_block(triple.output)}"
        answer = "the input"
    return f"{_listing(triple)}\n\n{question}\n\n{_form(answer, thinks)}"


def induction_prompt(statement: Statement, shown: Sequence[Triple], hint: str, thinks: bool) -> str:
    if statement.function:
        wanted = f"a Python function {statement.function} that fits these examples"
        examples = _block("\n".join(f"{each.input} == {each.output}" for each in shown))
    else:
        wanted = "a Python program that reads standard input and fits these examples"
        examples = "\n".join(
            f"Input:\n{_block(t.input)}\nOutput:\n{_block(t.output)}" for t in shown
        )
    request = f"Write {wanted}. It will be tested on other inputs.\n{examples}"
    return f"{hint.strip()}\n\n{request}\n\n{_form('the code in a code block', thinks)}".strip()


def _listing(triple: Triple) -> str:
    return f"Here is a Python program.\n{_block(without_comments(triple.program), 'python')}"


def _form(answer: str, thinks: bool) -> str:
    if not thinks:
        return f"Reply with only {answer}."
    return (
        "First work it out between <think> and </think>. "
        f"Then give only {answer} between <answer> and </answer>."
    )


def _block(text: str, language: str = "") -> str:
    """Puts the text in a code fence that is too long for the text to close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


@dataclass(frozen=True)
class _Result:
    accuracy: float
    closeness: float  # 1 if right, and otherwise how alike the outputs look
    reason: str
    program: str | None = None  # the one that the reply wrote


class TaskScorer:
    """The rewards for one problem. It remembers how close the model last came on each task."""

    def __init__(self, statement: Statement, executor: Executor, config: Config) -> None:
        self._statement, self._executor, self._config = statement, executor, config
        self._results: dict[tuple[str, str], _Result] = {}
        self._last_closeness: dict[str, float] = {}

    def rewards(self) -> list[Reward]:
        """Accuracy is scored even when it is switched off, because it defines success."""
        settings = self._config.adapt
        weight = settings.accuracy_weight * settings.use_accuracy_reward
        rewards = [self._reward("accuracy", lambda _, r: Score(r.accuracy, r.reason), weight)]
        if settings.use_improvement_reward:
            rewards += [self._reward("improvement", self._improvement, settings.improvement_weight)]
        if settings.use_complexity_reward:
            rewards += [self._reward("complexity", self._complexity, settings.complexity_weight)]
        return rewards

    def remember(self, groups: Iterable[Sequence[Rollout]]) -> None:
        for group in groups:
            closeness = statistics.fmean(result.closeness for result in self._results_of(group))
            self._last_closeness[group[0].task.question] = closeness
        self._results.clear()

    def _reward(
        self, name: str, score: Callable[[Rollout, _Result], float], weight: float
    ) -> Reward:
        def score_each(group: Sequence[Rollout]) -> list[float]:
            return [*map(score, group, self._results_of(group))]

        return Reward(name, score_each, weight, is_built_in=True)

    def _improvement(self, rollout: Rollout, result: _Result) -> float:
        before = self._last_closeness.get(rollout.task.question, 0.0)
        reason = f"closeness {result.closeness:.2f}, after {before:.2f}"
        return Score(max(0.0, result.closeness - before), reason)

    def _complexity(self, rollout: Rollout, result: _Result) -> float:
        """Only right answers earn it. Otherwise an empty reply would score best."""
        if result.accuracy < 1:
            return 0.0
        if result.program is None:
            return max(0, 1 - len(rollout.completion_ids) / self._config.grpo.max_completion_length)
        own, source = (len(_CODE_TOKEN.findall(p)) for p in (result.program, rollout.task.answer))
        return source / (source + own)

    def _results_of(self, group: Sequence[Rollout]) -> list[_Result]:
        keys = [(repr((r.task.question, r.task.info)), r.text) for r in group]
        new = {key: r for key, r in zip(keys, group, strict=True) if key not in self._results}
        self._results |= zip(new, self._executor.map(self._check, new.values()), strict=True)
        return [self._results[key] for key in keys]

    def _check(self, rollout: Rollout) -> _Result:
        statement, kind = self._statement, rollout.task.info["kind"]
        triples = [Triple(**each) for each in rollout.task.info["triples"]]
        answer = answer_in(rollout.text)
        if kind == "deduction":
            if (value := read_output(statement, answer)) is None:
                return _Result(0, 0, "gives no value")
            return self._compared(triples[0], Outcome("ok", value))
        if kind == "abduction":
            if (given := read_input(statement, answer)) is None:
                return _Result(0, 0, "gives no input")
            [outcome] = self._executor.run(statement, triples[0].program, [given])
            return self._compared(triples[0], outcome)
        if (program := program_in(rollout.text, statement)) is None:
            return _Result(0, 0, "gives no program")
        inputs = [read_written_input(statement, each.input) for each in triples]
        results = [*map(self._compared, triples, self._executor.run(statement, program, inputs))]
        right = sum(result.accuracy for result in results)
        return _Result(
            right / len(results),
            statistics.fmean(result.closeness for result in results),
            f"passes {right:.0f} of the {len(results)} examples that were held back",
            program,
        )

    def _compared(self, triple: Triple, outcome: Outcome) -> _Result:
        statement = self._statement
        if outcome.status != "ok":
            return _Result(0, 0, f"fails: {outcome.error}")
        if agrees(statement, read_output(statement, triple.output), outcome.value):
            return _Result(1, 1, "right")
        got = write_output(statement, outcome.value) or ""
        likeness = SequenceMatcher(None, triple.output, got).ratio()
        return _Result(
            0, _MOST_FOR_A_MISS * likeness, f"{got or 'something else'}, not {triple.output}"
        )
