"""`eval`: compare two models on the same tasks, with the episodes and rewards of training."""

import json
import logging
import math
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any

from art_unsloth.backends.model_info import StartAdapter, seen_tasks
from art_unsloth.children import reaping_after_kill
from art_unsloth.columns import Columns, name_key
from art_unsloth.config import Config
from art_unsloth.config.schema import FROM_PYTHON
from art_unsloth.data.layout import shared_system_prompt
from art_unsloth.envs.tasks import BUILT_IN_TASKS, DEFAULT_COUNT
from art_unsloth.errors import InputError, Problem, RunError, collecting, excerpt, suggest
from art_unsloth.preflight.checking import check_job
from art_unsloth.rewards.building import closing_models, judge_of
from art_unsloth.rewards.scoring import DEAD_SPREAD
from art_unsloth.runs.files import Row
from art_unsloth.runs.folder import RunFolder, kept_tasks
from art_unsloth.runs.trained import Trained
from art_unsloth.training.alarms import judge_down
from art_unsloth.training.evaluation.classes import classes
from art_unsloth.training.evaluation.held_out import (
    evaluate,
    evaluate_constant,
    knowing_spans,
    unseen_places,
)
from art_unsloth.training.evaluation.verdict import (
    Comparison,
    compare,
    compare_by,
    mean_pair,
    paired,
    pairs_by_task,
    parts,
    score_names,
    verdict,
)
from art_unsloth.training.failures import explaining_failures
from art_unsloth.training.job import Job, workload
from art_unsloth.training.job.context import Decoding
from art_unsloth.training.job.instructions import asked_like
from art_unsloth.training.job.split import Split
from art_unsloth.training.job.transcripts import brings_no_tasks
from art_unsloth.training.job.workload import NO_OBJECTS, PythonObjects
from art_unsloth.training.run import load_model
from art_unsloth.training.terminal import show_log_messages
from art_unsloth.types import Task

logger = logging.getLogger(__name__)

_SAMPLES = 4  # attempts at each task, when the models do not answer greedily

Sides = tuple[list[Row], list[Row]]  # before and after
_SEEN = "used in training, or to pick the best checkpoint"
_GIVE_TASKS = "Give other tasks with --eval-file."
Rows = Sequence[Row]  # every attempt at every task, in the same order for both models


def compare_models(
    trained: Trained,
    against: Trained | None = None,
    objects: PythonObjects = NO_OBJECTS,
    overrides: Mapping[str, Any] | None = None,
    samples: int | None = None,
    pass_score: float = 1.0,
    by: str | None = None,
) -> dict[str, Any]:
    """Compares `trained` with its base model, or with `against`, another adapter of that base."""
    if samples is not None and samples < 1:
        raise InputError(f"The number of samples cannot be {samples}.", "Give 1 or more.")
    show_log_messages()
    config = trained.config(overrides)
    if against:
        _require_same_base(trained, against)
    sides = [against, trained]
    adapters = [StartAdapter.load(str(s.adapter), config.lora) if s else None for s in sides]
    _make_room(config, [each for each in adapters if each])
    notes: list[str] = []
    changed = [*(overrides or {})]
    for key, value in (overrides or {}).items():  # {"data": {"eval": ...}} changes data.eval too
        changed += [f"{key}.{name}" for name in value] if isinstance(value, Mapping) else []
    job, counted = unseen_job(config, objects, [s for s in sides if s], changed, notes)
    job = knowing_spans(job, trained.folder)
    if by is not None:
        require_column(job.eval_tasks, by)
    for note in notes:
        logger.warning(note)
    names = [side.name if side else config.model.name for side in sides]
    rounds = _rounds(job, samples)
    with reaping_after_kill():
        played, constant = _play_both(job, rounds, adapters, names)

    def kept(rows: list[Row]) -> list[Row]:
        starts = range(0, len(rows), len(job.eval_tasks))
        return [rows[start + index] for start in starts for index in counted]

    (before, after), (old, new) = (map(kept, played[index]) for index in (0, -1))
    decoding, attempts = rounds[-1]
    sources = " + ".join(dict.fromkeys(row["source"] for row in after))
    result = {
        "models": {"before": names[0], "after": names[1]},
        "checkpoint": {"name": trained.adapter.name, "step": trained.step},
        "source": sources if objects.eval_tasks is None else FROM_PYTHON,
        **summarise(job, before, after, kept(constant) * rounds[0][1]),
        "samples": attempts,
        "pass_score": None if job.has_win_rate else pass_score,
        "pass_at_k": {} if job.has_win_rate else pass_at_k(job, old, new, attempts, pass_score),
        "pass_at_k_decoding": decoding.as_dict(),
        **({} if by is None else {"by": by_column(job, before, after, by)}),
        "notes": notes,
    }
    try:
        rows = {"before": before, "after": after}
        record = trained.folder.keep_evaluation("eval", result | {"rows": rows})
        logger.info("This evaluation is kept in %s.", record)
    except OSError as error:  # the result is still worth returning
        logger.warning("This evaluation cannot be kept in the run folder: %s.", error.strerror)
    return result


def _require_same_base(trained: Trained, against: Trained) -> None:
    ours, theirs = trained.config().model, against.config().model
    revisions = {ours.revision, theirs.revision} - {None}  # format 1 recorded none
    if ours.name != theirs.name or len(revisions) > 1:
        cause = f"{trained.name} adapts {ours.source}, and {against.name} adapts {theirs.source}."
        raise InputError(cause, "Evaluate each against its own base, with the same --eval-file.")


def _rounds(job: Job, samples: int | None) -> list[tuple[Decoding, int]]:
    """Each decoding with its number of attempts. The first gives the verdict, the last pass@k."""
    if job.decoding.temperature:
        return [(job.decoding, samples or _SAMPLES)]
    if not samples or samples == 1 or job.has_win_rate:
        return [(job.decoding, 1)]
    return [(job.decoding, 1), (replace(job.decoding, **asdict(job.sampling())), samples)]


def _make_room(config: Config, adapters: Sequence[StartAdapter]) -> None:
    """Configures one LoRA adapter that is large enough to hold either model's weights."""
    widest = max((each.lora for each in adapters), key=lambda lora: lora.r)
    targets = sorted({name for each in adapters for name in each.lora.target_modules})
    config.lora = widest.model_copy(update={"target_modules": targets, "lora_dropout": 0.0})
    config.model.adapter = None


def _play_both(
    job: Job,
    rounds: Sequence[tuple[Decoding, int]],
    adapters: Sequence[StartAdapter | None],
    names: Sequence[str],
) -> tuple[list[Sides], list[Row]]:
    """Returns both models' rows for each round, and the rows of the best constant answer."""
    config = job.config
    with ExitStack() as cleanup, explaining_failures(config):
        cleanup.enter_context(closing_models(job.rewards))
        backend = load_model(job, cleanup)
        from art_unsloth.backends import adapter  # these import TRL, so after Unsloth
        from art_unsloth.backends.guard import guard_sampler

        guard_sampler(backend.sampler, backend.make_trainer(config), job.check_prompt())

        played: list[Sides] = [([], []) for _ in rounds]
        count = len(job.eval_tasks)
        for (decoding, attempts), sides in zip(rounds, played, strict=True):
            asked = replace(job, decoding=decoding)
            for side, rows in enumerate(sides):
                adapter.load_any(backend.model, adapters[side])
                for n in range(attempts):
                    logger.info("%s answers %s (%d of %d).", names[side], decoding, n + 1, attempts)
                    baseline = sides[0][n * count :][:count] if side else None
                    rows += evaluate(asked, backend.sampler, baseline, n)
                    for alarm in judge_down(judge_of(job.rewards)):
                        raise RunError(alarm.cause, "Run `eval` again once the judge is back.")
        return played, evaluate_constant(job, *(rows[:count] for rows in played[0]))


def unseen_job(
    config: Config,
    objects: PythonObjects,
    sides: Sequence[Trained],
    changed: Collection[str],
    notes: list[str],
) -> tuple[Job, list[int]]:
    """Returns the job, and the indices of its tasks that neither model has seen.

    `changed` names the settings that the user gave.
    """
    run, are_new = sides[-1].folder, "data.eval" in changed or objects.eval_tasks is not None
    own = _kept(run, config, objects)
    if not (are_new or own) and run.kind == "sft" and brings_no_tasks(config, objects):
        raise InputError(f"{run.path} was trained on transcripts, and has no tasks.", _GIVE_TASKS)
    config.sft.data, config.eval.also, config.eval.retention = None, [], False
    if are_new:
        if "data.system_prompt" not in changed:
            config.data.system_prompt = _system_prompt(run, own, config, objects)
        objects = replace(objects, only_evaluated=_new_tasks(config, objects, own, notes))
    elif own and not any(key.startswith(("data.", "eval.size")) for key in changed):
        objects = replace(objects, only_evaluated=own)
        config.data.eval = run.settings().data.eval  # the record names the file that they are from
    else:
        objects = replace(objects, split_version=run.split_version)
    report = check_job(config, objects, force=True)  # ignore training's memory plan
    notes += report.notes
    job = report.require_job()
    if not (tasks := job.eval_tasks):
        raise InputError(f"{run.path} held no tasks out.", _GIVE_TASKS)
    seen = set[str]().union(*(seen_tasks(s.folder.best if s.is_best else s.adapter) for s in sides))
    if not (unseen := unseen_places(job, tasks, seen)):
        raise InputError(f"No task is left, because every one was {_SEEN}.", _GIVE_TASKS)
    if dropped := len(tasks) - len(unseen):
        notes.append(f"{dropped} of {len(tasks)} tasks are left out, because they were {_SEEN}.")
    job = replace(job, split=Split(identity=job.split.identity))
    if are_new:
        return replace(job, eval_tasks=[tasks[i] for i in unseen]), list(range(len(unseen)))
    return job, unseen  # all are played, because a task's seed depends on its index


def _kept(run: RunFolder, config: Config, objects: PythonObjects) -> list[Task]:
    """Run format 1 kept no tasks. Its evaluations hold them, unless an Env made the prompts."""
    if run.eval_tasks.exists() or run.split_version > 1 or not run.evaluation(0).exists():
        return kept_tasks(run.eval_tasks)
    is_from_python = FROM_PYTHON in (config.data.train_name, config.data.eval)
    if is_from_python or workload.choose_env(config, objects).is_users:
        return []
    rows = json.loads(run.evaluation(0).read_bytes())
    return [Task(row["prompt"], row["answer"], row["info"]) for row in rows if "prompt" in row]


def _system_prompt(
    run: RunFolder, own: list[Task], config: Config, objects: PythonObjects
) -> str | None:
    """Returns the run's system prompt, but not one that its environment will add anyway."""
    shared = shared_system_prompt(task.prompt for task in own)
    if not (shared or workload.choose_env(config, objects).is_users):
        shared = run.info().get("system_prompt")
    return shared or config.data.system_prompt


def _new_tasks(
    config: Config, objects: PythonObjects, own: list[Task], notes: list[str]
) -> list[Task]:
    """Reads all of the user's new tasks. The training file is not read, as it may be gone."""
    problems: list[Problem] = []
    is_endless = config.data.eval in BUILT_IN_TASKS
    config.eval.size = (config.eval.size or DEFAULT_COUNT) if is_endless else sys.maxsize
    with collecting(problems, "data.eval"):
        tasks = workload.read_evaluation_tasks(config, objects) or []
    if problems:
        raise InputError.of(problems)
    if not tasks:
        raise InputError("There are no tasks to evaluate on.", _GIVE_TASKS, "data.eval")
    system = {"role": "system", "content": config.data.system_prompt}
    if any(system in task.prompt for task in tasks):
        notes.append(
            f"Both models get the run's system prompt, {excerpt(system['content'])}. "
            "To leave it out, add --set data.system_prompt=null."
        )
    like = [replace(task, prompt=[]) for task in own]  # the system prompt is settled already
    tasks = asked_like(like, tasks, config.data, workload.is_graded(config, objects))
    split = workload.with_identity(Split(), tasks, workload.choose_env(config, objects))
    if copies := len(tasks) - len(distinct := split.pick(tasks, len(tasks))):
        notes.append(f"{copies} of {len(tasks)} tasks are copies of others, and count once.")
    return distinct


def summarise(job: Job, before: Rows, after: Rows, constant: Rows) -> dict[str, Any]:
    metric, rewards = job.metric, job.rewards
    gains = {
        name: compare(before, after, name, rewards, constant if name == metric else ())
        for name in score_names(after)
    }
    if job.has_win_rate:
        gains[metric]["win_rate"] = gains[metric]["after"]
    firsts = {row["task"]: (old, row) for old, row in reversed([*zip(before, after, strict=True)])}
    changes = []
    for task, pairs in pairs_by_task(before, after, metric, rewards).items():
        (old, new), (old_row, row) = mean_pair(pairs), firsts[task]
        if old is not None and new is not None and abs(new - old) > DEAD_SPREAD:
            replies = {"before": old_row["completion"], "after": row["completion"]}
            scores = {"before": old, "after": new, "completions": replies}
            changes.append({"prompt": row["prompt"], "answer": row["answer"], **scores})
    changes.sort(key=lambda each: -abs(each["after"] - each["before"]))
    return {
        "eval": gains[metric],
        "verdict": verdict(gains[metric]),
        **parts(before, after, metric, rewards),
        "rewards": gains,
        **classes(job, before, after),
        "better": [each for each in changes if each["after"] > each["before"]],
        "worse": [each for each in changes if each["after"] < each["before"]],
    }


def require_column(tasks: Sequence[Task], column: str) -> None:
    names = dict.fromkeys(str(name) for task in tasks for name in task.info)
    if name_key(column) != "answer" and not any(column in task.info for task in tasks):
        fix = suggest(column, [*names, "answer"])
        raise InputError(f"The tasks have no column {column!r}.", fix, "--by")


def by_column(job: Job, before: Rows, after: Rows, column: str) -> dict[str, Comparison]:
    """The comparison for each value of the column, the commonest first."""

    def value_of(row: Row) -> str:
        is_answer = name_key(column) == "answer"
        value = row["answer"] if is_answer else Columns(row["info"]).get(column)
        return "" if value is None else str(value).strip()

    return compare_by(value_of, before, after, job.metric, job.rewards)


def pass_at_k(
    job: Job, before: Rows, after: Rows, samples: int, pass_score: float
) -> dict[str, Comparison]:
    by_task = pairs_by_task(before, after, job.metric, job.rewards).values()
    sides = [([old for old, _ in pairs], [new for _, new in pairs]) for pairs in by_task]
    return {
        str(k): paired(
            ((pass_at(k, old, pass_score), pass_at(k, new, pass_score)) for old, new in sides),
            f"pass@{k}",
        )
        for k in sorted({samples, *(2**power for power in range(samples.bit_length()))})
    }


def pass_at(k: int, scores: Sequence[float | None], pass_score: float) -> float | None:
    """The chance that at least one of k scored attempts passes (Chen et al. 2021)."""
    scored = [score for score in scores if score is not None]
    failed = sum(score < pass_score - DEAD_SPREAD for score in scored)
    return 1 - math.comb(failed, k) / math.comb(len(scored), k) if len(scored) >= k else None
