"""Keeping a run's first evaluation true when a resume brings edited code or another judge.

The gain is measured from it, so a mended reward would otherwise pass for a better model.
"""

import logging
from typing import Any

from art_unsloth.errors import RunError
from art_unsloth.runs import files
from art_unsloth.runs.step_log import Row
from art_unsloth.training.evaluation import evaluate
from art_unsloth.training.stage import Workplace, read_evaluation
from art_unsloth.training.watch import Watch

logger = logging.getLogger(__name__)


def note_scorer(place: Workplace) -> None:
    """Call it before any stage, as the first to evaluate does so with this scorer."""
    folder = place.folder
    if not any(stage.evaluation(0).exists() for stage in (folder, folder.warm_start)):
        folder.record(scorer=_scorer(place))


def renew_baseline(place: Workplace) -> None:
    """Call it while the model holds the adapter that the run started from."""
    job, folder, scorer = place.job, place.folder, _scorer(place)
    is_measured = not job.eval_tasks or folder.evaluation(job.steps).exists()
    if is_measured or folder.info().get("scorer", scorer) == scorer:
        return
    if step := folder.last_checkpoint_step():
        rows = _evaluate_again(place)
        if not _is_scored_alike(read_evaluation(folder, 0), rows):
            folder.record(rescored_after=step)
            logger.warning("The scores have changed, so earlier evaluations no longer count.")
        files.write_json(folder.evaluation(0), rows)
    else:
        folder.record(rescored_after=0)
        folder.evaluation(0).unlink(missing_ok=True)
        folder.rewind(0)
    folder.record(scorer=scorer)


def _scorer(place: Workplace) -> dict[str, Any]:
    return {"code": place.folder.info()["code_sha256"], "judge": place.job.config.judge.model}


def _evaluate_again(place: Workplace) -> list[Row]:
    logger.info("Evaluating the run's start again, as its code or judge has changed.")
    with place.stop.safe_to_interrupt():
        rows = evaluate(place.job, place.backend.sampler)
        for alarm in Watch(place).judge_down():
            raise RunError(alarm.cause, alarm.fix)
    return rows


def _is_scored_alike(old: list[Row], new: list[Row]) -> bool:
    """By the replies that came out the same, as a GPU need not repeat them all."""
    same = [(a, b) for a, b in zip(old, new, strict=True) if a["completion"] == b["completion"]]
    return bool(same) and all(a["scores"] == b["scores"] for a, b in same)
