import math
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from art_unsloth.backends import adapter, guard
from art_unsloth.backends.decoding import draw
from art_unsloth.backends.guard import guard_sampler
from art_unsloth.errors import RunError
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


def altered(backend, change):
    """The real sampler, with `change` applied to each log-prob."""

    def sample(*arguments):
        exact = backend.sampler.sample(*arguments)
        return [replace(each, logprobs=[change(x) for x in each.logprobs]) for each in exact]

    return SimpleNamespace(session=backend.sampler.session, sample=sample)


@pytest.fixture
def tiny(portable, tiny_qwen):
    config, backend = portable(tiny_qwen)
    return backend, backend.make_trainer(config)


def strength_of(model):
    return float(next(w for n, w in adapter.snapshot(model).items() if "lora_B" in n).std())


def test_the_limit_is_clear_of_rounding_where_the_test_adapter_came_out_weak(tiny, monkeypatch):
    backend, trainer = tiny
    monkeypatch.setattr(guard, "_WANTED_EFFECT", 0.02)
    assert guard_sampler(backend.sampler, trainer, PROMPT).tolerance > 0.1
    rounded = altered(backend, lambda x: x - 0.05)
    assert guard_sampler(rounded, trainer, PROMPT).gap == pytest.approx(0.05, rel=0.01)


@pytest.mark.parametrize("where", ["in the log-probs", "in the logits"])
@pytest.mark.parametrize(
    ("wanted_effect", "room"),
    [(0.05, 1.2), (0.8, 0.3)],
    ids=["a stronger adapter overflows", "the first adapter overflows"],
)
def test_a_test_adapter_that_overflows_stops_no_healthy_run_and_hides_no_fault(
    tiny, monkeypatch, where, wanted_effect, room
):
    backend, trainer = tiny
    monkeypatch.setattr(guard, "_WANTED_EFFECT", wanted_effect)
    ceiling, overflows = room * guard._calibrate(trainer, PROMPT), []

    def overflowing(sampler):
        def sample(requests, sampling):
            if strength_of(backend.model) < ceiling:
                return sampler.sample(requests, sampling)
            overflows.append(where)
            if where == "in the logits":
                draw(torch.full([1, 4], math.inf), sampling, [0.5])
            return altered(backend, lambda _: math.nan).sample(requests, sampling)

        return SimpleNamespace(session=sampler.session, sample=sample)

    result = guard_sampler(overflowing(backend.sampler), trainer, PROMPT)
    assert overflows and result.gap < result.tolerance
    with pytest.raises(RunError):
        guard_sampler(overflowing(Faulty(backend, scaled(0))), trainer, PROMPT)


def test_an_overflow_that_persists_is_named(tiny):
    backend, trainer = tiny
    with pytest.raises(RunError, match=r"model.dtype: .*overflow even with a weak") as raised:
        guard_sampler(altered(backend, lambda _: math.nan), trainer, PROMPT)
    assert "nan" not in str(raised.value)
