"""The best adapter by periodic evaluation.

The best of many noisy scores is too high. So every other task chooses, and the rest measure.
"""

from collections.abc import Sequence
from typing import Any

from art_unsloth.backends.start_adapter import seen_tasks
from art_unsloth.runs import files
from art_unsloth.runs.folder import SELECTION
from art_unsloth.runs.step_log import Row
from art_unsloth.training.evaluation import choosing_half, measuring_half
from art_unsloth.training.seen import record_seen, unseen_places
from art_unsloth.training.stage import Stage, Workplace, read_evaluation
from art_unsloth.training.verdict import compare


def keep_if_best(place: Workplace, stage: Stage) -> None:
    """Call it after an evaluation."""
    job, folder = place.job, place.folder
    if not (job.config.eval.every and stage.step and len(job.eval_tasks) > 1):
        return
    first, rows = (choosing_half(read_evaluation(folder, step)) for step in (0, stage.step))
    score, best = compare(first, rows, job.metric, job.rules.rewards)["after"], folder.selection()
    if score is None or (best and score <= best["score"] and not folder.is_outdated(best["step"])):
        return
    stage.save()  # so that no resume goes back to before this step
    with files.whole_folder(folder.best) as partial:
        place.write_adapter(partial)
        record_seen(partial, job, [*job.trained_tasks, *choosing_half(job.eval_tasks)])
        selection = {"step": stage.step, "score": score, "n": len(rows)}
        files.write_json(partial / SELECTION, selection)


def report_best(place: Workplace, constant: Sequence[Row]) -> dict[str, Any] | None:
    if not (selection := place.folder.selection()) or place.folder.is_outdated(selection["step"]):
        return None
    job = place.job
    # A copy of a task that chose cannot measure either.
    unseen = set(unseen_places(job, job.eval_tasks, seen_tasks(place.folder.best)))
    counted = [index for index in measuring_half(range(len(job.eval_tasks))) if index in unseen]
    evaluations = [read_evaluation(place.folder, step) for step in (0, selection["step"])]
    before, after, constant = (
        [rows[index] for index in counted if rows] for rows in (*evaluations, constant)
    )
    return {
        "step": selection["step"],
        "selection": {"score": selection["score"], "n": selection["n"]},
        "eval": compare(before, after, job.metric, job.rules.rewards, constant),
    }
