"""Whether loading tasks takes time and memory in proportion to their number.

`python -m benchmarks.many_tasks` loads 100,000 and 1,000,000 short tasks from each format.
"""

import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

from art_unsloth.config.schema import DataSettings
from art_unsloth.data.sources import load_tasks

COUNTS = (100_000, 1_000_000)
HEADERS = {".jsonl": "", ".csv": "prompt,answer\n"}


def write_tasks(path: Path, count: int) -> None:
    with path.open("w") as file:
        file.write(HEADERS[path.suffix])
        for n in range(count):
            row = {"prompt": f"Ana has {n} apples and buys 7. How many now?", "answer": str(n + 7)}
            print(",".join(row.values()) if path.suffix == ".csv" else json.dumps(row), file=file)


def peak_mib() -> float:
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 2**20


def measure(path: Path) -> str:
    before, began = peak_mib(), time.perf_counter()
    tasks = load_tasks(str(path), DataSettings(), split="train")
    return (
        f"{path.suffix:6} {len(tasks):>9,} tasks, {path.stat().st_size / 2**20:3.0f} MiB: "
        f"{time.perf_counter() - began:4.1f} s ({time.process_time():.1f} s of CPU with imports), "
        f"peak {peak_mib():.0f} MiB ({before:.0f} before), load average {os.getloadavg()[0]:.1f}"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for suffix in HEADERS:
            for count in COUNTS:
                path = Path(folder, f"tasks{suffix}")
                write_tasks(path, count)
                # A process's peak never falls, so each load gets a fresh one.
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    print(pool.apply(measure, [path]), flush=True)


if __name__ == "__main__":
    main()
