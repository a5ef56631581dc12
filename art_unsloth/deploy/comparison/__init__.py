"""`eval`: two models on the same tasks, through the episodes and rewards of training."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from art_unsloth.backends.start_adapter import StartAdapter
from art_unsloth.config import Config
from art_unsloth.deploy.comparison.report import summarise
from art_unsloth.deploy.comparison.tasks import unseen_job
from art_unsloth.errors import InputError
from art_unsloth.rewards.building import closing_models
from art_unsloth.runs.step_log import Row
from art_unsloth.runs.trained import Trained
from art_unsloth.training.evaluation import evaluate
from art_unsloth.training.failures import explaining_failures
from art_unsloth.training.job import Job
from art_unsloth.training.loading import load_model
from art_unsloth.training.terminal import show_log_messages
from art_unsloth.training.workload import NOTHING_GIVEN, Given

logger = logging.getLogger(__name__)

DEFAULT_SAMPLES = 4


def compare_models(
    trained: Trained,
    against: Trained | None = None,
    given: Given = NOTHING_GIVEN,
    overrides: Mapping[str, Any] | None = None,
    samples: int = DEFAULT_SAMPLES,
    pass_score: float = 1.0,
) -> dict[str, Any]:
    """Against the base model, unless another adapter of it is given."""
    if samples < 1:
        raise InputError(f"There cannot be {samples} samples of a task.", "Take 1 or more.")
    show_log_messages()
    config = trained.config(overrides)
    if against and (theirs := against.config().model.name) != (ours := trained.config().model.name):
        cause = f"{trained.name} adapts {ours}, and {against.name} adapts {theirs}."
        raise InputError(cause, "Evaluate each against its own base, with the same --eval-file.")
    sides = [against, trained]
    adapters = [StartAdapter.load(str(s.adapter), config.lora) if s else None for s in sides]
    _make_room(config, [each for each in adapters if each])
    notes: list[str] = []
    job, counted = unseen_job(
        config, given, [s for s in sides if s], "data.eval" in (overrides or {}), notes
    )
    for note in notes:
        logger.warning(note)
    names = [side.name if side else config.model.name for side in sides]
    samples = samples if job.sampling(config.eval.temperature).temperature else 1
    before, after = (
        [[rows[place] for place in counted] for rows in attempts]
        for attempts in _play_both(job, adapters, names, samples)
    )
    figures = summarise(before, after, job.metric, None if job.has_win_rate else pass_score)
    models = {"before": names[0], "after": names[1]}
    return {"models": models, **figures, "notes": notes}


def _make_room(config: Config, adapters: Sequence[StartAdapter]) -> None:
    """The model gets one adapter that can hold either."""
    widest = max((each.lora for each in adapters), key=lambda lora: lora.r)
    targets = sorted({name for each in adapters for name in each.lora.target_modules})
    config.lora = widest.model_copy(update={"target_modules": targets, "lora_dropout": 0.0})
    config.model.adapter = None


def _play_both(
    job: Job, adapters: Sequence[StartAdapter | None], names: Sequence[str], samples: int
) -> tuple[list[list[Row]], list[list[Row]]]:
    """For each side, the rows of each attempt."""
    config = job.config
    with ExitStack() as cleanup, explaining_failures(config):
        cleanup.enter_context(closing_models(job.rules.rewards))
        backend = load_model(job, cleanup)
        from art_unsloth.backends import adapter  # these import TRL, so after Unsloth
        from art_unsloth.training.guard import guard_sampler

        guard_sampler(backend.sampler, backend.make_trainer(config), job.probe_prompt())

        def attempts(side: int, baselines: Sequence[list[Row] | None]) -> list[list[Row]]:
            adapter.load_any(backend.model, adapters[side])
            played = []
            for attempt, baseline in enumerate(baselines):
                logger.info("%s: sample %d of %d.", names[side], attempt + 1, samples)
                played.append(evaluate(job, backend.sampler, baseline, attempt))
            return played

        before = attempts(0, [None] * samples)
        return before, attempts(1, before)
