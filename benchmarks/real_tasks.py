"""What a run makes of a real file: `python -m benchmarks.real_tasks banking8`.

Each seed is the real command in a process of its own. Further options, such as --max-time 30m or
--set grpo.rescue=off, are passed on to it.
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path

from benchmarks.learning import train
from benchmarks.sides import ROOT

DATA = ROOT.parent / "shared" / "data"
EIGHT_LABELS = {
    *("card_arrival", "exchange_rate", "lost_or_stolen_card", "change_pin"),
    *("terminate_account", "request_refund", "age_limit", "atm_support"),
}
STAGES = ("warm_start", "grpo", "eval")


def task_options(name, scratch):
    if name == "gsm8k":
        model = ["--model", "HuggingFaceTB/SmolLM2-360M-Instruct"]
        length = ["--set", "grpo.max_completion_length=256"]
        return ["--train-file", DATA / "gsm8k" / "train.jsonl", *model, *length]
    file = DATA / "banking77" / "train.csv"
    if name == "banking8":
        with file.open(newline="", encoding="utf-8") as source:
            header, *rows = csv.reader(source)
        with (file := Path(scratch, "banking8.csv")).open("w", newline="", encoding="utf-8") as out:
            csv.writer(out).writerows([header, *(row for row in rows if row[1] in EIGHT_LABELS)])
    return ["--train-file", file]


def results(folder):
    if not (folder / "summary.json").exists():
        return {"stopped": json.loads((folder / "run.json").read_text())["error"]}
    summary = json.loads((folder / "summary.json").read_text())
    gains = {stage: summary[stage] for stage in STAGES if summary.get(stage)}
    shown = {
        stage: [gain[key] for key in ("n", "before", "after", "interval")]
        for stage, gain in gains.items()
    }
    return shown | {key: summary.get(key) for key in ("steps", "rescue", "retention", "alarms")}


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("task", choices=["banking8", "banking77", "gsm8k"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--keep", metavar="DIR", help="where to leave the runs")
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        options = [*task_options(arguments.task, scratch), *options]
        for seed in arguments.seeds:
            folder = Path(arguments.keep or scratch, str(seed))
            seconds, peak = train("smol-demo", seed, folder, options)
            row = {"seed": seed, "seconds": round(seconds), "peak_gib": round(peak, 2)}
            print(json.dumps(row | results(folder)), flush=True)


if __name__ == "__main__":
    main()
