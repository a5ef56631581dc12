"""The audit of `adapt`'s rewards. Real tasks need a model, so it takes those of a fixed program."""

import random

from art_unsloth.coding.problems import Statement
from art_unsloth.config import Config
from art_unsloth.envs.live import EnvSpec
from art_unsloth.preflight.audit import Audit, full_audit
from art_unsloth.testtime.executing import Executor
from art_unsloth.testtime.exercises import make_exercises
from art_unsloth.testtime.marking import ExerciseScorer
from art_unsloth.testtime.triples import Triple

_STATEMENT = Statement("sample", "Add up the squares of two numbers.", "squares", ())
_PROGRAM = "def squares(a, b):\n    return a * a + b * b\n"


def audit_adaptation(config: Config) -> Audit:
    pairs = ((3, 14), (8, 27), (12, 5), (6, 31))
    triples = [Triple(f"squares({a}, {b})", _PROGRAM, str(a * a + b * b)) for a, b in pairs]
    exercises = make_exercises(
        _STATEMENT, triples, lambda _: True, lambda _: True, config.adapt, random.Random(0)
    )
    tasks = [task for each in exercises.values() for task in each]
    audit = full_audit(
        tasks, ExerciseScorer(_STATEMENT, Executor(config), config).rewards(), EnvSpec(), config
    )
    audit.untested.append("Your problems: these tasks come from a fixed sample program.")
    return audit
