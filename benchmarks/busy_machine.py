"""A step on the CPU, alone and beside busy programs: `python -m benchmarks.busy_machine`."""

import argparse
import os
import statistics
import subprocess
import sys
from contextlib import ExitStack

from benchmarks.sides import run_side


def step_seconds(steps, busy_programs):
    changes = {"grpo.max_steps": steps + 1, "grpo.learning_rate": 1e-8, "model.device": "cpu"}
    with ExitStack() as cleanup:
        for _ in range(busy_programs):
            program = subprocess.Popen([sys.executable, "-c", "while True: pass"])
            cleanup.enter_context(program)
            cleanup.callback(program.kill)
        rows, _ = run_side("ours", "smol-demo", changes, all_alive=True)
    return statistics.fmean(row["step"] for row in rows[1:])  # the first step warms up


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--programs", type=int, default=4)
    arguments = parser.parse_args()
    alone, busy = (step_seconds(arguments.steps, n) for n in (0, arguments.programs))
    fair = 1 + arguments.programs / os.cpu_count()
    print(f"{os.cpu_count()} cores: {alone:.1f} s alone, {busy:.1f} s beside the busy programs.")
    print(f"That is {busy / alone:.1f} times as long. A fair share would make it {fair:.1f} times.")


if __name__ == "__main__":
    main()
