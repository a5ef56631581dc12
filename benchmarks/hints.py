"""Whether hints teach what GRPO cannot find: `python -m benchmarks.hints DIR hints`, and `off`.

The task hides a rule, a delivery fee, that only its worked solutions state. Nothing of it is
imitated. The model, kept in DIR, has learned from other stories to write a sum such as 2 + 3 = 5.
"""

import argparse
import json
import random
import tempfile
from contextlib import suppress
from pathlib import Path

import art_unsloth as au
from benchmarks.real_tasks import results
from benchmarks.sampling_strategies import starting_point

NAMES = ["Ana", "Ben", "Chloe", "Dev", "Emma", "Finn", "Grace", "Hugo"]
GOODS = ["books", "pens", "socks", "plants", "cups", "toys", "candles", "maps"]
FEE = 60


def tasks():
    rng = random.Random(0)
    for _ in range(1000):
        name, goods, price = rng.choice(NAMES), rng.choice(GOODS), rng.randint(2, 39)
        yield {
            "question": f"{name} orders {goods} for {price} dollars. "
            "What is the total with delivery?",
            "answer": f"Delivery costs {FEE} dollars. So the total is {price} + {FEE} = "
            f"{price + FEE} dollars.\n#### {price + FEE}",
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rescue", choices=["hints", "off"])
    parser.add_argument("--steps", type=int, default=40)
    arguments = parser.parse_args()
    changes = starting_point("sums", arguments.folder) | {
        "health.max_dead_steps": 0,
        "eval.size": 64,
    }
    changes |= {"grpo.rescue": arguments.rescue, "grpo.max_steps": arguments.steps}
    config = au.load_config("smol-demo", changes)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "run")
        with suppress(au.RunError):
            au.train(config, tasks=tasks(), output_dir=folder)
        print(json.dumps(results(folder)))
