"""Results go to stdout, and nothing else does."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from art_unsloth.errors import excerpt
from art_unsloth.preflight.checking import Report
from art_unsloth.testtime.report import conclusions, problem_table
from art_unsloth.training.clock import OUT_OF_TIME
from art_unsloth.training.evaluation.verdict import (
    describe_conditions,
    describe_gain,
    describe_retention,
    direction,
)
from art_unsloth.training.rescue.report import describe_stages
from art_unsloth.training.run import RunResult
from art_unsloth.training.terminal import as_plain_text, program_name


@contextmanager
def chatter_to_stderr() -> Iterator[None]:
    """Libraries and users' rewards print as they please, and so do the programs they start."""
    sys.stdout.flush()
    results = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()  # for those who took hold of it earlier
        os.dup2(results, 1)
        os.close(results)


def aligned(table: list[list[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = ([label.ljust(first), *map(str.rjust, cells, widths)] for label, *cells in table)
    return [as_plain_text("  ".join(line)) for line in lines]


def describe_report(report: Report) -> str:
    facts = report.facts
    lines = [f"Model: {facts['model']}"] if "model" in facts else []
    if "thinking" in facts:
        lines.append(f"Thinking: {'on' if facts['thinking'] else 'off'}")
    if "tool_format" in facts:
        lines.append(f"Tool calls: in {facts['tool_format']}")
    if "backend" in facts:
        lines.append(f"Backend: {facts['backend']}, because {facts['backend_reason']}")
    if "training_tasks" in facts:
        lines.append(
            f"Tasks: {facts['training_tasks']} to train on, {facts['evaluation_tasks']} held out"
        )
    lines += describe_first_task(facts)
    if tools := facts.get("tools"):
        lines.append(f"Tools, which take {facts['tool_tokens']} tokens of every prompt:")
        lines += aligned([[f"  {name}", f"{count} tokens"] for name, count in tools.items()])
    if facts.get("coding_problems"):
        lines.append(f"Problems to adapt to: {facts['coding_problems']}")
    if "transcripts" in facts:
        lines.append(f"Warm start: {facts['transcripts']} transcripts, {facts['sft_steps']} steps")
    if facts.get("rewards"):
        lines.append("Rewards: " + ", ".join(f"{n} x {w:g}" for n, w in facts["rewards"].items()))
    if "memory" in facts:
        lines += _describe_plan(facts["memory"])
    if "fit" in facts and facts["memory"]["verdict"] == "tight":  # or else the problem says it
        lines.append(f"To fit: {facts['fit']['advice']}")
    lines += [f"Note: {note}" for note in report.notes]
    lines += [f"Problem: {problem}" for problem in report.problems]
    count = len(report.problems)
    lines.append(f"{count} problem{'s' * (count > 1)} found." if count else "No problems found.")
    return "\n".join(lines)


def describe_first_task(facts: dict[str, Any]) -> list[str]:
    if "first_task" not in facts:
        return []
    lines = ["The first task, as the model sees it:"]
    lines += [f"  | {line}" for line in facts["first_task"].splitlines()]
    if facts["first_answer"] is not None:
        lines.append(f"Its answer: {excerpt(facts['first_answer'], 200)}")
    if unused := facts["unused_columns"]:
        lines.append(f"Columns that are in neither the prompt nor the answer: {', '.join(unused)}")
    return [*map(as_plain_text, lines)]


def _describe_plan(plan: dict[str, Any]) -> list[str]:
    when = {"always": "", "sampling": "while sampling", "update": "during the update"}
    return [
        f"Trainable parameters: {plan['trainable_parameters']:,}",
        f"Memory on the {plan['backend']} backend: {plan['verdict']}; {plan['headline']}.",
        *(
            f"  {i['name']:22}{i['gib']:6.2f} GiB  {when[i['phase']]}".rstrip()
            for i in plan["items"]
        ),
    ]


def describe_result(result: RunResult) -> str:
    summary, folder = result.summary, shlex.quote(str(result.folder))
    if summary["kind"] == "adapt":
        table = aligned(problem_table(summary["problems"]))
        kept = f"Programs, triples and tasks: {result.folder / 'problems'}"
        return "\n".join([*table, "", *conclusions(summary), kept])
    lines = [f"Trained {summary['model']} for {summary['steps']} steps."]
    if not summary["steps"] and summary.get("rescue", {}).get("has_imitated"):
        lines = [f"Trained {summary['model']} by imitation alone."]
    lines += describe_stages(summary)
    lines += describe_conditions(summary["eval"])
    for source, comparison in summary.get("sources", {}).items():
        lines.append(describe_gain(comparison, f"held-out tasks of {source}"))
    if rewards := summary.get("rewards"):
        lines += [
            "That total is made of these:",
            *(f"  {describe_gain(x)}" for x in rewards.values()),
        ]
    lines += map(describe_gain, summary.get("fields", {}).values())
    if best := summary.get("best"):
        lines.append(
            f"Best checkpoint: step {best['step']}, chosen on {best['selection']['n']} of those "
            f"tasks. On the others, {describe_gain(best['eval'])}"
        )
    for source, comparison in summary.get("also", {}).items():
        lines.append(describe_gain(comparison, f"tasks of {source}"))
    if (retention := summary.get("retention")) and retention["worse"]:
        lines.append(describe_retention(retention))
    if memory := summary.get("memory"):
        planned = f", planned {memory['planned_gib']}" if memory["planned_gib"] else ""
        lines.append(f"Peak {memory['kind']}: {memory['measured_gib']} GiB{planned}.")
    if summary.get("alarms"):
        lines.append(f"Alarms, explained in alarms.jsonl: {', '.join(summary['alarms'])}")
    lines.append(f"Adapter: {result.adapter}")
    if summary["kind"] == "sft":
        setting = shlex.quote(f"model.adapter={result.adapter}")
        options = f"--model {shlex.quote(summary['model'])} --set {setting} --set sft.data=null"
        lines += ["Next, go on with GRPO, adding your --preset or --config:"]
        return as_plain_text("\n".join([*lines, f"  {program_name()} {options}"]))
    return as_plain_text("\n".join([*lines, *_describe_next(summary, folder)]))


def _describe_next(summary: dict[str, Any], folder: str) -> list[str]:
    """More steps are only worth advising if these have helped."""
    gain = (
        summary.get("grpo") if "warm_start" in summary and "rescue" in summary else summary["eval"]
    )
    diagnosis = summary.get("diagnosis") or {"plan": "grpo"}
    has_risen = (
        gain["after"] > gain["before"] if gain and gain["n"] else diagnosis["plan"] == "grpo"
    )
    was_kept = summary.get("rescue", {}).get("kept_step", True)
    use = f"Use it with `eval`, `export` or `serve` on {folder}"
    if "warm_start_cut" in summary:
        return [f"{use}. A new run with a longer --max-time would probably do better."]
    if has_risen and was_kept and summary.get("ended_early", OUT_OF_TIME) == OUT_OF_TIME:
        steps = "" if "ended_early" in summary else f" --max-steps {2 * summary['steps']}"
        return [f"{use}, or train it for longer:", f"  {program_name()} --resume {folder}{steps}"]
    if direction(summary["eval"]) > 0 if summary["eval"] else "rescue" in summary:
        return [f"{use}."]
    if diagnosis["plan"] != "grpo":
        return [f"More steps are unlikely to help. {diagnosis['advice']}"]
    return ["Its score has not risen. `sweep` tries other learning rates, and `audit` the rewards."]
