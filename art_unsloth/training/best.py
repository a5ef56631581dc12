"""The best adapter by periodic evaluation.

The best of many noisy scores is too high. So every other task chooses, and the rest measure.
"""

from typing import Any

from art_unsloth.runs import files
from art_unsloth.runs.folder import SELECTION
from art_unsloth.training.evaluation import choosing_half, compare, measuring_half
from art_unsloth.training.seen import is_among, read_seen, record_seen
from art_unsloth.training.stage import Stage, Workplace, read_evaluation


def keep_if_best(place: Workplace, stage: Stage) -> None:
    """Call it after an evaluation."""
    job, folder = place.job, place.folder
    if not (job.config.eval.every and stage.step and len(job.eval_tasks) > 1):
        return
    rows = choosing_half(read_evaluation(folder, stage.step))
    score, best = compare(rows, rows, job.metric)["after"], folder.selection()
    if score is None or (best and score <= best["score"] and not folder.is_outdated(best["step"])):
        return
    stage.save()  # so that no resume goes back to before this step
    with files.whole_folder(folder.best) as partial:
        place.write_adapter(partial)
        record_seen(partial, job, choosing_half(job.eval_tasks))
        selection = {"step": stage.step, "score": score, "n": len(rows)}
        files.write_json(partial / SELECTION, selection)


def report_best(place: Workplace) -> dict[str, Any] | None:
    if not (selection := place.folder.selection()) or place.folder.is_outdated(selection["step"]):
        return None
    seen = read_seen(place.folder.best)  # a copy of a task that chose cannot measure either
    tasks = measuring_half(list(enumerate(place.job.eval_tasks)))
    counted = [index for index, task in tasks if not is_among(task, seen)]
    evaluations = (read_evaluation(place.folder, step) for step in (0, selection["step"]))
    before, after = ([rows[index] for index in counted] for rows in evaluations)
    return {
        "step": selection["step"],
        "selection": {"score": selection["score"], "n": selection["n"]},
        "eval": compare(before, after, place.job.metric),
    }
