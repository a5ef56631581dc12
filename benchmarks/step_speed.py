"""A GRPO step on the CPU, beside stock TRL: `python benchmarks/step_speed.py`.

Both sides train SmolLM2-135M-Instruct with rank 16 on all projections, on the same 2 prompts a
step with 8 generations each and at most 64 new tokens. Each runs in a process of its own, one
after the other. The first step warms up and is left out.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

import art_unsloth as au  # noqa: E402
from art_unsloth.backends.hardware import cpu_has_fast_bfloat16  # noqa: E402
from art_unsloth.tasks import BUILT_IN_TASKS  # noqa: E402
from art_unsloth.training.schedule import Schedule  # noqa: E402

BASELINE = "trl==1.14.2"  # the last release that trains on a CPU
BASELINE_FOLDER = ROOT / ".baseline"
# Keeping freed memory saves glibc's round trips to the kernel. Both sides get it.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}


def settings(steps):
    changes = {"grpo.max_steps": steps, "grpo.save_steps": steps, "eval.size": 0}
    changes |= {"model.device": "cpu", "wandb.mode": "disabled", "grpo.max_completion_length": 64}
    changes |= {"grpo.per_device_train_batch_size": 16, "grpo.gradient_accumulation_steps": 1}
    # So low that the lengths stay alike on both sides.
    return au.load_config("smol-demo", changes | {"grpo.learning_rate": 1e-6})


def tasks():
    return BUILT_IN_TASKS["addition"].generate(100, au.Config().data, held_out=False)


def never_dead(completions, **_):
    """Every group has a spread, so that no side can skip work."""
    return [float(index % 8) for index in range(len(completions))]


def time_ours(steps, scratch):
    au.train(settings(steps), tasks=tasks(), rewards=[never_dead], output_dir=scratch)
    rows = map(json.loads, (scratch / "metrics.jsonl").read_text().splitlines())
    return [(r["time/sampling"], r["step_time"], r["completions/mean_length"]) for r in rows]


def time_trl(steps, scratch):
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    config, sampling, ends = settings(steps), [], []

    class Timed(GRPOTrainer):
        def _generate(self, *arguments, **options):
            began = time.perf_counter()
            result = super()._generate(*arguments, **options)
            sampling.append(time.perf_counter() - began)
            return result

    class Clock(TrainerCallback):
        def on_train_begin(self, *_, **__):
            ends.append(time.perf_counter())

        on_step_end = on_train_begin

    dtype = torch.bfloat16 if cpu_has_fast_bfloat16() else torch.float32
    prompts = [task.prompt for task in Schedule(tasks(), 0).take(0, 2 * steps)]
    trainer = Timed(
        AutoModelForCausalLM.from_pretrained(config.model.name, dtype=dtype),
        reward_funcs=never_dead,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        peft_config=LoraConfig(task_type="CAUSAL_LM", **config.lora.model_dump()),
        callbacks=[Clock()],
        args=GRPOConfig(
            str(scratch),
            per_device_train_batch_size=16,
            num_generations=8,
            max_completion_length=64,
            learning_rate=config.grpo.learning_rate,
            max_steps=steps,
            shuffle_dataset=False,
            use_cpu=True,
            bf16=dtype == torch.bfloat16,
            gradient_checkpointing=False,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        ),
    )
    trainer.train()
    lengths = [row["completions/mean_length"] for row in trainer.state.log_history[:-1]]
    return [(sampling[i], ends[i + 1] - ends[i], lengths[i]) for i in range(steps)]


def measure(side, steps):
    environment = os.environ | MALLOC
    if side == "trl":
        environment["PYTHONPATH"] = str(BASELINE_FOLDER)
    command = [sys.executable, __file__, "--side", side, "--steps", str(steps)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def install_baseline():
    if not (BASELINE_FOLDER / "trl").is_dir():
        install = ["install", "-q", "--no-deps", "--target", BASELINE_FOLDER, BASELINE]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5, help="timed steps")
    parser.add_argument("--side", choices=["ours", "trl"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        with tempfile.TemporaryDirectory() as scratch:
            timer = time_ours if arguments.side == "ours" else time_trl
            rows = timer(arguments.steps + 1, Path(scratch))[1:]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(json.dumps([*map(statistics.fmean, zip(*rows, strict=True)), peak]))
        return
    install_baseline()
    theirs, ours = (measure(side, arguments.steps) for side in ("trl", "ours"))
    print(f"{os.cpu_count()} cores, {'bfloat16' if cpu_has_fast_bfloat16() else 'float32'}")
    print(f"{'':12} {'sampling s':>10} {'step s':>8} {'tokens':>8} {'peak GiB':>9}")
    for name, row in ((BASELINE, theirs), ("art-unsloth", ours)):
        print("{:12} {:10.2f} {:8.2f} {:8.1f} {:9.2f}".format(name, *row))
    print(f"{'speed-up':12} {theirs[0] / ours[0]:10.2f} {theirs[1] / ours[1]:8.2f}")


if __name__ == "__main__":
    main()
