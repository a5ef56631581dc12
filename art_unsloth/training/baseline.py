"""Keeping the evaluations that a run reports true across a resume.

Whatever a reward imports, reads or calls may have changed since, and no checksum sees all of that.
So every resume evaluates the start again, and so too the best and the last adapter, as a mended
reward may differ only on a cheat that they have learned.
"""

import logging
from collections.abc import Sequence

from art_unsloth.errors import RunError
from art_unsloth.runs import files
from art_unsloth.runs.step_log import Row
from art_unsloth.training.evaluation import evaluate
from art_unsloth.training.stage import Workplace, read_evaluation
from art_unsloth.training.watch import Watch
from art_unsloth.types import Reward

logger = logging.getLogger(__name__)


def renew_baseline(place: Workplace) -> None:
    """Call it while the model holds the adapter that the run started from."""
    job, folder = place.job, place.folder
    if not (first := evaluate_again(place)):
        return
    renewed = {0: first}
    reported = {folder.best_step(): folder.best, job.steps: folder.checkpoint(job.steps)}
    for step, weights in reported.items():
        if step and folder.evaluation(step).exists() and not folder.is_outdated(step):
            with place.holding(weights):
                renewed[step] = evaluate_again(place, step, first)
    if not all(
        _is_scored_alike(read_evaluation(folder, step), rows, job.rules.rewards)
        for step, rows in renewed.items()
    ):
        logger.warning("The scores have changed, so earlier evaluations no longer count.")
        step = folder.last_checkpoint_step()
        folder.record(rescored_after=min(step, job.steps - 1))
        for stale in {0, job.steps}:
            if folder.evaluation(stale).exists():
                folder.keep_evaluation(f"replaced-step-{stale}", read_evaluation(folder, stale))
        if step in (0, job.steps):  # the loop evaluates there again, and logs that
            folder.evaluation(step).unlink(missing_ok=True)
            folder.rewind(step)
    for step, rows in renewed.items():
        if folder.evaluation(step).exists() and not folder.is_outdated(step):
            files.write_json(folder.evaluation(step), rows)


def evaluate_again(place: Workplace, step: int = 0, first: list[Row] | None = None) -> list[Row]:
    """Nothing, unless an earlier process evaluated this step of the stage."""
    if not (place.job.eval_tasks and place.folder.evaluation(step).exists()):
        return []
    logger.info("Evaluating step %d again, so that the same code gives all the scores.", step)
    with place.stop.safe_to_interrupt():
        rows = evaluate(place.job, place.backend.sampler, first)
        for alarm in Watch(place).judge_down():
            raise RunError(alarm.cause, alarm.fix)
    return rows


def _is_scored_alike(old: list[Row], new: list[Row], rewards: Sequence[Reward]) -> bool:
    """By the replies that came out the same, as a GPU need not repeat them all, nor a judge."""
    if any(old[0].get(key) != new[0].get(key) for key in ("decoding", "judge")):
        return False
    same = [(a, b) for a, b in zip(old, new, strict=True) if a["completion"] == b["completion"]]
    return bool(same) and all(
        a["scores"].get(reward.name) == b["scores"][reward.name]
        for a, b in same
        for reward in rewards
        if not reward.model
    )
