"""The order of a run's stages, once the model is loaded. This imports TRL, so after Unsloth."""

import dataclasses
from typing import Any

from art_unsloth.backends import adapter
from art_unsloth.backends.link import Link
from art_unsloth.config.schema import WandbSettings
from art_unsloth.runs import files
from art_unsloth.runs.folder import ADAPTER_STEP
from art_unsloth.runs.wandb_log import WandbLog
from art_unsloth.training.baseline import evaluate_again, renew_baseline
from art_unsloth.training.loop import GrpoLoop
from art_unsloth.training.results import measure_results
from art_unsloth.training.seen import record_seen
from art_unsloth.training.stage import Workplace
from art_unsloth.training.supervised import train_supervised


def run_stages(place: Workplace, link: Link | None = None) -> dict[str, Any]:
    """Train to the end and save the adapter. Returns the comparisons for the summary."""
    job, folder = place.job, place.folder
    reach_start(place)
    renew_baseline(place)
    if job.kind == "sft":
        train_supervised(place)
    else:
        GrpoLoop(place, link).run()
    with place.stop.safe_to_interrupt():
        results = measure_results(place)
    with files.whole_folder(folder.adapter) as partial:
        place.write_adapter(partial)
        record_seen(partial, job, job.trained_tasks)  # for a copy that travels alone
        files.write_json(partial / ADAPTER_STEP, {"step": job.steps})
    return results


def reach_start(place: Workplace) -> None:
    """Each stage keeps a copy of the adapter that it starts from, as a resume needs it."""
    job, folder, model = place.job, place.folder, place.backend.model
    if job.warms_up:
        _warm_up(place)
    elif job.start and not folder.start_adapter.exists():
        adapter.load_start(model, job.start)
        _keep_as_start(place, has_learned_transcripts=False)
    if folder.start_adapter.exists():
        adapter.load(model, folder.start_adapter)


def _warm_up(place: Workplace) -> None:
    job, folder, own = place.job, place.folder, place.folder.warm_start
    own.path.mkdir(exist_ok=True)
    # Its steps would collide with GRPO's on W&B's axis.
    off = WandbSettings(mode="disabled")
    silent = WandbLog(off, folder=own.path, config={}, run_id="", logged_through=None)
    stage, is_done = (
        dataclasses.replace(place, folder=own, wandb=silent),
        folder.start_adapter.exists(),
    )
    if job.start and not is_done:
        adapter.load_start(place.backend.model, job.start)
        if not own.start_adapter.exists():
            _keep_as_start(stage, has_learned_transcripts=False)
    with stage.at_start():
        if rows := evaluate_again(stage):
            files.write_json(own.evaluation(0), rows)
    if not is_done:
        own.rewind(own.last_checkpoint_step())
        train_supervised(stage)
        _keep_as_start(place, has_learned_transcripts=True)


def _keep_as_start(place: Workplace, has_learned_transcripts: bool) -> None:
    with files.whole_folder(place.folder.start_adapter) as partial:
        place.write_adapter(partial)
        record_seen(partial, place.job, (), has_learned_transcripts)
