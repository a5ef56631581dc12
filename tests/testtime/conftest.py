import itertools
from types import SimpleNamespace

import pytest

import art_unsloth as au
from art_unsloth.coding.problems import Case, Statement
from art_unsloth.runs.files import read_rows
from art_unsloth.runs.folder import RunFolder
from art_unsloth.testtime.triples import Executor
from art_unsloth.training import run as runs
from tests.testtime.pretending import humaneval_row, settings, usual_reply, with_writer


@pytest.fixture(scope="session")
def executor():
    return Executor(au.load_config("testtime-smol", {"adapt.python_executor_timeout": 1}))


@pytest.fixture
def doubling():
    return Statement("double", "Twice x.", "double", (Case((2,), 4),))


def adapt_in(tmp_path, model):
    numbers = itertools.count()

    def run(rows=None, reply=usual_reply, resume=None, **changes):
        config = settings(model, tmp_path / "problems.jsonl", rows or [humaneval_row()], **changes)
        folder, writers = RunFolder(resume or tmp_path / f"run-{next(numbers)}"), []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runs, "load_backend", with_writer(reply, writers))
            where = {"resume" if resume else "output_dir": folder.path}
            summary = au.adapt(config, **where).summary
        return SimpleNamespace(
            folder=folder,
            summary=summary,
            results=folder.problem_results(),
            rollouts=list(read_rows(folder.rollouts)),
            metrics=list(read_rows(folder.metrics)),
            adapters=[f.read_bytes() for f in sorted(folder.problems.glob("*/*.safetensors"))],
            calls=writers[0].calls,
        )

    return run


@pytest.fixture
def adapt(tiny_qwen, tmp_path):
    return adapt_in(tmp_path, tiny_qwen)


@pytest.fixture(scope="module")
def two_problems(tiny_qwen, tmp_path_factory):
    """One finished run, for the tests that only read it or compare with it."""
    adapt = adapt_in(tmp_path_factory.mktemp("two-problems"), tiny_qwen)
    return adapt([humaneval_row(0), humaneval_row(1)])
