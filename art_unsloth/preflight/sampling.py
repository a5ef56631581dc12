"""Real rollouts without a run, to see what the model does before any time goes into it."""

from collections.abc import Sequence
from contextlib import ExitStack

from art_unsloth.rewards.scoring import assign_advantages
from art_unsloth.training.failures import explaining_failures
from art_unsloth.training.job import Job
from art_unsloth.training.rescue.stages import play_in_steps
from art_unsloth.training.run import load_model
from art_unsloth.types import Rollout, Task


def sample_groups(job: Job, tasks: Sequence[Task]) -> list[list[Rollout]]:
    """A scored group for each task, from the model and model.adapter."""
    with ExitStack() as cleanup, explaining_failures(job.config):
        backend = load_model(job, cleanup)
        if job.start:
            backend.start_from(job.start)
        groups = play_in_steps(job, backend.sampler, tasks)
    assign_advantages(groups, job.config.grpo.scale_rewards)
    return groups
