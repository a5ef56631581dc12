"""How near `probe` comes to a run's real time: `python -m benchmarks.probe_time smol-demo`."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.learning import train
from benchmarks.sides import ROOT

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("preset")
    parser.add_argument("--keep", metavar="DIR", help="where to leave the run")
    arguments, options = parser.parse_known_args()
    command = [sys.executable, ROOT / "train_agent.py", "probe", "--json"]
    began = time.perf_counter()
    found = json.loads(subprocess.check_output([*command, "--preset", arguments.preset, *options]))
    probing, said = time.perf_counter() - began, found["seconds_per_run"]
    with tempfile.TemporaryDirectory() as scratch:
        seconds, _ = train(arguments.preset, 0, Path(arguments.keep or scratch, "run"), options)
    print(
        f"{arguments.preset}: probe took {probing:.0f} s and said {said:.0f} s. "
        f"The run took {seconds:.0f} s, so it was off by {said / seconds - 1:+.0%}."
    )
