"""True (input, program, output) triples: true of the program, whether or not it is right."""

import ast
import itertools
import random
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from art_unsloth.config.adapt_schema import AdaptSettings
from art_unsloth.testtime.candidates import Candidates
from art_unsloth.testtime.executing import Executor
from art_unsloth.testtime.notation import write_output

_DOCUMENTED = (ast.Module, ast.FunctionDef, ast.ClassDef)
_IN_A_ROW = 3  # of one program, as induction needs some to show and some to hold back


@dataclass(frozen=True)
class Triple:
    input: str
    program: str
    output: str


def collect_triples(
    candidates: Candidates,
    programs: Iterable[str | None],
    executor: Executor,
    settings: AdaptSettings,
    rng: random.Random,
) -> list[Triple]:
    """Distinct ones, from each of `programs` in turn, the likeliest to be right first."""
    ranked = sorted(dict.fromkeys(filter(None, programs)), key=candidates.merit, reverse=True)
    distinct: dict[str, str] = {}
    for program in ranked:
        distinct.setdefault(bare(program), program)
    queues = [_triples_of(program, candidates, rng) for program in distinct.values()]
    if settings.validate_triples:
        queues = [(t for t in queue if _repeats(t, candidates, executor)) for queue in queues]
    return list(itertools.islice(_in_turns(queues), settings.max_ipo_triples))


def bare(program: str) -> str:
    """Without comments and docstrings, whose examples would give a task's answer away."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(program)
        for node in ast.walk(tree):
            if isinstance(node, _DOCUMENTED) and ast.get_docstring(node):
                node.body = node.body[1:] or [ast.Pass()]
        return ast.unparse(tree)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return program


def _triples_of(program: str, candidates: Candidates, rng: random.Random) -> Iterator[Triple]:
    outputs = candidates.outputs[program].items()
    triples = [Triple(given, program, output) for given, output in outputs if output]
    rng.shuffle(triples)
    return iter(triples)


def _repeats(triple: Triple, candidates: Candidates, executor: Executor) -> bool:
    statement = candidates.statement
    again = executor.run_apart(statement, triple.program, candidates.inputs[triple.input])
    return again.status == "ok" and write_output(statement, again.value) == triple.output


def _in_turns(queues: list[Iterator[Triple]]) -> Iterator[Triple]:
    while queues:
        queue, *queues = queues
        taken = list(itertools.islice(queue, _IN_A_ROW))
        yield from taken
        queues += [queue] * (len(taken) == _IN_A_ROW)
