"""Whether grading is practical at the size of the full HumanEval+, and whether it catches bugs.

`python -m benchmarks.grader_scale` enlarges the Mini edition to 750 inputs a problem.
`python -m benchmarks.grader_scale --mutants` grades references with one small change each.
"""

import argparse
import ast
import gzip
import itertools
import json
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from art_unsloth.coding.grading import Grader
from art_unsloth.coding.sandbox import Sandbox
from art_unsloth.coding.sources import load_problems
from art_unsloth.config.schema import BenchmarkSettings

DATA = Path(__file__).parents[2] / "shared" / "data"
MINI = DATA / "humanevalplus" / "HumanEvalPlus-Mini.jsonl.gz"
MBPP = DATA / "mbppplus" / "MbppPlus.jsonl.gz"
INPUTS, WORKERS = 750, 2
HEAVY = {
    "HumanEval/14": [["ab" * n] for n in range(2000, 2020)],  # all prefixes: 8 MB each
    "HumanEval/15": [[10**6 + n] for n in range(20)],  # a string of 7 MB
    "HumanEval/100": [[10**6 + n] for n in range(10)],  # a list of a million integers
    "HumanEval/83": [[10**5 + n] for n in range(100)],  # 100,000 digits
    "HumanEval/139": [[n] for n in range(300, 400)],  # up to 160,000 digits
}
SWAPS = {
    **{ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.And: ast.Or, ast.Or: ast.And},
    **{ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.Lt: ast.GtE, ast.Gt: ast.LtE},
    **{ast.LtE: ast.Gt, ast.GtE: ast.Lt, ast.In: ast.NotIn, ast.NotIn: ast.In},
}


def load(path):
    return load_problems(BenchmarkSettings(data_path=str(path)))


def timed(label, work, items):
    began = time.perf_counter()
    with ThreadPoolExecutor(WORKERS) as pool:
        results = list(pool.map(work, items))
    print(f"{label}: {time.perf_counter() - began:.1f} s")
    return results


def enlarge(path):
    """Nothing remembers an input's result, so repeated inputs cost as much as new ones."""
    with gzip.open(MINI) as rows, path.open("w") as file:
        for row in map(json.loads, rows):
            usual = itertools.cycle(row["base_input"] + row["plus_input"])
            inputs = itertools.chain(HEAVY.get(row["task_id"], ()), usual)
            print(json.dumps(row | {"plus_input": [*itertools.islice(inputs, INPUTS)]}), file=file)


def scale():
    grader = Grader(Sandbox(), 10, use_plus=True)
    with tempfile.TemporaryDirectory() as folder:
        enlarge(path := Path(folder) / "enlarged.jsonl")
        (problems,) = timed("Reading the file", load, [path])
        faults = timed("Verifying every reference", grader.verify_reference, problems)
        right = timed("A right program each", lambda p: grader.grade(p, p.reference), problems)
        wrong = timed("A wrong program each", lambda p: grader.grade(p, "pass"), problems)
    for problem, fault in zip(problems, faults, strict=True):
        if fault:
            print(f"{problem.statement.id}: {fault}")
    print(
        f"Of {len(problems)} problems with {INPUTS} plus inputs, {faults.count(None)} verify; "
        f"{sum(g.plus for g in right)} right and {sum(g.plus for g in wrong)} wrong programs pass. "
        f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MiB"
    )


def mutant(problem):
    """One operator swapped or one number raised; failing those, the result dropped."""
    tree = ast.parse(problem.reference)
    given = {getattr(each, "name", "") for each in ast.parse(problem.statement.preamble).body}
    own = [f for f in tree.body if isinstance(f, ast.FunctionDef) and f.name not in given]
    nodes = [node for function in own for node in ast.walk(function)]
    spots = [
        node
        for node in nodes
        if type(getattr(node, "ops", [getattr(node, "op", None)])[0]) in SWAPS
        or (isinstance(node, ast.Constant) and type(node.value) is int)
    ] or [node for node in nodes if isinstance(node, ast.Return)]
    match spot := random.Random(problem.statement.id).choice(spots):
        case ast.Compare():
            spot.ops[0] = SWAPS[type(spot.ops[0])]()
        case ast.Constant():
            spot.value += 1
        case ast.Return():
            spot.value = None
        case _:
            spot.op = SWAPS[type(spot.op)]()
    return ast.unparse(tree)


def mutants():
    grader = Grader(Sandbox(), 3, use_plus=True)
    for path in (MINI, MBPP):
        tries = [(problem, mutant(problem)) for problem in load(path)]
        grades = timed(path.name, lambda each: grader.grade(*each), tries)
        left = [p.statement.id for (p, _), grade in zip(tries, grades, strict=True) if grade.plus]
        print(
            f"Of {len(tries)} mutants, the base tests catch {sum(g.base is False for g in grades)} "
            f"and with the plus tests {len(tries) - len(left)}. Not caught: {', '.join(left)}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mutants", action="store_true")
    arguments = parser.parse_args()
    if missing := [str(path) for path in (MINI, MBPP) if not path.is_file()]:
        sys.exit(f"This needs {' and '.join(missing)}. docs/development.md says where from.")
    mutants() if arguments.mutants else scale()
