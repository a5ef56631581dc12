"""What supervised training learns from: files, an earlier run's best, or demonstrations."""

import itertools
import json
import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from art_unsloth.config import Config
from art_unsloth.config.schema import FROM_PYTHON, SourceSettings
from art_unsloth.data.conversations import (
    Conversation,
    conversations_from_python,
    load_conversations,
)
from art_unsloth.data.sources import is_file_source, tasks_from_python
from art_unsloth.envs.building import BUILT_IN_ENVS
from art_unsloth.envs.live import EnvSpec
from art_unsloth.envs.tasks import BUILT_IN_TASKS
from art_unsloth.envs.tools import as_result, by_name
from art_unsloth.errors import InputError, suggest
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.history import REWRITTEN
from art_unsloth.runs.files import Row, read_rows
from art_unsloth.runs.folder import RunFolder
from art_unsloth.training.job.context import opening_of
from art_unsloth.training.job.split import Split
from art_unsloth.training.job.workload import PythonObjects
from art_unsloth.types import Task, ToolSchema, Transcript

_DEMONSTRATIONS = 512


@dataclass(kw_only=True)
class LaterSegment(Transcript):
    opening_ids: list[int]  # of its conversation, which tell the task that it answers


@dataclass(frozen=True)
class SftData:
    training: list[Transcript]
    steps: int
    held_out: list[Transcript]
    written: tuple[list[Conversation], list[Conversation]]  # what those two were made from
    validate_every: int = 0  # steps between looks at `held_out`, which then ends the training

    @property
    def tasks(self) -> list[Task]:
        """Those that the training transcripts answer."""
        return [each.task for each in self.written[0]]

    def share_of_time(self, tokens: float) -> float:
        """How long its replies take to sample, beside replies of that many tokens."""
        own = sum(sum(each.loss_mask) for each in self.training) / max(1, len(self.training))
        return max(0.1, own / max(1, tokens))  # the prompts take their time too

    @property
    def context_length(self) -> int:
        return max(len(t.prompt_ids) + len(t.completion_ids) for t in self.training + self.held_out)


def brings_no_tasks(config: Config, objects: PythonObjects) -> bool:
    """Whether the `sft` command has only transcripts, and so is evaluated on some of those."""
    if objects.tasks is not None:
        return False
    is_own_data = config.data.train_name not in BUILT_IN_TASKS and not _is_run(
        config.data.train_name
    )
    return objects.transcripts is not None or (config.sft.data is None and is_own_data)


def read_conversations(config: Config, objects: PythonObjects) -> list[Conversation]:
    sources = [SourceSettings(source=config.sft.data)] if config.sft.data else config.data.sources
    if objects.transcripts is not None:
        found = conversations_from_python(objects.transcripts, config.data)
    else:
        found = [each for source in sources for each in _read(source, config)]
    if not (conversations := objects.split(config).sample(found, config.sft.max_samples)):
        raise InputError(
            f"{config.sft.data or config.data.train_name} has no transcripts to learn.",
            "Add at least one.",
        )
    return conversations


def _read(entry: SourceSettings, config: Config) -> Iterable[Conversation]:
    source, data = entry.source, config.data.model_copy()
    data.subset = entry.subset or data.subset
    if source == FROM_PYTHON:
        cause = "These transcripts were handed over as Python objects."
        raise InputError(cause, "Pass them again, or name a file.")
    if source in BUILT_IN_TASKS:
        return demonstrations(source, config)
    if _is_run(source):
        best_first = best_rollouts(RunFolder.existing(Path(source)), config.sft.top_share)
        return best_first[: config.sft.max_samples]
    if "/" in source or is_file_source(source):
        return load_conversations(source, data, data.train_split)
    cause = f"{source!r} is not a file, a run, a built-in task or a hub data set."
    raise InputError(cause, suggest(source, _demonstrable()))


def demonstrations(name: str, config: Config) -> Iterator[Conversation]:
    """Scripted calls on training tasks, answered by the real tools."""
    built_in = BUILT_IN_TASKS[name]
    if built_in.solve is None:
        fix = "Name transcripts with --train-file or in sft.data, or one of: "
        fix += ", ".join(_demonstrable())
        raise InputError(f"The task {name} has no demonstrations.", fix)
    tools = by_name(BUILT_IN_ENVS[built_in.env](config.data))
    tasks = built_in.generate(config.sft.max_samples or _DEMONSTRATIONS, config.data, False)
    for task in tasks_from_python(tasks, config.data):
        messages = list(task.prompt)
        for turn, scripted in enumerate(built_in.solve(task), 1):
            call = scripted.numbered(turn, 1)
            result = as_result(
                tools[call.name].bind(call.arguments)(), config.env.max_result_length
            )
            asking = {"role": "assistant", "content": "", "tool_calls": [call.as_dict()]}
            messages += [asking, call.answered(result)]
        messages.append({"role": "assistant", "content": f"Answer: {task.answer}"})
        yield Conversation(messages, [tool.schema for tool in tools.values()], is_scripted=True)


def best_rollouts(run: RunFolder, top_share: float) -> list[Conversation]:
    """Best first: whole, clean episodes that lead their group and beat the run's worst total."""
    totals: list[float] = []
    leaders: list[Row] = []
    for _, rows in itertools.groupby(read_rows(run.rollouts), lambda r: (r["step"], r["group"])):
        group = list(rows)
        totals += [row["total"] for row in group]
        best = max(row["total"] for row in group)
        leaders += [row for row in group if row["total"] == best and _is_clean(row)]
    totals.sort(reverse=True)
    least = totals[math.ceil(top_share * len(totals)) - 1] if totals else 0
    chosen = {
        json.dumps(messages): Conversation(messages, row.get("tools", []))
        for row in sorted(leaders, key=lambda row: (-row["total"], -row["step"]))
        if row["total"] >= least and row["total"] > totals[-1]
        for messages in [row["prompt"] + row["completion"]]
    }
    if not chosen:
        cause = f"No finished rollout of {run.path} scored above the others."
        raise InputError(cause, "Choose a run in which the model sometimes succeeded.")
    return list(chosen.values())


def evaluation_prompts(
    tasks: list[Task], trained: list[Task], env: EnvSpec, split: Split
) -> set[Hashable]:
    """As the model sees them. An opening that several tasks share gives no task away."""
    if env.agent or not env.is_users:
        return set(map(split.key, tasks))
    keys = [split.key(Task(opening_of(task, env)[0])) for task in [*tasks, *trained[:1]]]
    return {key for key in keys[: len(tasks)] if keys.count(key) == 1}


def quoting(conversations: list[Conversation], tasks: list[Task], split: Split) -> set[Hashable]:
    """Those that open with one of the tasks' questions, around which an agent may put more."""
    questions = {task.question for task in tasks} - {""}
    asked = (each.task for each in conversations)
    return {split.key(x) for x in asked if any(question in x.question for question in questions)}


def prepare_sft_data(
    conversations: list[Conversation],
    barred: set[Hashable] | None,
    split: Split,
    chat: ChatFormat,
    tools: list[ToolSchema],
    config: Config,
    limit: int | None,
    notes: list[str],
) -> SftData:
    """`barred` are the evaluation's prompts; without it, transcripts are held out instead."""
    held: list[Conversation] = []
    if barred is None:
        has_file = bool(config.data.eval and config.eval.size)
        pool = conversations
        if has_file:
            pool = list(
                load_conversations(str(config.data.eval), config.data, config.data.eval_split)
            )
        tasks, size = [each.task for each in pool], config.eval.size
        picked = split.pick(tasks, size) if has_file else split.hold_out(tasks, size)[1]
        places = {id(task): place for place, task in enumerate(tasks)}
        held = [pool[places[id(task)]] for task in picked]
        barred = set(map(split.key, tasks if has_file else picked))
    kept = [each for each in conversations if split.key(each.task) not in barred]
    if not held and len(kept) < len(conversations):
        count = len(conversations) - len(kept)
        notes.append(f"{count} transcripts answer an evaluation task, and are left out.")

    offered = {tool["function"]["name"] for tool in tools}
    if lacking := sorted({name for each in kept for name in each.called} - offered):
        notes.append(f"The transcripts call {', '.join(lacking)}, which the environment lacks.")

    def tools_of(each: Conversation) -> list[ToolSchema]:
        """The run's own wherever they will do, so that the prompt is the one that GRPO sees."""
        return (
            tools
            if each.tools is None or (each.is_scripted and each.called <= offered)
            else each.tools
        )

    def fitting(candidates: list[Conversation]) -> list[Transcript]:
        made = [each for c in candidates for each in _segments(c, tools_of(c), chat)]
        short = [t for t in made if not limit or len(t.prompt_ids + t.completion_ids) <= limit]
        if dropped := len(made) - len(short):
            notes.append(
                f"{dropped} of {len(made)} transcripts exceed {limit} tokens, and are left out."
            )
        return short

    if not (training := fitting(kept)):
        cause = "Every transcript is too long for the context, or answers an evaluation task."
        raise InputError(cause, "Raise model.max_seq_length, or give other transcripts.")
    sft = config.sft
    batches = math.ceil(len(training) / sft.per_device_train_batch_size)
    steps = sft.num_train_epochs * math.ceil(batches / sft.gradient_accumulation_steps)
    return SftData(training, sft.max_steps or steps, fitting(held), (kept, held))


def _segments(talk: Conversation, tools: list[ToolSchema], chat: ChatFormat) -> list[Transcript]:
    opening = chat.prompt_ids(talk.task.prompt, tools)
    return [
        each if each.prompt_ids == opening else LaterSegment(**vars(each), opening_ids=opening)
        for each in chat.transcripts(talk.messages, tools)
    ]


def _is_run(source: str) -> bool:
    return is_file_source(source) and Path(source, "run.json").is_file()


def _is_clean(row: Row) -> bool:
    is_one_whole = row["stop_reason"] == "done" and "failure" not in row
    is_one_whole &= all(cause == REWRITTEN for cause in row.get("breaks", ()))
    return is_one_whole and not any(m.get("error") for m in row["completion"])


def _demonstrable() -> list[str]:
    return [name for name, task in BUILT_IN_TASKS.items() if task.solve]
