"""Sampled tokens and seconds to a held-out score, for each way of spending samples.

`python -m benchmarks.sampling_strategies DIR banking8 plain refill curriculum growing` trains with
each, evaluates every ten steps, and ends a run at the score or after its time. Evaluation is not
counted. All start from one model, kept in DIR, which a few supervised steps have taught to reply
briefly. The strategy `trl` is stock TRL.
"""

import argparse
import json
import random
import re
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import art_unsloth as au
from art_unsloth.preflight.starting import prepare_run
from art_unsloth.rewards.scoring import is_dead
from art_unsloth.rollout.episodes import play
from art_unsloth.runs.files import read_rows
from art_unsloth.runs.folder import RunFolder
from art_unsloth.training import grpo
from art_unsloth.training.evaluation.held_out import evaluate, evaluation_metrics
from art_unsloth.training.policy import Policy
from art_unsloth.training.run import load_model
from art_unsloth.types import derive_seed
from benchmarks.real_tasks import task_options
from benchmarks.sides import run_side

EVERY = 10  # steps


class ReachedError(Exception):
    """The run has no more to show."""


class GrowingPolicy(Policy):
    """Plays half of each group, and the rest only where that may teach something.

    A half whose scores differ always grows. One whose scores are equal grows as often as such
    halves have turned out to be alive.
    """

    alive, grown = 1, 2

    def play(self, tasks, seed, step, seconds):
        job, half = self.job, self.job.config.grpo.num_generations // 2

        def halves(some, seed):
            return play(some, half, job.episode, self.sampler, job.sampling(), seed, step, seconds)

        groups, rng = halves(tasks, seed), random.Random(seed)
        growing = [g for g in groups if not is_dead(g) or rng.random() < self.alive / self.grown]
        rest = halves([g[0].task for g in growing], derive_seed(seed, "rest")) if growing else []
        for group, more in zip(growing, rest, strict=True):
            was_dead = is_dead(group)
            group += more
            self.grown += was_dead
            self.alive += was_dead and not is_dead(group)
        return groups


STRATEGIES = {
    "plain": ({}, Policy),
    "refill": ({"grpo.refill_rounds": 2}, Policy),
    "curriculum": ({"grpo.curriculum": True}, Policy),
    "growing": ({}, GrowingPolicy),
}


def curve(folder):
    """The tokens, the seconds and the held-out score at each evaluation."""
    tokens, seconds, points = {}, 0.0, []
    for row in read_rows(folder.rollouts):
        tokens[row["step"]] = tokens.get(row["step"], 0) + row["tokens"]
    for row in read_rows(folder.metrics):
        seconds += row.get("step_time", 0)
        if (score := row.get("eval/correctness")) is not None:
            sampled = sum(count for step, count in tokens.items() if step <= row["step"])
            points.append((sampled, round(seconds), round(score, 3)))
    return points


def written(task):
    """A label alone, or a sum such as 24 + 13 = 37."""
    numbers = re.findall(r"\d+", task.question)
    return task.answer if task.labels else f"{' + '.join(numbers)} = {task.answer}"


def starting_point(task, folder):
    """The settings of every run on the task."""
    folder.mkdir(parents=True, exist_ok=True)
    source = task if task == "sums" else str(task_options(task, folder)[1])
    changes = {"data.train": source, "eval.retention": False, "wandb.mode": "disabled"}
    if not (model := folder / task).exists():
        tasks = au.check(au.load_config("smol-demo", changes)).require_job().tasks
        talks = [
            [*each.prompt, {"role": "assistant", "content": written(each)}]
            for each in random.Random(0).sample(tasks, 64)
        ]
        config = au.load_config("smol-demo", changes | {"eval.size": 0, "sft.learning_rate": 4e-4})
        with tempfile.TemporaryDirectory() as scratch:
            au.export(au.sft(config, transcripts=talks, output_dir=scratch).folder, "merged", model)
    return changes | {"model.name": str(model), "grpo.max_completion_length": 16}


def run(strategy, changes, score, seconds, folder):
    settings, kind = STRATEGIES[strategy]

    class Ending(kind):
        def sampling(self):
            _, spent, reached = curve(folder)[-1]
            if reached >= score or spent >= seconds:
                raise ReachedError
            return super().sampling()

    config = au.load_config("smol-demo", changes | settings)
    with suppress(ReachedError):
        grpo.train(*prepare_run("grpo", config, folder, is_quiet=True), Ending)
    return curve(folder)


def run_trl(changes, score, folder):
    """Its checkpoints are evaluated in the same way as the other runs'."""
    rows, _ = run_side("trl-cpu", "smol-demo", changes | {"grpo.save_steps": EVERY}, folder=folder)
    job, points = au.check(au.load_config("smol-demo", changes)).require_job(), []
    with ExitStack() as cleanup:
        backend = load_model(job, cleanup)
        for step in range(EVERY, len(rows) + 1, EVERY):
            backend.load_adapter(folder / "checkpoints" / f"checkpoint-{step}")
            reached = evaluation_metrics(evaluate(job, backend.sampler))["eval/correctness"]
            tokens = job.config.grpo.rollouts_per_step * sum(row["tokens"] for row in rows[:step])
            seconds = sum(row["step"] for row in rows[:step])
            points.append((round(tokens), round(seconds), round(reached, 3)))
            if reached >= score:
                break
    return points


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("task", choices=["banking8", "sums"])
    parser.add_argument("strategies", nargs="*", help=", ".join([*STRATEGIES, "trl"]))
    parser.add_argument("--score", type=float, default=0.8)
    parser.add_argument("--seconds", type=float, default=240)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    given = parser.parse_args()
    changes = starting_point(given.task, given.folder)
    changes |= {"grpo.max_steps": given.steps, "eval.every": EVERY, "grpo.rescue": "off"}
    for seed in given.seeds:
        for strategy in given.strategies:
            with tempfile.TemporaryDirectory() as scratch:
                own, path = changes | {"grpo.seed": seed, "health.max_dead_steps": 0}, Path(scratch)
                if strategy == "trl":
                    points = run_trl(own, given.score, path)
                else:
                    points = run(strategy, own, given.score, given.seconds, RunFolder(path))
            row = {"task": given.task, "strategy": strategy, "seed": seed, "curve": points}
            print(json.dumps(row), flush=True)
