"""A run's evaluations, its best adapter, and the gains that it reports at its end."""

import logging
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from art_unsloth.backends.model_info import seen_tasks
from art_unsloth.rewards.building import closing_models, judge_of
from art_unsloth.runs import files
from art_unsloth.runs.files import Row
from art_unsloth.runs.folder import ADAPTER_STEP, BEST, SELECTION
from art_unsloth.training.alarms import judge_down
from art_unsloth.training.evaluation import retention
from art_unsloth.training.evaluation.classes import classes
from art_unsloth.training.evaluation.held_out import (
    choosing_half,
    evaluate,
    evaluate_constant,
    evaluation_metrics,
    knowing_spans,
    measuring_half,
    unseen_places,
)
from art_unsloth.training.evaluation.validation import validate, validation_score
from art_unsloth.training.evaluation.verdict import Comparison, compare, direction, parts
from art_unsloth.training.job import Job
from art_unsloth.training.job.regression_sets import RegressionSet
from art_unsloth.training.run import Run
from art_unsloth.types import Reward

logger = logging.getLogger(__name__)


def evaluate_step(run: Run, measure: Callable[[], list[Row]] | None = None) -> None:
    """Evaluate the current weights, unless that is done. `measure` replaces playing the tasks."""
    folder, step = run.folder, run.step
    if not folder.evaluation(step).exists():
        logger.info("Evaluating on the held-out tasks.")
        with run.interruptible():
            rows = measure() if measure else _play(run, folder.read_evaluation(0) if step else None)
        metrics = evaluation_metrics(rows, run.job.rewards)
        folder.log_metrics(step, metrics)
        folder.evaluations.mkdir(exist_ok=True)
        files.write_json(folder.evaluation(step), rows)
        run.wandb.log_evaluation(step, metrics)
        shown = ", ".join(f"{k.removeprefix('eval/')} {value:.3f}" for k, value in metrics.items())
        logger.info("Held out, at step %d: %s", step, shown)
    if run.job.kind == "grpo" and run.job.config.eval.every and step:
        _keep_if_best(run)


def _play(run: Run, baseline: list[Row] | None) -> list[Row]:
    began = time.perf_counter()
    rows = evaluate(run.job, run.backend.sampler, baseline)
    run.clock.note_evaluation(rows, began)
    if errors := [row["error"] for row in rows if "error" in row]:
        said = "%d of the %d held-out episodes ended in an error, and have no score. One cause: %s"
        logger.warning(said, len(errors), len(rows), statistics.mode(errors))
    # A resume must not find the scores of a judge that was down, and take them for a result.
    run.raise_alarms(judge_down(judge_of(run.job.rewards)))
    return rows


def _keep_if_best(run: Run) -> None:
    """The best of many noisy scores is too high, so half of the tasks choose and half measure."""
    job, folder = run.job, run.folder
    if len(job.eval_tasks) < 2:
        return
    first, rows = (choosing_half(folder.read_evaluation(step)) for step in (0, run.step))
    score, best = compare(first, rows, job.metric, job.rewards)["after"], folder.selection()
    if score is None or (best and score <= best["score"] and not folder.is_outdated(best["step"])):
        return
    run.save()  # so that no resume goes back to before this step
    seen = [*job.trained_tasks, *choosing_half(job.eval_tasks)]
    selection = {"step": run.step, "score": score, "n": len(rows)}
    run.keep_adapter(folder.best, seen, {SELECTION: selection})


def renew_baseline(run: Run) -> None:
    """Call it while the model holds the adapter that the run started from.

    Whatever a reward imports, reads or calls may have changed since the run stopped, and no
    checksum sees all of that. So a resume evaluates the start again. It also does so for the best
    and the last adapter, as a fixed reward may differ only on a cheat that they have learned.
    """
    job, folder = run.job, run.folder
    if not (first := evaluate_again(run)):
        return
    renewed = {0: first}
    step = folder.last_checkpoint_step()
    end = step if step == folder.info().get("ended_early_at") else job.steps
    reported = {folder.best_step(): folder.best, end: folder.checkpoint(end)}
    for step, weights in reported.items():
        if step and folder.evaluation(step).exists() and not folder.is_outdated(step):
            with run.backend.using_adapter(weights):
                renewed[step] = evaluate_again(run, step, first)
    stored = {step: folder.read_evaluation(step) for step in renewed}
    if not all(_is_scored_alike(stored[step], renewed[step], job.rewards) for step in renewed):
        logger.warning("The scores have changed, so earlier evaluations no longer count.")
        step = folder.last_checkpoint_step()
        folder.record(rescored_after=min(step, end - 1))
        for stale in {0, end}:
            if folder.evaluation(stale).exists():
                folder.keep_evaluation(f"replaced-step-{stale}", folder.read_evaluation(stale))
        if step in (0, end):  # the loop evaluates there again, and logs that
            folder.evaluation(step).unlink(missing_ok=True)
            folder.rewind(step)
    for step, rows in renewed.items():
        if folder.evaluation(step).exists() and not folder.is_outdated(step):
            files.write_json(folder.evaluation(step), rows)


def evaluate_again(run: Run, step: int = 0, first: list[Row] | None = None) -> list[Row]:
    """Nothing, unless an earlier process evaluated this step of the stage."""
    if not (run.doubts_evaluations and run.job.eval_tasks and run.folder.evaluation(step).exists()):
        return []
    logger.info("Evaluating step %d again, so that the same code gives all the scores.", step)
    with run.interruptible():
        return _play(run, first)


def _is_scored_alike(old: list[Row], new: list[Row], rewards: Sequence[Reward]) -> bool:
    """By the replies that came out the same, as a GPU need not repeat them all, nor a judge."""
    if any(old[0].get(key) != new[0].get(key) for key in ("decoding", "judge")):
        return False
    pairs = ((a, b) for a, b in zip(old, new, strict=True) if ("error" in a) == ("error" in b))
    same = [(a, b) for a, b in pairs if a["completion"] == b["completion"]]
    return bool(same) and all(
        a["scores"].get(reward.name) == b["scores"][reward.name]
        for a, b in same
        for reward in rewards
        if not reward.model
    )


def finish(run: Run) -> None:
    """Measure what the run has gained and what it has lost, and save its adapter."""
    job = knowing_spans(run.job, run.folder)
    # What the user had is the model before the warm start too.
    first = run.warm_start_stage() if job.warms_up else run
    with run.interruptible():
        kept = _step_to_keep(run)
        run.summary |= _gains(run, job, kept) if job.is_evaluated else {"eval": None}
        run.summary["retention"] = _retention(run, first) if job.config.eval.retention else None
        for number, also in enumerate(job.also, 1):
            run.summary.setdefault("also", {})[also.source] = _regression(also, number, run, first)
    run.keep_adapter(run.folder.adapter, job.trained_tasks, {ADAPTER_STEP: {"step": kept}})
    info = run.folder.info()
    run.summary["diagnosis"] = info.get("diagnosis_after_warm_start") or info.get("diagnosis")
    if cut := info.get("warm_start_cut"):
        run.summary["warm_start_cut"] = cut
    if job.is_rescued or job.has_hints:
        run.summary["rescue"] = {
            "plan": info["rescue"],
            "kept_step": kept,
            "is_warm_start_undone": "warm_start_undone" in info,
            "has_imitated": bool(info.get("imitated")) and "warm_start_undone" not in info,
            "teacher": info.get("teacher"),
        }


def _step_to_keep(run: Run) -> int:
    """A rescued run goes back to its warm start, which is step 0, if GRPO validates worse."""
    if run.job.is_rescued and run.step:
        warm, last = validation_score(run.folder, 0), validate(run)
        if warm is not None and last is not None and last < warm:
            run.backend.load_adapter(run.folder.start_adapter)
            return 0
    return run.step


def _gains(run: Run, job: Job, kept: int) -> dict[str, Any]:
    before, after = (run.folder.read_evaluation(step) for step in (0, run.step))
    if constant := evaluate_constant(job, before, after):
        _keep(run, "constant", constant)
    gains = {"eval": compare(before, after, job.metric, job.rewards, constant)}
    gains |= parts(before, after, job.metric, job.rewards) | classes(job, before, after)
    if job.has_win_rate:
        gains["eval"]["win_rate"] = gains["eval"]["after"]
    elif job.warms_up:  # kept apart, so that its gain is never taken for GRPO's
        cold = run.folder.warm_start.read_evaluation(0)
        gains["warm_start"] = compare(cold, before, job.metric, job.rewards, constant)
        if job.is_rescued:  # the user asked for one run, so its result covers both stages
            gains |= {"grpo": gains["eval"]} if run.step else {}
            final = after if kept else before
            gains["eval"] = compare(cold, final, job.metric, job.rewards, constant)
            gains |= parts(cold, final, job.metric, job.rewards) | classes(job, cold, final)
    if (best := run.folder.selection()) and not run.folder.is_outdated(best["step"]):
        # A copy of a task that chose the best adapter cannot measure it either.
        unseen = set(unseen_places(job, job.eval_tasks, seen_tasks(run.folder.best)))
        counted = [i for i in measuring_half(range(len(job.eval_tasks))) if i in unseen]
        sides = (before, run.folder.read_evaluation(best["step"]), constant)
        old, new, constant = ([rows[i] for i in counted if rows] for rows in sides)
        gains[BEST] = {
            "step": best["step"],
            "selection": {"score": best["score"], "n": best["n"]},
            "eval": compare(old, new, job.metric, job.rewards, constant),
        }
    return gains


def _retention(run: Run, first: Run) -> Comparison:
    logger.info("Asking general questions, to see whether the model has forgotten anything.")
    with first.at_start():
        before = retention.ask(run.job, run.backend.sampler)
    after = retention.ask(run.job, run.backend.sampler, before)
    sides = {"before": [x.as_row() for x in before], "after": [x.as_row() for x in after]}
    _keep(run, "retention", {"decoding": run.job.decoding.as_dict(), **sides})
    return retention.compare_answers(before, after)


def _regression(also: RegressionSet, number: int, run: Run, first: Run) -> Comparison:
    config, sampler = run.job.config.model_copy(deep=True), run.backend.sampler
    config.data.eval = also.source
    episode = replace(run.job.episode, env=also.env, rewards=also.rewards)
    job = replace(run.job, config=config, episode=episode, eval_tasks=also.tasks, split=also.split)
    logger.info("Evaluating on %s.", also.source)
    with closing_models(also.rewards):
        with first.at_start():
            before = evaluate(job, sampler)
        after = evaluate(job, sampler, before)
    _keep(run, f"also-{number}", {"before": before, "after": after})
    comparison = compare(before, after, also.metric, knowing_spans(job, run.folder).rewards)
    return comparison | {"worse": direction(comparison) < 0}


def _keep(run: Run, name: str, content: Row | list[Row]) -> None:
    run.folder.evaluations.mkdir(exist_ok=True)
    files.write_json(run.folder.evaluations / f"{name}-step-{run.step}.json", content)
