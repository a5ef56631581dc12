"""Run folders written by hand, as the dashboard finds them."""

from art_unsloth.runs import files
from art_unsloth.runs.folder import RunFolder


def write_run(path, steps_taken=3, **info):
    folder = RunFolder(path)
    path.mkdir(parents=True)
    folder.config.write_text("extends: smol-demo\n")
    usual = {"status": "stopped", "steps": 10, "pid": 0, "started": "2026-01-01T00:00:00+00:00"}
    folder.record(**usual | info)
    for step in range(1, steps_taken + 1):
        folder.log_metrics(step, {"reward": step / 10, "step_time": 2.0})
    return folder


def rollout(step, group=0, total=0.0, text="An answer.", **changes):
    return {
        "step": step,
        "group": group,
        "prompt": [{"role": "user", "content": "What is 2 + 2?"}],
        "completion": [{"role": "assistant", "content": text}],
        "answer": "4",
        "scores": {"correctness": total},
        "reasons": {},
        "total": total,
        "advantage": 0.0,
        "stop_reason": "done",
        "tokens": 3,
        "info": {},
    } | changes


def write_rollouts(folder, *rows):
    files.append_rows(folder.rollouts, rows)
