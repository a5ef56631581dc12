"""What each stage of a finished run did, in words."""

from collections.abc import Iterator
from typing import Any

from art_unsloth.training.evaluation.verdict import describe_gain, direction
from art_unsloth.training.rescue.teacher import describe_usage


def describe_stages(summary: dict[str, Any]) -> Iterator[str]:
    rescue = summary.get("rescue") or {}
    if reason := summary.get("ended_early"):
        yield f"{'It ended early' if summary['steps'] else 'GRPO was left out'}, as {reason}."
    if rescue.get("teacher"):
        yield describe_usage(rescue["teacher"])
    if rescue.get("plan") == "hints":
        yield "Tasks that were too hard got hints in training. The evaluation saw none."
    if cut := summary.get("warm_start_cut"):
        yield f"The time limit ended the warm start at step {cut['step']} of {cut['steps']}."
    if rescue.get("is_warm_start_undone"):
        yield "The warm start lowered the validation score, so it was undone."
    elif "warm_start" in summary:
        yield f"Warm start: {describe_gain(summary['warm_start'])}"
    if "warm_start" in summary and (grpo := summary.get("grpo") if rescue else summary["eval"]):
        yield f"GRPO: {describe_gain(grpo)}"
        if grpo["n"] and direction(grpo) <= 0 and not rescue.get("is_warm_start_undone"):
            yield "GRPO added nothing that can be shown over supervised training alone."
    if summary["steps"] and rescue.get("kept_step") == 0:
        yield "GRPO lowered the validation score, so the adapter is the one from before it."
    if "warm_start" not in summary:
        yield describe_gain(summary["eval"])
    elif rescue and summary["steps"]:
        yield f"In all: {describe_gain(summary['eval'])}"
