"""Seconds to a held-out accuracy, beside stock TRL: `python -m benchmarks.time_to_accuracy`.

Both sides run smol-demo and save every few steps. The checkpoints are then evaluated in the same
way, so neither loading nor evaluation counts.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

import art_unsloth as au
from art_unsloth.training.evaluation.held_out import evaluate, evaluation_metrics
from art_unsloth.training.run import load_model
from benchmarks.sides import CPU_BASELINE, run_side


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accuracy", type=float, default=0.5)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--every", type=int, default=4)
    arguments = parser.parse_args()
    changes = {"grpo.max_steps": arguments.steps, "grpo.save_steps": arguments.every}
    changes |= {"grpo.save_total_limit": arguments.steps, "model.device": "cpu"}
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as cleanup:
        sides = {CPU_BASELINE: "trl-cpu", "art-unsloth": "ours"}
        runs = {
            s: run_side(s, "smol-demo", changes, folder=Path(scratch, s)) for s in sides.values()
        }
        job = au.check(au.load_config("smol-demo", changes)).require_job()
        backend = load_model(job, cleanup)
        from art_unsloth.backends import adapter

        for name, side in sides.items():
            for step in range(arguments.every, arguments.steps + 1, arguments.every):
                adapter.load(
                    backend.model, Path(scratch, side, "checkpoints", f"checkpoint-{step}")
                )
                accuracy = evaluation_metrics(evaluate(job, backend.sampler))["eval/correctness"]
                seconds = sum(row["step"] for row in runs[side][0][:step])
                print(f"{name:12} step {step:3} {seconds:6.0f} s  {accuracy:.0%}", flush=True)
                if accuracy >= arguments.accuracy:
                    break
            else:
                print(f"{name} did not reach {arguments.accuracy:.0%}.")


if __name__ == "__main__":
    main()
