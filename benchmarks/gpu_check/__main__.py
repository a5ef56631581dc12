"""Check training on this machine's GPU, and write one JSON report."""

import argparse
import json
import os
import re
import sys
import tempfile
from pathlib import Path

from art_unsloth.backends.hardware import Gpu, nvidia_gpus, showing
from benchmarks.gpu_check.packing import pack
from benchmarks.gpu_check.parts import all_parts, narrowed
from benchmarks.gpu_check.running import run_parts

PRETEND_GPU = Gpu("a CPU that pretends to be a T4", 15, 7.5, "580")


def main():
    parser = argparse.ArgumentParser(prog="benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--pack", type=Path, metavar="DIR", help="pack it for another machine")
    parser.add_argument("--report", type=Path, default=Path("gpu_check.json"))
    parser.add_argument("--only", type=re.compile, default="", help="parts whose name matches")
    parser.add_argument("--minutes", type=float, default=7.5, help="end after this long")
    parser.add_argument("--pretend", action="store_true", help="rehearse it, tiny, on the CPU")
    arguments = parser.parse_args()
    if arguments.pack:
        return pack(arguments.pack)
    gpu = PRETEND_GPU if arguments.pretend else next(iter(nvidia_gpus()), None)
    if gpu is None:
        parser.error("nvidia-smi shows no GPU. --pretend rehearses the check without one.")
    if not arguments.pretend:
        os.environ.update(showing([gpu]))  # the stock trainers would take every GPU
    if not (parts := narrowed(all_parts(gpu, arguments.pretend), arguments.only)):
        parser.error("No part's name matches --only.")

    report = {"gpu": gpu.name, "is_rehearsal": arguments.pretend, "parts": {}}
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        seconds = 60 * arguments.minutes
        for name, result in run_parts(parts, gpu, Path(folder), seconds, arguments.pretend):
            report["parts"][name] = result
            arguments.report.write_text(json.dumps(report, indent=1))  # a cut check keeps these
            print(f"{result['status']:8}{name}: {result['summary']}", flush=True)
    print(f"The report is in {arguments.report}.")
    sys.exit(any(part["status"] not in ("ok", "skipped") for part in report["parts"].values()))


if __name__ == "__main__":
    main()
