"""What the gateway adds to a step: `python -m benchmarks.own_agents RUN`.

RUN is a run of smol-agent or examples/own_agents/calculator.yaml, whose model calls its tool. The
same steps are taken with the calculator as a tool, with the agent as a function and with it as a
command. All get the same random numbers and a learning rate of 0, so they write the same replies.
"""

import argparse
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace

import art_unsloth as au
from art_unsloth.rewards.scoring import assign_advantages
from art_unsloth.rollout.episodes import play
from art_unsloth.training.run import load_model
from art_unsloth.types import derive_seed
from benchmarks.sides import ROOT

EXAMPLES = ROOT / "examples" / "own_agents"
FRAMEWORKS = ["openai", "agents_sdk", "langgraph", "pydantic_ai"]


class SameDraws:
    def __init__(self, sampler):
        self.sampler, self.largest_batch = sampler, 0

    def sample(self, requests, sampling):
        self.largest_batch = max(self.largest_batch, len(requests))
        alike = [replace(x, seed=derive_seed(x.episode, x.token_ids)) for x in requests]
        return self.sampler.sample(alike, sampling)


def job_of(run, **env):
    changes = {"model.adapter": run, "sft.data": None, "eval.size": 0, "grpo.learning_rate": 0}
    changes |= {f"env.{key}": value for key, value in env.items()}
    return au.check(au.load_config("smol-agent", changes)).require_job()


def command(framework):
    return ["python", str(EXAMPLES / f"with_{framework}.py"), "{prompt}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--commands", nargs="*", default=["openai"], choices=FRAMEWORKS)
    arguments = parser.parse_args()
    jobs = {"tools": job_of(arguments.run)}
    jobs["env.agent"] = job_of(arguments.run, agent=f"{EXAMPLES / 'with_openai.py'}:solve")
    jobs |= {x: job_of(arguments.run, command=command(x)) for x in arguments.commands}
    with ExitStack() as cleanup:
        backend = load_model(job := jobs["env.agent"], cleanup)
        backend.start_from(job.start)
        sampler, trainer = SameDraws(backend.sampler), backend.make_trainer(job.config)
        cleanup.enter_context(trainer.running())

        def step(job, tasks):
            began = time.perf_counter()
            with backend.sampler.session():
                groups = play(tasks, 4, job.episode, sampler, job.sampling(), 0)
            assign_advantages(groups, "group")
            trainer.update(groups)
            played = [rollout for group in groups for rollout in group]
            return {
                "seconds": time.perf_counter() - began,
                "tokens": sum(rollout.sampled_tokens for rollout in played),
                "calls": statistics.fmean(len(rollout.tool_calls) for rollout in played),
                "segments": statistics.fmean(len(rollout.segments) for rollout in played),
                "failed": sum(bool(rollout.failure) for rollout in played),
            }

        step(job, job.tasks[-4:])  # to warm up
        rows = defaultdict(list)
        for number in range(arguments.steps):
            for name, each in jobs.items():
                if number == 0 or name not in FRAMEWORKS:  # commands are slow
                    rows[name].append(step(each, each.tasks[4 * number :][:4]))
        for name, own in rows.items():
            means = {key: round(statistics.fmean(row[key] for row in own), 2) for key in own[0]}
            plain = statistics.fmean(row["seconds"] for row in rows["tools"][: len(own)])
            print(f"{name:12} {means['seconds'] / plain - 1:+.0%} {means}", flush=True)
        print("64 episodes:", step(job, job.tasks[:16]), "largest batch:", sampler.largest_batch)


if __name__ == "__main__":
    main()
