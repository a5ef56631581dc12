"""Several runs in one launch, as its start takes longer than they do. Run it under torchrun."""

import os
import sys
from pathlib import Path

import art_unsloth as au
from tests.runs_on_disk import letters, short_run

RANK = int(os.environ.get("RANK", 0))
CASES = {
    "dapo": {},
    "grpo": {"grpo__loss_type": "grpo", "grpo__beta": 0.05, "grpo__num_iterations": 2},
    "refilled": {"grpo__refill_rounds": 1, "grpo__scale_rewards": "batch"},
}


@au.reward(name="letters")
def often_dead(rollout):
    """Two tasks in three teach nothing, and nor does the whole second step."""
    is_alive = rollout.step != 1 and int(rollout.task.answer) % 3 == 0
    return letters(rollout) * is_alive


@au.reward(name="letters")
def failing_elsewhere(rollout):
    if RANK and rollout.step == 3:
        raise ValueError("only here")
    return often_dead(rollout)


def settings(model, case, processes):
    """Four groups a step in all."""
    shared = {"grpo__gradient_accumulation_steps": 2 // processes, "grpo__max_steps": 6}
    return short_run(model, health__audit=False, **shared, **CASES[case])


def main(model, folder):
    for case in CASES:
        result = au.train(settings(model, case, 2), rewards=[often_dead], output_dir=folder / case)
        assert result.summary["steps"] == 6  # in every process
    try:
        au.train(settings(model, "dapo", 2), rewards=[failing_elsewhere], output_dir=folder / "cut")
    except (au.InputError, au.RunError) as error:
        (folder / f"error-{RANK}").write_text(str(error))
    (folder / f"saved-{RANK}").write_text(str([*(folder / "cut" / "checkpoints").iterdir()]))
    au.train(resume=folder / "cut", rewards=[often_dead])


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
