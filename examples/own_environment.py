"""Teach a model a game of several turns, with an environment of your own.

    python -m examples.own_environment

In a preset, it is `env: {use: own_environment.py:GuessTheNumber}` and `data: {train: seeds}`.
"""

import random
import re

import art_unsloth as au


class GuessTheNumber(au.Env):
    max_turns = 5

    def reset(self, task):
        self.secret = random.Random(task.seed).randint(1, 20)  # the same for the whole group
        return "I am thinking of a number from 1 to 20. Guess it. Reply with one number."

    def step(self, reply):
        numbers = re.findall(r"\b[0-9]{1,2}\b", reply["content"])
        if len(numbers) != 1:
            return au.Step("Reply with exactly one number.")
        guess = int(numbers[0])
        if guess == self.secret:
            return au.Step(reward=1.0, done=True)
        return au.Step("Higher." if guess < self.secret else "Lower.")


def main(config="qwen-test"):
    changes = {"data.train": "seeds", "env.max_reply_length": 12}
    return au.train(au.load_config(config, changes), env=GuessTheNumber)


if __name__ == "__main__":
    print(main().summary["eval"])
