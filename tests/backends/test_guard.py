from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from art_unsloth.backends import adapter
from art_unsloth.errors import RunError
from art_unsloth.training import guard
from art_unsloth.training.guard import guard_sampler
from tests.plain_grpo import random_adapter

PROMPT = list(range(40, 80))


class Faulty:
    """A real sampler that takes up a distorted copy of the adapter."""

    def __init__(self, backend, distort):
        self.backend, self.distort = backend, distort
        self.sample = backend.sampler.sample

    @contextmanager
    def session(self):
        model = self.backend.model
        distorted = self.distort(adapter.snapshot(model))
        with adapter.swapped(model, distorted), self.backend.sampler.session():
            yield


def scaled(factor):
    return lambda weights: {n: w * (factor if "lora_B" in n else 1) for n, w in weights.items()}


def stuck_on_the_first():
    seen = []
    return lambda weights: (seen.append(weights), seen[0])[1]


@pytest.fixture(
    params=[
        "tiny_qwen",
        pytest.param("smol", marks=pytest.mark.slow),
    ]
)
def built(request, portable):
    config, backend = portable(request.getfixturevalue(request.param), model__dtype="auto")
    return backend, backend.make_trainer(config)


def test_it_passes_a_healthy_sampler_and_stops_each_faulty_one(built):
    backend, trainer = built
    adapter.assign(backend.model, own := random_adapter(backend.model, 0, 0.001))
    result = guard_sampler(backend.sampler, trainer, PROMPT)
    assert result.gap < result.tolerance / 2
    for distort in (scaled(0), scaled(0.5), stuck_on_the_first()):
        with pytest.raises(RunError, match="not using the adapter"):
            guard_sampler(Faulty(backend, distort), trainer, PROMPT)
    assert all(own[name].equal(w) for name, w in adapter.parameters(backend.model).items())


def test_rounding_raises_no_alarm_where_the_test_adapter_came_out_weak(
    portable, tiny_qwen, monkeypatch
):
    config, backend = portable(tiny_qwen)
    trainer = backend.make_trainer(config)
    monkeypatch.setattr(guard, "_WANTED_EFFECT", 0.05)
    rounding = 1.2 * guard_sampler(backend.sampler, trainer, PROMPT).tolerance

    def sample(*arguments):
        exact = backend.sampler.sample(*arguments)
        return [replace(each, logprobs=[x - rounding for x in each.logprobs]) for each in exact]

    rounded = SimpleNamespace(session=backend.sampler.session, sample=sample)
    assert guard_sampler(rounded, trainer, PROMPT).gap == pytest.approx(rounding, rel=0.01)
