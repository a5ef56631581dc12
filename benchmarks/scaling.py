"""Time and memory at ten times the work, and the plan beside the measured peak.

`python -m benchmarks.scaling`. The steps are taken on a tiny model, so that bookkeeping shows.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.sides import ROOT, filler
from tests.tiny_models import save_tiny_model


def run(label, **changes):
    settings = {
        "eval.size": 0,
        "eval.retention": False,
        "grpo.max_steps": 2,
        "health.max_dead_steps": 0,
        "model.device": "cpu",
    }
    settings["rewards"] = [{"use": "length", "options": {"target": 1000, "unit": "characters"}}]
    settings |= {key.replace("__", "."): value for key, value in changes.items()}
    options = [f"--set={key}={json.dumps(value)}" for key, value in settings.items()]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, ROOT / "train_agent.py", "--preset=smol-demo", "--no-wandb"]
        began = time.perf_counter()
        subprocess.run(
            [*command, f"--output-dir={folder}", *options], check=True, capture_output=True
        )
        seconds = time.perf_counter() - began
        memory = json.loads(Path(folder, "summary.json").read_text())["memory"]
        rows = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        steps = [row["step_time"] for row in rows if "step_time" in row]
    last = steps[len(steps) // 2 :]
    print(
        f"{label:28}{seconds:6.1f} s in all {sum(last) / len(last):7.3f} s a step "
        f"{memory['measured_gib']:5.2f} GiB, planned {memory['planned_gib']:.2f}",
        flush=True,
    )


def main():
    with tempfile.TemporaryDirectory() as scratch:
        tiny = {"model__name": str(save_tiny_model(Path(scratch, "model"), "llama"))}
        tiny |= {"grpo__max_completion_length": 8, "grpo__curriculum": True}
        for count in (10_000, 100_000):
            rows = (
                json.dumps({"prompt": f"What is {n} + 1?", "answer": n + 1}) for n in range(count)
            )
            (file := Path(scratch, "tasks.jsonl")).write_text("\n".join(rows))
            run(f"{count:,} tasks", data__train=str(file), **tiny)
        for steps in (30, 300):
            run(f"{steps} steps", grpo__max_steps=steps, **tiny)
    run("prompts of 60 tokens")
    run("prompts of 600 tokens", data__system_prompt=filler(560))
    run("float32, rank 64", model__dtype="float32", lora__r=64)
    run(
        "360M in 4-bit, checkpointing",
        model__name="HuggingFaceTB/SmolLM2-360M-Instruct",
        model__load_in_4bit=True,
        model__gradient_checkpointing=True,
        grpo__max_completion_length=32,
    )


if __name__ == "__main__":
    main()
