"""Playing the held-out tasks, with a model or with one constant answer."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from art_unsloth.backends.memory import evaluated_at_once
from art_unsloth.rewards.building import ENV, judge_of
from art_unsloth.rewards.scoring import add_up, score_groups
from art_unsloth.rollout.agent_episodes import SPOILT
from art_unsloth.rollout.episodes import play
from art_unsloth.rollout.replay import ReplaySampler
from art_unsloth.runs.files import Row, read_rows
from art_unsloth.runs.folder import RunFolder, rollout_row
from art_unsloth.training.evaluation.constant import commonest_answer
from art_unsloth.training.evaluation.verdict import compare, score_names, with_spans
from art_unsloth.training.job import Job
from art_unsloth.training.metrics import tool_metrics
from art_unsloth.types import (
    TOTAL,
    Request,
    Reward,
    Rollout,
    Sample,
    Sampler,
    Sampling,
    Task,
    derive_seed,
)

T = TypeVar("T")
_LOOP_CHARACTERS = 40
_MOST_PROCESSES = 64
_FIRST_ROUND = 64  # tokens


def evaluate(
    job: Job, sampler: Sampler, baseline: Sequence[Row] | None = None, attempt: int = 0
) -> list[Row]:
    """A row for each task. Every call draws the same random numbers for a task and `attempt`.

    A relative reward scores a win over `baseline`, the rows of the run's first evaluation.
    """
    config, length = job.config, job.decoding.max_completion_length
    needed = min(length, job.episode.max_completion_length)
    rules = replace(
        job.episode,
        rewards=[each for each in job.rewards if not each.relative],
        max_completion_length=needed,
        spare_tokens=length - needed,
        context_length=job.context_length,
    )
    rollouts: list[Rollout] = []
    # vLLM and Unsloth's own sampler queue what they have no room for.
    queues = job.choice.backend == "unsloth" or config.grpo.uses_server
    size = max(1, len(job.eval_tasks)) if queues else evaluated_at_once(job.context_length)
    if job.env.agent or job.env.mcp:  # each episode may have processes of its own
        size = min(size, _MOST_PROCESSES)
    elif (
        len(job.eval_tasks) > size and job.env.max_turns == 1 and type(sampler) is not ReplaySampler
    ):
        sampler, size = _InTwoRounds(sampler), len(job.eval_tasks)
    seed = derive_seed(config.grpo.seed, "eval", attempt)
    for start in range(0, len(job.eval_tasks), size):
        tasks = job.eval_tasks[start : start + size]
        with sampler.session():
            groups = play(tasks, 1, rules, sampler, job.decoding, seed, first_index=start)
        rollouts += [rollout for (rollout,) in groups]
    for reward in job.rewards:
        if reward.relative:
            _score_wins(reward, rollouts, baseline)
    lowest = min((rollout.scores.get(ENV) or 0.0 for rollout in rollouts), default=0.0)
    for rollout in rollouts:
        if rollout.reasons.get(ENV) == SPOILT and rollout.scores.get(ENV) is not None:
            rollout.scores[ENV] = lowest  # it had no group to take the lowest reward of
        add_up([rollout], job.rewards)
    conditions = {
        "decoding": job.decoding.as_dict(),
        **({"judge": config.judge.model} if judge_of(job.rewards) else {}),
    }
    return [
        {
            **rollout_row(rollout),
            "task": job.split.digest(rollout.task),
            "cut_off": _is_cut_off(rollout),
            "needed_room": not config.eval.max_completion_length and _needed_room(rollout),
            "source": rollout.task.source or config.data.eval or config.data.train_name,
            **conditions,
        }
        for rollout in rollouts
    ]


class _InTwoRounds:
    """Samples many replies in little memory. It keeps no cache for a later turn.

    A batch takes as long as its longest reply. So every reply first gets a few tokens, and the
    ones that go on then share batches, instead of each holding up its own.
    """

    def __init__(self, sampler: Sampler) -> None:
        self._sampler, self.session = sampler, sampler.session

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Sample]:
        short = [replace(each, max_tokens=min(each.max_tokens, _FIRST_ROUND)) for each in requests]
        samples = self._in_batches(short, sampling)
        going_on = {
            place: Request(request.token_ids + ids, room, derive_seed(request.seed), place)
            for place, (request, sample) in enumerate(zip(requests, samples, strict=True))
            if sample.finish_reason == "length"
            and (room := request.max_tokens - len(ids := sample.token_ids))
        }
        for place, rest in zip(
            going_on, self._in_batches([*going_on.values()], sampling), strict=True
        ):
            ids, logprobs = samples[place].token_ids, samples[place].logprobs
            samples[place] = Sample(
                ids + rest.token_ids, logprobs + rest.logprobs, rest.finish_reason
            )
        return samples

    def _in_batches(self, requests: Sequence[Request], sampling: Sampling) -> list[Sample]:
        size = evaluated_at_once(
            max((len(x.token_ids) + x.max_tokens for x in requests), default=1)
        )
        samples: list[Sample] = []
        for start in range(0, len(requests), size):
            # Neighbouring numbers share one cache, and so the start that their prompts share.
            batch = [replace(x, episode=n) for n, x in enumerate(requests[start : start + size])]
            samples += self._sampler.sample(batch, sampling)
        return samples


def _is_cut_off(rollout: Rollout) -> bool:
    return rollout.has_cut_reply or rollout.stop_reason == "token_limit"


def _needed_room(rollout: Rollout) -> bool:
    """A reply that is repeating itself would not have finished with any number of tokens."""
    return _is_cut_off(rollout) and rollout.text.count(rollout.text[-_LOOP_CHARACTERS:]) < 2


def evaluate_constant(job: Job, before: Sequence[Row], after: Sequence[Row]) -> list[Row]:
    """The rows of a model that always gives the commonest answer. None if no answer is common.

    It is tried bare, and as the trained model words it, since a reward may ask for a form.
    """
    sides = (job.eval_tasks, job.tasks) if job.eval_tasks and not job.has_win_rate else ()
    if not (common := next(filter(None, map(commonest_answer, sides)), None)):
        return []
    answered = [
        (row[TOTAL], row["completion"][-1]["content"])
        for task, row in zip(job.eval_tasks, after, strict=True)
        if common.is_answer_of(task) and row["completion"][-1:] and "error" not in row
        if row["completion"][-1]["role"] == "assistant"
    ]
    worded = [text for (_, text), _ in sorted(Counter(answered).items(), key=_merit)[-1:]]
    tried = []
    for reply in dict.fromkeys([common.answer, *worded]):
        talk = [{"role": "user", "content": "?"}, {"role": "assistant", "content": reply}]
        sampler = ReplaySampler([job.chat.transcripts(talk)[0].completion_ids])
        unlimited = replace(job, episode=replace(job.episode, thinking_budget=None))
        rows = evaluate(unlimited, sampler, before)
        if (score := compare(rows, rows, job.metric, job.rewards)["after"]) is not None:
            tried.append((score, rows))
    return max(tried, key=lambda each: each[0])[1] if tried else []


def _merit(counted: tuple[tuple[float, str], int]) -> tuple[float, int]:
    (total, _), count = counted
    return total, count


def _score_wins(reward: Reward, rollouts: list[Rollout], baseline: Sequence[Row] | None) -> None:
    """1 for a win, 0 for a loss and a half for a tie, which the baseline has with itself."""
    for rollout in rollouts:
        rollout.scores[reward.name] = 0.5
    if baseline is None:
        return
    pairs = [(_as_played(row, new), new) for new, row in zip(rollouts, baseline, strict=True)]
    score_groups(pairs, [reward])
    for old, new in pairs:
        theirs, ours = old.scores[reward.name], new.scores[reward.name]
        won = None if theirs is None or ours is None else ((ours > theirs) + (ours >= theirs)) / 2
        new.scores[reward.name] = won


def _as_played(row: Row, like: Rollout) -> Rollout:
    messages, opening = row["prompt"] + row["completion"], len(row["prompt"])
    return Rollout(
        task=like.task, messages=messages, opening_length=opening, error=row.get("error")
    )


def choosing_half(items: Sequence[T]) -> Sequence[T]:
    """Of the evaluation tasks or their rows: those that pick the best checkpoint."""
    return items[::2]


def measuring_half(items: Sequence[T]) -> Sequence[T]:
    return items[1::2]


def evaluation_metrics(rows: Sequence[Row], rewards: Sequence[Reward] = ()) -> dict[str, float]:
    means = {name: compare(rows, rows, name, rewards)["after"] for name in score_names(rows)}
    means["mean_length"] = statistics.fmean(row["tokens"] for row in rows)
    if "cut_off" in rows[0]:
        means["completions/clipped_ratio"] = statistics.fmean(row["cut_off"] for row in rows)
    if any("tools" in row for row in rows):
        means |= tool_metrics([row["completion"] for row in rows])
    return {f"eval/{name}": mean for name, mean in means.items() if mean is not None}


def knowing_spans(job: Job, folder: RunFolder) -> Job:
    """With what the run's rollouts show of the rewards' ranges, which a verdict needs."""
    rewards = with_spans(job.rewards, read_rows(folder.rollouts))
    return replace(job, episode=replace(job.episode, rewards=rewards))


def unseen_places(job: Job, tasks: Sequence[Task], seen: set[str]) -> list[int]:
    were_seen = replace(job.split, seen=seen).were_seen(tasks)
    return [place for place, was_seen in enumerate(were_seen) if not was_seen]
