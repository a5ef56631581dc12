"""The order of a run's stages, once the model is loaded. This imports TRL, so after Unsloth."""

import dataclasses
from typing import Any

from art_unsloth.backends import adapter
from art_unsloth.backends.link import Link
from art_unsloth.config.schema import WandbSettings
from art_unsloth.runs import files
from art_unsloth.runs.folder import ADAPTER_STEP, BEST
from art_unsloth.runs.wandb_log import WandbLog
from art_unsloth.training.baseline import note_scorer, renew_baseline
from art_unsloth.training.best import report_best
from art_unsloth.training.evaluation import compare
from art_unsloth.training.loop import GrpoLoop
from art_unsloth.training.stage import Workplace, read_evaluation
from art_unsloth.training.supervised import train_supervised


def run_stages(place: Workplace, link: Link | None = None) -> dict[str, Any]:
    """Train to the end and save the adapter. Returns the comparisons for the summary."""
    job, folder = place.job, place.folder
    note_scorer(place)
    reach_start(place)
    renew_baseline(place)
    if job.kind == "sft":
        train_supervised(place)
    else:
        GrpoLoop(place, link).run()
    with files.whole_folder(folder.adapter) as partial:
        place.write_adapter(partial)
        files.write_json(partial / ADAPTER_STEP, {"step": job.steps})
    if not job.is_evaluated or folder.is_outdated(job.steps):
        return {"eval": None}
    before, after = (read_evaluation(folder, step) for step in (0, job.steps))
    comparisons = {"eval": compare(before, after, job.metric)}
    if job.has_win_rate:
        comparisons["eval"]["win_rate"] = comparisons["eval"]["after"]
    elif job.kind == "grpo" and job.lessons and "rescored_after" not in folder.info():
        # Kept apart, so that its gain is never GRPO's.
        comparisons["warm_start"] = compare(
            read_evaluation(folder.warm_start, 0), before, job.metric
        )
    if best := report_best(place):
        comparisons[BEST] = best
    return comparisons


def reach_start(place: Workplace) -> None:
    """The run keeps a copy of the adapter that it starts from, as a resume needs the same one."""
    job, folder, model = place.job, place.folder, place.backend.model
    if folder.start_adapter.exists():
        adapter.load(model, folder.start_adapter)
        return
    if job.start:
        adapter.load_start(model, job.start)
    warms_up = job.kind == "grpo" and job.lessons
    if warms_up:
        own = folder.warm_start
        own.path.mkdir(exist_ok=True)
        own.rewind(own.last_checkpoint_step())
        # Its steps would collide with GRPO's on W&B's axis.
        off = WandbSettings(mode="disabled")
        silent = WandbLog(off, folder=own.path, config={}, run_id="", logged_through=None)
        train_supervised(dataclasses.replace(place, folder=own, wandb=silent))
    if job.start or warms_up:
        with files.whole_folder(folder.start_adapter) as partial:
            place.write_adapter(partial)
