"""What a run reports once it has trained: its gain, and what else changed."""

import logging
from dataclasses import asdict, replace
from typing import Any

from art_unsloth.rewards.building import closing_models
from art_unsloth.runs import files
from art_unsloth.runs.folder import BEST
from art_unsloth.runs.step_log import Row
from art_unsloth.training import retention
from art_unsloth.training.best import report_best
from art_unsloth.training.evaluation import evaluate, evaluate_constant
from art_unsloth.training.regression_sets import RegressionSet
from art_unsloth.training.stage import Workplace, read_evaluation
from art_unsloth.training.verdict import Comparison, compare, direction, parts

logger = logging.getLogger(__name__)


def measure_results(place: Workplace) -> dict[str, Any]:
    """For the summary. The model holds the final adapter."""
    job = place.job.knowing_spans(place.folder)
    place = replace(place, job=job)
    # What the user had is the model before the warm start too.
    first = replace(place, folder=place.folder.warm_start) if job.warms_up else place
    results: dict[str, Any] = _gains(place) if job.is_evaluated else {"eval": None}
    results["retention"] = _retention(place, first) if job.config.eval.retention else None
    if job.also:
        numbered = enumerate(job.also, 1)
        results["also"] = {x.source: _regression(x, n, place, first) for n, x in numbered}
    return results


def _gains(place: Workplace) -> dict[str, Any]:
    job, folder, rewards = place.job, place.folder, place.job.rules.rewards
    before, after = (read_evaluation(folder, step) for step in (0, job.steps))
    if constant := evaluate_constant(job, before, after):
        _keep(place, "constant", constant)
    gains = {"eval": compare(before, after, job.metric, rewards, constant)}
    gains |= parts(before, after, job.metric, rewards)
    if job.has_win_rate:
        gains["eval"]["win_rate"] = gains["eval"]["after"]
    elif job.warms_up:
        # Kept apart, so that its gain is never GRPO's.
        cold = read_evaluation(folder.warm_start, 0)
        gains["warm_start"] = compare(cold, before, job.metric, rewards, constant)
    if best := report_best(place, constant):
        gains[BEST] = best
    return gains


def _retention(place: Workplace, first: Workplace) -> Comparison:
    job, sampler = place.job, place.backend.sampler
    logger.info("Asking general questions, to see whether the model has forgotten anything.")
    with first.at_start():
        before = retention.ask(job, sampler)
    after = retention.ask(job, sampler, before)
    sides = {"before": [x.as_row() for x in before], "after": [x.as_row() for x in after]}
    _keep(place, "retention", {"decoding": asdict(job.decoding), **sides})
    return retention.compare_answers(before, after)


def _regression(also: RegressionSet, number: int, place: Workplace, first: Workplace) -> Comparison:
    config, sampler = place.job.config.model_copy(deep=True), place.backend.sampler
    config.data.eval = also.source
    rules = replace(place.job.rules, env=also.env, rewards=also.rewards)
    job = replace(place.job, config=config, rules=rules, eval_tasks=also.tasks, split=also.split)
    logger.info("Evaluating on %s.", also.source)
    with closing_models(also.rewards):
        with first.at_start():
            before = evaluate(job, sampler)
        after = evaluate(job, sampler, before)
    _keep(place, f"also-{number}", {"before": before, "after": after})
    comparison = compare(before, after, also.metric, job.knowing_spans(place.folder).rules.rewards)
    return comparison | {"worse": direction(comparison) < 0}


def _keep(place: Workplace, name: str, content: Row | list[Row]) -> None:
    place.folder.evaluations.mkdir(exist_ok=True)
    files.write_json(place.folder.evaluations / f"{name}-step-{place.job.steps}.json", content)
