"""What a trivial run in the sandbox costs: `python -m benchmarks.sandbox_speed`."""

import time

from art_unsloth.coding.sandbox import Sandbox

RUNS = 300


def main():
    sandbox, code = Sandbox(), "def double(x): return 2 * x"
    began = time.perf_counter()
    right = sum(o.value == 2 * n for n in range(RUNS) for o in sandbox.call(code, "double", [[n]]))
    print(f"{(time.perf_counter() - began) / RUNS * 1000:.1f} ms a run, {right} of {RUNS} right")


if __name__ == "__main__":
    main()
