"""Replies that `correctness` scores a second: `python -m benchmarks.correctness_speed`."""

import time

from art_unsloth.rewards.rule_based import correctness
from art_unsloth.types import Rollout, Task

WORKING = "She sold 48 / 2 = 24 clips in May, and each box holds 6 of them.\n" * 8
# Name, reply, reference and count. Every task has its own reference, so no cache helps.
CASES = [
    ("bare number", "{n}", "{n}.0", 20_000),
    ("one sentence", "Tom has 12 + 30 = {n:,} apples.", "{n}", 20_000),
    ("worked solution", WORKING + "The answer is ${n:,}.", WORKING + "#### {n}", 5_000),
    ("text", "The capital is City {n}.", "City {n}", 5_000),
    ("maths", r"\boxed{{{n}(x + 1)}}", "{n}x + {n}", 100),
]


def main() -> None:
    reward = correctness()
    reward(Rollout.of(Task("Start the maths process.", "x + 1"), "1 + x"))
    for name, reply, reference, count in CASES:
        rollouts = [
            Rollout.of(Task("What is it?", reference.format(n=n)), reply.format(n=n))
            for n in range(2, count + 2)
        ]
        start = time.perf_counter()
        right = sum(reward(rollout) == 1 for rollout in rollouts)
        rate = count / (time.perf_counter() - start)
        print(f"{name:16} {rate:8,.0f} a second, {right} of {count} right")


if __name__ == "__main__":
    main()
