"""The work that runs the user's code, and `call`, which does it in a fresh child process.

That code may hang, exit or load torch, and the dashboard must not. A fresh process also reads
every edited file again.
"""

import faulthandler
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from art_unsloth import api
from art_unsloth.children import Child, ChildEndedError, ChildError
from art_unsloth.config import Config
from art_unsloth.config.loading import Settings
from art_unsloth.dashboard.runs import last_text
from art_unsloth.envs.live import EnvSpec
from art_unsloth.errors import ExplainedError, InputError, Problem, RunError, collecting
from art_unsloth.preflight.checking import check_job
from art_unsloth.preflight.sampling import sample_groups
from art_unsloth.rewards.building import ENV, closing_models
from art_unsloth.runs.files import Row, to_json
from art_unsloth.runs.folder import rollout_row, task_row
from art_unsloth.training.job import workload
from art_unsloth.types import Reward, Rollout, Task

_START_SECONDS = 60  # for imports on a busy machine, which the time limit does not count
_LIBRARIES = (str(Path(__file__).parents[1]), f"{sys.base_prefix}/lib", "<")


def call(function: Callable[..., Any], seconds: float, *arguments: Any) -> Any:
    # A __pycache__ beside the user's files could hide an edit made within the same second.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    with tempfile.TemporaryFile() as output:
        try:
            with closing(Child(environment, output)) as child:
                reply = child.submit(_within_limit, function, seconds, arguments)
                return json.loads(reply.result(seconds + _START_SECONDS))
        except (ChildEndedError, TimeoutError):
            raise _explain_exit(last_text(output), child.process.returncode, seconds) from None
        except ChildError as error:
            fix = "Run the preset from the command line, which shows the whole traceback."
            raise InputError(str(error), fix) from None


def _within_limit(function: Callable[..., Any], seconds: float, arguments: Sequence[Any]) -> str:
    """Only JSON and our own error type go back, as unpickling could import the user's code."""
    # This timer needs no interpreter lock, so it also ends a runaway regular expression.
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        return to_json(function(*arguments))
    except ExplainedError as error:
        raise InputError.of(error.problems) from None


def _explain_exit(output: str, status: int, seconds: float) -> RunError:
    _, timed_out, stacks = output.rpartition("Timeout (")
    if not timed_out:
        last_lines = "\n".join(output.splitlines()[-5:])[-1000:]
        return RunError(
            f"The process ended without a result, with status {status}.\n{last_lines}".strip(),
            "Look for an exit or a crash in your code. Status -9 means that memory ran out.",
        )
    cause = f"There was no result after {seconds:g} seconds, so it was stopped."
    for file, line, function in re.findall(r'File "(.+)", line (\d+) in (.+)', stacks):
        if "site-packages" not in file and not file.startswith(_LIBRARIES):
            cause += f" It hung in {function} ({Path(file).name}, line {line})."
            break
    return RunError(cause, "Look for an endless loop, or a call that never returns.")


def check(settings: Settings) -> dict[str, Any]:
    return api.check_settings(Config(**settings)).as_dict()


def audit(settings: Settings) -> dict[str, Any]:
    return api.audit_settings(Config(**settings)).as_dict()


def first_tasks(settings: Settings, count: int) -> tuple[list[Row], int]:
    config, problems = api.with_tasks(Config(**settings)), list[Problem]()
    with collecting(problems, "data.train"):
        tasks = workload.read_training_tasks(config)
    if problems:
        raise InputError.of(problems)
    return [task_row(task) for task in tasks[:count]], len(tasks)


def score(settings: Settings, task: Row, completions: list[Row]) -> dict[str, Any]:
    """No environment is played, so its scores are those that a run recorded, if any."""
    config, asked = api.with_tasks(Config(**settings)), Task(**task)
    rollouts, env = [_replayed(asked, row) for row in completions], workload.choose_env(config)
    rewards = workload.choose_rewards(config, [asked], env=env)
    of_env = {ENV, *(reward.name for reward in env.rewards)}
    recorded = [reward.name for reward in rewards if reward.name in of_env]
    with closing_models(rewards):
        if len(recorded) < len(rewards):
            workload.score_completions(config, rollouts)
    for rollout, row in zip(rollouts, completions, strict=True):
        rollout.scores |= {name: row.get("scores", {}).get(name) for name in recorded}
    return _scored_group(rollouts, rewards, env)


def sample(settings: Settings, task: Row) -> dict[str, Any]:
    job = check_job(api.with_tasks(Config(**settings)), force=True).require_job()
    with closing_models(job.rewards):
        [group] = sample_groups(job, [Task(**task)])
    return _scored_group(group, job.rewards, job.env)


def _replayed(task: Task, row: Row) -> Rollout:
    rollout = Rollout.of(task, row["completion"])
    rollout.stop_reason, rollout.error = row.get("stop_reason", "done"), row.get("error")
    rollout.tools = row.get("tools", [])
    rollout.completion_ids = [0] * row.get("tokens", 0)  # a run keeps only their number
    return rollout


def _scored_group(group: list[Rollout], rewards: Sequence[Reward], env: EnvSpec) -> dict[str, Any]:
    return {
        "weights": {reward.name: reward.weight for reward in rewards},
        "fixed": [reward.name for reward in env.rewards],
        "rows": [rollout_row(rollout) for rollout in group],
    }
