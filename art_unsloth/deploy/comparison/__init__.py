"""`eval`: two models on the same tasks, through the episodes and rewards of training."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

from art_unsloth.backends.model_info import StartAdapter
from art_unsloth.config import Config
from art_unsloth.config.schema import FROM_PYTHON
from art_unsloth.deploy.comparison.report import by_column, pass_at_k, require_column, summarise
from art_unsloth.deploy.comparison.tasks import unseen_job
from art_unsloth.errors import InputError
from art_unsloth.rewards.building import closing_models
from art_unsloth.runs.step_log import Row
from art_unsloth.runs.trained import Trained
from art_unsloth.training.evaluation.held_out import evaluate, evaluate_constant, knowing_spans
from art_unsloth.training.failures import explaining_failures
from art_unsloth.training.job import Job
from art_unsloth.training.job.workload import NO_OBJECTS, PythonObjects
from art_unsloth.training.run import load_model
from art_unsloth.training.terminal import show_log_messages
from art_unsloth.types import Decoding

logger = logging.getLogger(__name__)

_SAMPLES = 4  # of each task, where the models are not run greedily

Sides = tuple[list[Row], list[Row]]  # before and after


def compare_models(
    trained: Trained,
    against: Trained | None = None,
    objects: PythonObjects = NO_OBJECTS,
    overrides: Mapping[str, Any] | None = None,
    samples: int | None = None,
    pass_score: float = 1.0,
    by: str | None = None,
) -> dict[str, Any]:
    """Against the base model, unless another adapter of it is objects."""
    if samples is not None and samples < 1:
        raise InputError(f"There cannot be {samples} samples of a task.", "Take 1 or more.")
    show_log_messages()
    config = trained.config(overrides)
    if against:
        _require_same_base(trained, against)
    sides = [against, trained]
    adapters = [StartAdapter.load(str(s.adapter), config.lora) if s else None for s in sides]
    _make_room(config, [each for each in adapters if each])
    notes: list[str] = []
    changed = _dotted_keys(overrides or {})
    job, counted = unseen_job(config, objects, [s for s in sides if s], changed, notes)
    job = knowing_spans(job, trained.folder)
    if by is not None:
        require_column(job.eval_tasks, by)
    for note in notes:
        logger.warning(note)
    names = [side.name if side else config.model.name for side in sides]
    rounds = _rounds(job, samples)
    played, constant = _play_both(job, rounds, adapters, names)

    def kept(rows: list[Row]) -> list[Row]:
        return [
            rows[start + i] for start in range(0, len(rows), len(job.eval_tasks)) for i in counted
        ]

    (before, after), (old, new) = (map(kept, played[index]) for index in (0, -1))
    decoding, attempts = rounds[-1]
    passes = pass_at_k(job, old, new, attempts, pass_score)
    result = {
        "models": {"before": names[0], "after": names[1]},
        "checkpoint": {"name": trained.adapter.name, "step": trained.step},
        "source": FROM_PYTHON
        if objects.eval_tasks is not None
        else " + ".join(dict.fromkeys(row["source"] for row in after)),
        **summarise(job, before, after, kept(constant) * rounds[0][1]),
        "samples": attempts,
        "pass_score": None if job.has_win_rate else pass_score,
        "pass_at_k": {} if job.has_win_rate else passes,
        "pass_at_k_decoding": asdict(decoding),
        **({} if by is None else {"by": by_column(job, before, after, by)}),
        "notes": notes,
    }
    try:
        rows = {"before": before, "after": after}
        record = trained.folder.keep_evaluation("eval", result | {"rows": rows})
        logger.info("This evaluation is kept in %s.", record)
    except OSError as error:  # the result is worth more than its record
        logger.warning("This evaluation cannot be kept in the run folder: %s.", error.strerror)
    return result


def _dotted_keys(overrides: Mapping[str, Any]) -> list[str]:
    """{"data": {"eval": ...}} changes data.eval too."""
    sections = {key: value for key, value in overrides.items() if isinstance(value, Mapping)}
    return [*overrides, *(f"{key}.{name}" for key, names in sections.items() for name in names)]


def _require_same_base(trained: Trained, against: Trained) -> None:
    ours, theirs = trained.config().model, against.config().model
    revisions = {ours.revision, theirs.revision} - {None}  # format 1 recorded none
    if ours.name != theirs.name or len(revisions) > 1:
        cause = f"{trained.name} adapts {ours.source}, and {against.name} adapts {theirs.source}."
        raise InputError(cause, "Evaluate each against its own base, with the same --eval-file.")


def _rounds(job: Job, samples: int | None) -> list[tuple[Decoding, int]]:
    """Each decoding with its attempts. The first gives the verdict, and the last pass@k."""
    if job.decoding.temperature:
        return [(job.decoding, samples or _SAMPLES)]
    if not samples or samples == 1 or job.has_win_rate:
        return [(job.decoding, 1)]
    return [(job.decoding, 1), (replace(job.decoding, **asdict(job.sampling())), samples)]


def _make_room(config: Config, adapters: Sequence[StartAdapter]) -> None:
    """The model gets one adapter that can hold either."""
    widest = max((each.lora for each in adapters), key=lambda lora: lora.r)
    targets = sorted({name for each in adapters for name in each.lora.target_modules})
    config.lora = widest.model_copy(update={"target_modules": targets, "lora_dropout": 0.0})
    config.model.adapter = None


def _play_both(
    job: Job,
    rounds: Sequence[tuple[Decoding, int]],
    adapters: Sequence[StartAdapter | None],
    names: Sequence[str],
) -> tuple[list[Sides], list[Row]]:
    """The rows of each round, attempt after attempt, and those of one constant answer."""
    config = job.config
    with ExitStack() as cleanup, explaining_failures(config):
        cleanup.enter_context(closing_models(job.rewards))
        backend = load_model(job, cleanup)
        from art_unsloth.backends import adapter  # these import TRL, so after Unsloth
        from art_unsloth.backends.guard import guard_sampler

        guard_sampler(backend.sampler, backend.make_trainer(config), job.check_prompt())

        played: list[Sides] = []
        count = len(job.eval_tasks)
        for decoding, attempts in rounds:
            sides: Sides = ([], [])
            played.append(sides)
            for side, rows in enumerate(sides):
                adapter.load_any(backend.model, adapters[side])
                for attempt in range(attempts):
                    logger.info(
                        "%s answers %s (%d of %d).", names[side], decoding, attempt + 1, attempts
                    )
                    baseline = sides[0][attempt * count :][:count] if side else None
                    rows += evaluate(
                        replace(job, decoding=decoding), backend.sampler, baseline, attempt
                    )
        return played, evaluate_constant(job, *(rows[:count] for rows in played[0]))
