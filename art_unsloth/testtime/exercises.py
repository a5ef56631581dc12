"""Reasoning tasks made from triples, each with an answer that running code can check."""

import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict

from art_unsloth.coding.examples import shown_in
from art_unsloth.coding.problems import Statement
from art_unsloth.config.adapt_schema import AdaptSettings, ExerciseKind
from art_unsloth.testtime import prompts
from art_unsloth.testtime.notation import read_written_input
from art_unsloth.testtime.triples import Triple
from art_unsloth.types import Task

Exercises = dict[ExerciseKind, list[Task]]


def make_exercises(
    statement: Statement,
    triples: Sequence[Triple],
    looks_right: Callable[[str], bool],
    fits: Callable[[Task], bool],
    settings: AdaptSettings,
    rng: random.Random,
) -> Exercises:
    """A task's `answer` is one right answer, and `info` has the triples that a reply must meet."""
    thinks = settings.use_azr_templates

    def task(kind: ExerciseKind, prompt: str, answer: str, checked: Sequence[Triple]) -> Task:
        info = {"problem": statement.id, "kind": kind, "triples": [*map(asdict, checked)]}
        return Task(prompt, answer, info)

    def induction(shown: list[Triple], held_back: list[Triple]) -> Task:
        # Beside the examples of a wrong program, the statement would teach that program. And its
        # own examples must not give away what is held back.
        program, is_shown = shown[0].program, shown_in(statement)
        gives_away = any(is_shown(read_written_input(statement, t.input)) for t in held_back)
        hint = statement.text if looks_right(program) and not gives_away else ""
        prompt = prompts.induction(statement, shown, hint, thinks)
        return task("induction", prompt, program, held_back)

    def shuffled() -> list[Triple]:
        return rng.sample(triples, len(triples))

    possible: dict[ExerciseKind, Iterable[Task]] = {
        "induction": itertools.starmap(induction, _splits(triples)),
        "deduction": [
            task("deduction", prompts.deduction(statement, t, thinks), t.output, [t])
            for t in shuffled()
        ],
        "abduction": [
            task("abduction", prompts.abduction(statement, t, thinks), t.input, [t])
            for t in shuffled()
        ],
    }
    exercises: Exercises = {}
    for kind, tasks in possible.items():
        distinct = {each.question: each for each in tasks if fits(each)}
        if distinct and settings.task_distribution[kind]:
            exercises[kind] = list(distinct.values())[: settings.max_tasks_per_type]
    return exercises


def draw_exercises(
    exercises: Exercises, settings: AdaptSettings, rng: random.Random
) -> Iterator[Task]:
    """For ever: a kind by its share, and that kind's tasks in turn."""
    queues = [itertools.cycle(tasks) for tasks in exercises.values()]
    shares = [settings.task_distribution[kind] for kind in exercises]
    while True:
        yield next(rng.choices(queues, shares)[0])


def _splits(triples: Sequence[Triple]) -> Iterator[tuple[list[Triple], list[Triple]]]:
    """Each program's triples as those shown and those held back, in every rotation."""
    by_program: dict[str, list[Triple]] = {}
    for triple in triples:
        by_program.setdefault(triple.program, []).append(triple)
    for turn in range(len(triples)):
        for own in by_program.values():
            if turn < len(own) > 1:
                rotated, shown = own[turn:] + own[:turn], (len(own) + 1) // 2
                yield rotated[:shown], rotated[shown:]
