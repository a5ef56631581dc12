"""Whether a step waits only for its longest episode, when the user's own code is slow.

`python -m benchmarks.slow_episodes` trains SmolLM2-135M on 16 episodes of 4 turns a step, in which
each slow call waits for half a second. Sampling is the time of the same step with no waiting.
"""

import asyncio
import itertools
import logging
import statistics
import tempfile
import time
from pathlib import Path

import art_unsloth as au
from art_unsloth.runs.files import read_rows

CALL, TURNS, STEPS = 0.5, 4, 3


def environment(reset=0.0, step=0.0, end=0.0, is_async=False, straggler=0.0):
    numbers = itertools.count()

    def after(seconds, result):
        return asyncio.sleep(seconds, result) if is_async else time.sleep(seconds) or result

    class Slow(au.Env):
        max_turns = TURNS

        def reset(self, task):
            self.slow_turn, self.turn = next(numbers) % TURNS + 1, 0
            return after(reset, task.prompt)

        def step(self, reply):
            self.turn += 1
            return after(step + straggler * (self.turn == self.slow_turn), au.Step("Go on."))

        def get_reward(self):
            return after(end, 0.0)

        def close(self):
            return after(end, None)

    return Slow


def slow_reward(seconds):
    return au.reward(lambda _: time.sleep(seconds) or 0.0, name="slow")


CASES = {  # the environment, the reward's wait, and the longest episode's in all
    "no waiting": (environment(), 0, 0),
    "sync Env": (environment(CALL, CALL), 0, 2.5),
    "async Env": (environment(CALL, CALL, is_async=True), 0, 2.5),
    "async, slow get_reward and close": (environment(CALL, CALL, CALL, is_async=True), 0, 3.5),
    "one slow call, on different turns": (environment(CALL, CALL, 0, True, 4 * CALL), 0, 4.5),
    "sync reward": (environment(), CALL, 0.5),
}


def seconds_to_play(env, reward_seconds):
    settings = {
        "grpo.max_steps": STEPS,
        "grpo.max_completion_length": 96,
        "env.max_reply_length": 2,
        "eval": {"size": 0, "retention": False},
        "health.audit": False,
        "wandb.mode": "disabled",
    }
    with tempfile.TemporaryDirectory() as scratch:
        config, folder = au.load_config("smol-demo", settings), Path(scratch, "run")
        assert config.grpo.rollouts_per_step == 16
        au.train(config, env=env, rewards=[slow_reward(reward_seconds)], output_dir=folder)
        rows = list(read_rows(folder / "metrics.jsonl"))
    return statistics.median(row["time/sampling"] + row["time/rewards"] for row in rows)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    sampling = None
    for name, (env, reward_seconds, longest) in CASES.items():
        seconds = seconds_to_play(env, reward_seconds)
        sampling = sampling or seconds
        limit = 1.3 * longest + sampling
        print(
            f"{name}: {seconds:.2f} s, with a longest episode of {longest} s. Limit {limit:.2f} s"
        )
