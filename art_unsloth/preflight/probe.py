"""`probe`: a few minutes with the real model, which show what a whole run would do."""

import logging
import math
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from art_unsloth.rewards.building import closing_models
from art_unsloth.rewards.scoring import Groups, assign_advantages
from art_unsloth.runs.files import Row
from art_unsloth.thinking import is_still_thinking, split_thinking
from art_unsloth.training.clock import RETENTION_TOKENS
from art_unsloth.training.evaluation.held_out import evaluate
from art_unsloth.training.evaluation.validation import with_validation_tasks
from art_unsloth.training.evaluation.verdict import compare
from art_unsloth.training.failures import explaining_failures
from art_unsloth.training.job import Job
from art_unsloth.training.job.transcripts import SftData
from art_unsloth.training.rescue.plan import FIRST_GROUPS, diagnose, success_scores
from art_unsloth.training.rescue.stages import data_from_references, first_tasks, play_in_steps
from art_unsloth.training.run import load_model
from art_unsloth.training.sft import within_memory
from art_unsloth.training.task_queue import TaskQueue
from art_unsloth.types import Rollout, Sampler

if TYPE_CHECKING:
    from art_unsloth.backends.backend import Backend

logger = logging.getLogger(__name__)

_GREEDY_TASKS, _TIMED_STEPS, _EXAMPLES = 32, 8, 3
_QUOTED = re.compile(r""" ['"[].*?(?=, and is now|, the agent|$)""", re.DOTALL)


@dataclass(frozen=True)
class _Trial:
    """What the model does as it is now, and how long that takes."""

    rows: list[Row]  # its greedy replies
    groups: Groups
    greedy_seconds: float
    sampling_seconds: float

    @classmethod
    def of(cls, job: Job, sampler: Sampler) -> "_Trial":
        grpo, began = job.config.grpo, time.perf_counter()
        tasks = TaskQueue(job.tasks, grpo.seed).take(min(_GREEDY_TASKS, len(job.tasks)))
        logger.info("Answering %d tasks %s.", len(tasks), job.decoding)
        rows = evaluate(replace(job, eval_tasks=tasks), sampler)
        answered = time.perf_counter()
        logger.info("Sampling %d attempts at each of a few tasks.", grpo.num_generations)
        whole_steps = math.ceil(FIRST_GROUPS / grpo.groups_per_step) * grpo.groups_per_step
        played = play_in_steps(job, sampler, first_tasks(job, whole_steps))
        return cls(rows, played, answered - began, time.perf_counter() - answered)

    @property
    def seconds_a_token(self) -> float:
        tokens = sum(rollout.sampled_tokens for group in self.groups for rollout in group)
        return self.sampling_seconds / max(1, tokens)

    def evaluation_seconds(self, tasks: int) -> float:
        """The longest reply sets the time of a few tasks. More tasks then fill its batch."""
        tokens = statistics.fmean(row["tokens"] for row in self.rows)
        more = max(0, tasks - len(self.rows)) * tokens * self.seconds_a_token
        return self.greedy_seconds + more if tasks else 0


def probe_job(job: Job) -> dict[str, Any]:
    """It uses only training tasks, and saves nothing."""
    grpo, began = job.config.grpo, time.perf_counter()
    with ExitStack() as cleanup, closing_models(job.rewards), explaining_failures(job.config):
        backend = load_model(job, cleanup)
        if job.start:
            backend.start_from(job.start)
        total = time.perf_counter() - began
        first = last = _Trial.of(job, backend.sampler)
        found, data = diagnose(job, first.groups), job.sft_data
        if not data and found.plan == "warm_start" and grpo.rescue == "auto":
            data = data_from_references(with_validation_tasks(job))
        if data and data.training:
            logger.info("Taking the warm start's first steps, as they change the replies' length.")
            total += _warm_start_seconds(job, backend, data)
            total += first.evaluation_seconds(len(job.eval_tasks))
            last = _Trial.of(job, backend.sampler)
        logger.info("Timing a few steps.")
        per_step = _step_seconds(job, backend, last)

    evaluations = 2 + (grpo.max_steps - 1) // (job.config.eval.every or 10**9)
    total += grpo.max_steps * per_step + evaluations * last.evaluation_seconds(len(job.eval_tasks))
    total += sum(x.evaluation_seconds(len(each.tasks)) for each in job.also for x in (first, last))
    total += job.config.eval.retention * RETENTION_TOKENS * first.seconds_a_token
    rows, played = first.rows, [rollout for group in first.groups for rollout in group]
    result = asdict(found)
    if job.sft_data:
        advice = "The run starts by imitating sft.data. These figures are from before that."
        result |= {"plan": "warm_start", "advice": advice}
    return result | {
        "model": job.config.model.name,
        "metric": job.metric,
        "greedy_score": compare(rows, rows, job.metric, job.rewards)["after"],
        "needed_length": _needed_length(rows),
        "max_completion_length": grpo.max_completion_length,
        "steps": grpo.max_steps,
        "seconds_per_step": per_step,
        "seconds_per_run": total,
        "is_automatic": found.plan in ("warm_start", "hints") and grpo.rescue != "off",
        "thinking": _thinking_cost(job, played),
        "segments": statistics.fmean(len(rollout.segments) for rollout in played),
        "breaks": _commonest(cause for rollout in played for cause in rollout.breaks),
        "failures": _commonest(rollout.failure for rollout in played if rollout.failure),
        "examples": _examples(first.groups, job.metric),
    }


def _step_seconds(job: Job, backend: "Backend", trial: _Trial) -> float:
    """The first updates can change the replies' length a lot, so it samples again after them."""
    grpo, trainer = job.config.grpo, backend.make_trainer(job.config)
    size = grpo.groups_per_step

    def mean_step(groups: Groups, sampling_seconds: float) -> float:
        began = time.perf_counter()
        for start in range(0, len(groups), size):
            assign_advantages(batch := groups[start : start + size], grpo.scale_rewards)
            trainer.update(batch)
        seconds = time.perf_counter() - began + sampling_seconds / grpo.num_iterations
        return seconds * size / len(groups)

    count = len(trial.groups) // size
    with trainer.running():
        if grpo.max_steps > 1:
            mean_step(trial.groups[:size], 0)  # it sets the optimizer up and compiles
        timed = trial.groups[: size * max(1, grpo.max_steps - 1)]
        early = mean_step(timed, trial.sampling_seconds * len(timed) / len(trial.groups))
        if grpo.max_steps <= 2 * count:
            return early
        began, tasks = time.perf_counter(), first_tasks(job, 2 * len(timed))[-len(timed) :]
        played = play_in_steps(job, backend.sampler, tasks)
        later = mean_step(played, time.perf_counter() - began)
    return (count * early + (grpo.max_steps - count) * later) / grpo.max_steps


def _warm_start_seconds(job: Job, backend: "Backend", data: SftData) -> float:
    config, times = within_memory(job, data, backend.shares_prompts), []
    trainer = backend.make_supervised_trainer(config, data.training, data.steps)
    with trainer.running():
        for _ in range(min(_TIMED_STEPS, data.steps)):
            began = time.perf_counter()
            trainer.update()
            times.append(time.perf_counter() - began)
    return data.steps * statistics.fmean(times[1:] or times)


def _thinking_cost(job: Job, played: list[Rollout]) -> Row | None:
    if not job.chat.template.thinks:
        return None
    replies = [m["content"] for each in played for m in each.completion if m["role"] == "assistant"]
    tokens = sum(len(job.chat.tokenizer.encode(split_thinking(x)[0]).ids) for x in replies)
    return {
        "tokens": tokens / len(played),
        "share": min(1, tokens / max(1, sum(each.sampled_tokens for each in played))),
        "unfinished": statistics.fmean(is_still_thinking(each.text) for each in played),
    }


def _commonest(causes: Iterable[str]) -> list[Row]:
    """One example of each kind, as a cause may quote its episode's own text."""
    kinds = defaultdict[str, list[str]](list)
    for cause in causes:
        kinds[_QUOTED.sub("", cause)].append(cause)
    ranked = sorted(kinds.values(), key=len, reverse=True)[:_EXAMPLES]
    return [{"cause": alike[0], "count": len(alike)} for alike in ranked]


def _needed_length(rows: list[Row]) -> int | None:
    """Enough for nine in ten of the replies that ended by themselves."""
    lengths = sorted(row["tokens"] for row in rows if not row["cut_off"])
    return lengths[math.ceil(0.9 * len(lengths)) - 1] if lengths else None


def _examples(groups: Groups, metric: str) -> list[Row]:
    """The best attempt, a middling one and the worst."""

    def score(rollout: Any) -> float:
        return max(success_scores([rollout], metric), default=-math.inf)

    ranked = sorted((rollout for group in groups for rollout in group), key=score, reverse=True)
    places = dict.fromkeys(n * (len(ranked) - 1) // (_EXAMPLES - 1) for n in range(_EXAMPLES))
    return [
        {
            "prompt": "".join(m["content"] for m in each.messages[: each.opening_length][-1:]),
            "reply": each.text,
            "scores": each.scores,
            "reasons": each.reasons,
        }
        for each in (ranked[place] for place in places)
    ]


def probe_findings(found: dict[str, Any]) -> list[str]:
    """What `probe_job` returned, in words, apart from its examples and its plan."""
    greedy, needed = found["greedy_score"], found["needed_length"]
    score = "nothing" if greedy is None else f"{greedy:.2f}"
    roughly = "up to" if found["is_automatic"] else "about"  # a rescue ends once it has learned
    lines = [
        f"On {found['metric']}, {found['model']} now scores {score} with its likeliest reply, and "
        f"{found['pass_rate']:.2f} with the sampled replies that training sees.",
        f"In {found['live_groups']:.0%} of the tasks its attempts differ in score, which is what "
        "GRPO learns from.",
        f"Nine in ten of the replies that end need at most {needed} tokens."
        if needed is not None
        else "None of its replies came to an end.",
        f"The cap of {found['max_completion_length']} tokens cuts off {found['cut_off']:.0%} of "
        "the sampled ones.",
        f"A step takes {_duration(found['seconds_per_step'])} here. The whole run of "
        f"{found['steps']} steps should take {roughly} {_duration(found['seconds_per_run'])}.",
    ]
    if thinking := found["thinking"]:
        lines.append(
            f"Thinking takes {thinking['tokens']:.0f} tokens an episode, which is "
            f"{thinking['share']:.0%} of all that are sampled. In {thinking['unfinished']:.0%} of "
            "the episodes it never gets to an answer. model.thinking_budget limits it."
        )
    if found["breaks"]:
        lines.append(
            f"An episode has {found['segments']:.1f} segments on average. One is the cheapest to "
            "train. A new one began where the history did not continue the last request:"
        )
        lines += [f"  {each['count']} times like this: {each['cause']}" for each in found["breaks"]]
    lines += [f"{x['count']} episodes failed like this: {x['cause']}" for x in found["failures"]]
    return lines


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.1f} hours"
