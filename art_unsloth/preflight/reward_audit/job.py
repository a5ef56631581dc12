"""The audit of a job's settings."""

from art_unsloth.config import Config
from art_unsloth.errors import InputError, Problem, collecting, excerpt
from art_unsloth.preflight.checking import check_job
from art_unsloth.preflight.reward_audit import Audit, full_audit
from art_unsloth.preflight.reward_audit.findings import AuditFinding
from art_unsloth.preflight.sampling import sample_groups
from art_unsloth.rewards.building import closing_models
from art_unsloth.training.job import workload
from art_unsloth.training.job.workload import NO_OBJECTS, PythonObjects
from art_unsloth.training.metrics import rollout_metrics
from art_unsloth.training.rescue.plan import diagnose
from art_unsloth.training.task_queue import TaskQueue


def audit_job(config: Config, objects: PythonObjects = NO_OBJECTS, sample: int = 0) -> Audit:
    """`sample` groups are also played. With none, the model is not even looked up."""
    problems: list[Problem] = []
    with collecting(problems, "data.train"):
        tasks = workload.read_training_tasks(config, objects)
    if problems:
        raise InputError.of(problems)
    env = workload.choose_env(config, objects)
    rewards = workload.choose_rewards(config, tasks, objects, env)
    with closing_models(rewards):
        audit = full_audit(tasks, rewards, env, config)
    if sample and not any(finding.kind == "fails" for finding in audit.findings):
        job = check_job(config, objects, force=True).require_job()
        with closing_models(job.rewards):
            groups = sample_groups(job, TaskQueue(job.tasks, config.grpo.seed).take(sample))
        audit.sampled = {"groups": len(groups), **rollout_metrics(groups, job.metric)}
        if audit.sampled["dead_groups"] == 1:
            rollout, names = groups[0][0], tuple(reward.name for reward in job.rewards)
            cause = "In every real group all attempts scored the same, so GRPO would learn nothing."
            advice, task = diagnose(job, groups).advice, excerpt(rollout.task.question, 200)
            audit.findings.append(AuditFinding("dead", names, cause, advice, task, rollout.text))
        if job.sft_data:
            audit.untested.append("The warm start: these rollouts come from the model before it.")
    return audit
