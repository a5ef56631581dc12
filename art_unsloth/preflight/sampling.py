"""Real rollouts without a run, to see what the model does before any time goes into it."""

from collections.abc import Sequence
from contextlib import ExitStack

from art_unsloth.rewards.scoring import assign_advantages
from art_unsloth.rollout.episodes import play
from art_unsloth.training.failures import explaining_failures
from art_unsloth.training.job import Job
from art_unsloth.training.run import load_model
from art_unsloth.types import Rollout, Task, derive_seed


def sample_groups(job: Job, tasks: Sequence[Task]) -> list[list[Rollout]]:
    """A scored group for each task, from the model and model.adapter."""
    config, grpo = job.config, job.config.grpo
    groups: list[list[Rollout]] = []
    with ExitStack() as cleanup, explaining_failures(config):
        backend = load_model(job, cleanup)
        if job.start:
            from art_unsloth.backends import adapter

            adapter.load_start(backend.model, job.start)
        for start in range(0, len(tasks), grpo.groups_per_step):
            batch, seed = tasks[start : start + grpo.groups_per_step], derive_seed(grpo.seed, start)
            with backend.sampler.session():
                groups += play(
                    batch, grpo.num_generations, job.episode, backend.sampler, job.sampling(), seed
                )
    assign_advantages(groups, grpo.scale_rewards)
    return groups
