"""Whether the sandbox and the grader pass a file's own solutions. No model is loaded."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from art_unsloth.coding.grading import Grader
from art_unsloth.coding.problems import Problem
from art_unsloth.coding.sandbox import Sandbox
from art_unsloth.coding.sources import load_problems
from art_unsloth.config import Config


def verify_references(config: Config) -> Iterator[tuple[str, str | None]]:
    """Each problem's id, and why its reference fails if it does."""
    benchmark = config.benchmark
    problems, sandbox = load_problems(benchmark), Sandbox(config.sandbox)

    def verify(problem: Problem) -> tuple[str, str | None]:
        grader = Grader(sandbox, benchmark.test_timeout, benchmark.use_plus_version)
        return problem.statement.id, grader.verify_reference(problem)

    pool = ThreadPoolExecutor(config.adapt.max_workers)
    try:
        yield from pool.map(verify, problems)
    finally:
        pool.shutdown(cancel_futures=True)
