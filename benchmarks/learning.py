"""How much a preset learns, on several seeds: `python -m benchmarks.learning smol-demo`.

Each seed is the real command in a process of its own. With --stock, the adapter is then loaded by
stock PEFT and run greedily by Transformers' `generate`, so that none of this package's model code
takes part in the second pair of scores. That needs a single-turn task.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import art_unsloth as au
from art_unsloth.rewards.scoring import score_groups
from benchmarks.sides import ROOT

BATCH = 16


def train(preset, seed, folder, more=()):
    """Seconds and peak GiB. A run that an alarm has stopped counts too."""
    options = ["--preset", preset, "--set", f"grpo.seed={seed}", "--output-dir", folder, *more]
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, ROOT / "train_agent.py", *options], stdout=2)
    _, status, usage = os.wait4(process.pid, 0)
    if status and not (folder / "alarms.jsonl").exists():
        sys.exit(f"The run with seed {seed} failed.")
    return time.perf_counter() - began, usage.ru_maxrss / 2**20


def results(folder):
    summary = json.loads((folder / "summary.json").read_text())
    last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    base = {"base": summary["warm_start"]["before"]} if "warm_start" in summary else {}
    tools = {key: value for key, value in last.items() if key.startswith("eval/tools")}
    return base | summary["eval"] | tools | {key: summary[key] for key in ("retention", "alarms")}


def stock_scores(folder):
    """Without the adapter and with it."""
    import torch
    from peft import AutoPeftModelForCausalLM
    from transformers import AutoTokenizer

    job = au.check(folder / "config.yaml").require_job()
    tokenizer = AutoTokenizer.from_pretrained(folder / "adapter", padding_side="left")
    model = AutoPeftModelForCausalLM.from_pretrained(folder / "adapter", dtype=torch.float32)
    length = job.decoding.max_completion_length

    def replies(tasks):
        inputs = tokenizer.apply_chat_template(
            [task.prompt for task in tasks],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        ids = model.generate(**inputs, max_new_tokens=length, do_sample=False)
        return tokenizer.decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    def score():
        starts = range(0, len(job.eval_tasks), BATCH)
        texts = [text for at in starts for text in replies(job.eval_tasks[at : at + BATCH])]
        groups = [[au.Rollout.of(*pair)] for pair in zip(job.eval_tasks, texts, strict=True)]
        score_groups(groups, job.rewards)
        return statistics.fmean(rollout.scores[job.metric] for (rollout,) in groups)

    with model.disable_adapter():
        before = score()
    return {"stock_before": before, "stock_after": score()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--stock", action="store_true")
    parser.add_argument("--keep", metavar="DIR", help="where to leave the runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folders = {seed: Path(arguments.keep or scratch, str(seed)) for seed in arguments.seeds}
        for seed, folder in folders.items():
            seconds, peak = train(arguments.preset, seed, folder)
            row = {"seed": seed, "seconds": round(seconds), "peak_gib": round(peak, 2)}
            print(json.dumps(row | results(folder)), flush=True)
        # Last, because a child's peak memory starts from that of this process.
        for seed, folder in folders.items() if arguments.stock else ():
            print(json.dumps({"seed": seed} | stock_scores(folder)), flush=True)


if __name__ == "__main__":
    main()
