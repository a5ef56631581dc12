"""The part of the check that reads the tasks, rewards and transcripts."""

from collections.abc import Callable, Set
from contextlib import AbstractContextManager
from dataclasses import replace

from art_unsloth.audit.probes import reference_answer
from art_unsloth.audit.references import grading_reward, unpaid_references
from art_unsloth.backends.architecture import Architecture
from art_unsloth.config import Config
from art_unsloth.envs.live import EnvSpec
from art_unsloth.errors import InputError, Problem, excerpt
from art_unsloth.rewards.answers.words import label_key
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.training import transcripts, workload
from art_unsloth.training.context import fit_context, opening_of
from art_unsloth.training.instructions import asked_like, with_instruction
from art_unsloth.training.job import Report
from art_unsloth.training.planning import estimated_prompt_tokens
from art_unsloth.training.preview import preview
from art_unsloth.training.regression_sets import RegressionSet, read_regression_set
from art_unsloth.training.workload import Given
from art_unsloth.types import Kind, Reward, Task

_LONG_ANSWER = 20  # words


class WorkloadCheck:
    """`part` collects a block's problems, and `at_fault` are the settings that were not valid."""

    def __init__(
        self,
        config: Config,
        given: Given,
        report: Report,
        part: Callable[..., AbstractContextManager[None]],
        at_fault: Set[str],
    ) -> None:
        self._config, self._given, self._part, self._at_fault = config, given, part, at_fault
        self._problems, self._notes, self._facts = report.problems, report.notes, report.facts
        self.env: EnvSpec | None = None
        self.lessons: transcripts.Lessons | None = None
        self.tasks: list[Task] = []
        self.evaluation: list[Task] | None = None
        self.rewards: list[Reward] = []
        self.metric = "logprob"
        self.split = given.split(config)
        self.also: list[RegressionSet] = []
        self.prompt_tokens = self.mean_prompt_tokens = self.transcript_tokens = 0

    def check_env(self) -> None:
        with self._part():
            self.env = workload.choose_env(self._config, self._given)

    def check_data(
        self, kind: Kind, architecture: Architecture | None, chat: ChatFormat | None, seen: set[str]
    ) -> None:
        """Without the model's files, no lengths are checked. `seen` shaped model.adapter."""
        config, given = self._config, self._given
        self._architecture, self._chat = architecture, chat
        self.split = given.split(config, seen)
        has_tasks = kind != "sft" or not transcripts.brings_no_tasks(config, given)
        if has_tasks:
            self._check_tasks()
            self._check_rewards()
            self._check_sides()
        if kind == "sft" or config.sft.data or given.transcripts is not None:
            with self._part("sft.data" if has_tasks else "data.train"):
                self._check_transcripts(has_tasks)
        for index, source in enumerate(config.eval.also if self.env and not self._problems else ()):
            with self._part(f"eval.also.{index}"):
                self._check_also(source)

    def _check_tasks(self) -> None:
        config, given = self._config, self._given
        if given.only_evaluated:
            self.tasks = given.only_evaluated
        elif not self._at_fault & {"data", "data.train"}:
            with self._part("data.train"):
                self.tasks = workload.read_training_tasks(config, given)
        with self._part("data.eval"):
            self.evaluation = given.only_evaluated or workload.read_evaluation_tasks(config, given)
            if self.evaluation and given.split_version > 1 and not given.only_evaluated:
                graded = workload.is_graded(config, given)
                self.evaluation = asked_like(self.tasks, self.evaluation, config.data, graded)
            if self.tasks and self.evaluation:
                workload.require_like_tasks(config, given, self.evaluation)
        if self.env and self.env.tools and self.env.max_turns == 1:
            self._notes.append("With env.max_turns at 1, the model never sees a tool's result.")

    def _check_rewards(self) -> None:
        config = self._config
        everything = self.tasks + (self.evaluation or []) if self.tasks and self.env else None
        with self._part():
            self.rewards = workload.choose_rewards(config, everything, self._given, self.env)
            self._facts["rewards"] = {reward.name: reward.weight for reward in self.rewards}
        if self.rewards and self.env and not any(k.startswith("rewards") for k in self._at_fault):
            if not any(reward.weight for reward in self.rewards):
                fix = "Give one reward a weight."
                self._problems.append(Problem("Every weight is 0.", fix, "rewards"))
            with self._part():
                self.metric = workload.choose_metric(config, self.rewards)

    def _check_sides(self) -> None:
        if not (self.tasks and self.env):
            return
        config, notes = self._config, self._notes
        with self._part("data.train"):
            self.split = split = workload.with_identity(self.split, self.tasks, self.env)
            first = tasks = self.tasks
            held = self._given.only_evaluated
            if held is None:
                tasks, held = workload.separate(
                    tasks, self.evaluation, split, config.eval.size, notes
                )
            if self.rewards:
                self._check_side("training", tasks)
                self._check_side("evaluation", held)
                self._check_answers(tasks)
            if self._architecture and self._chat:
                tasks, held, self.prompt_tokens, self.mean_prompt_tokens = fit_context(
                    tasks, held, self._chat, self.env, config, self._architecture, notes
                )
            self.tasks, self.evaluation = tasks, held
            self._facts |= {"training_tasks": len(tasks), "evaluation_tasks": len(held)}
            if self._given.only_evaluated is None:
                self._facts |= preview(config, first, self.env, self._chat)

    def _check_side(self, side: str, tasks: list[Task]) -> None:
        """A column that only the other side has would fail once the model is loaded."""
        try:
            workload.choose_rewards(self._config, tasks or None, self._given, self.env)
        except InputError as error:
            self._problems += [
                Problem(f"In the {side} tasks: {p.cause}", p.fix, p.key) for p in error.problems
            ]
            return
        unanswered = sum(task.answer is None for task in tasks)
        if unanswered and any(reward.name == "correctness" for reward in self.rewards):
            self._notes.append(f"{unanswered} of {len(tasks)} {side} tasks have no answer.")

    def _check_answers(self, tasks: list[Task]) -> None:
        """Whether `correctness` can ever be earned."""
        grader, labels = grading_reward(self.rewards), self._config.data.labels
        if self._given.only_evaluated or not grader or grader.span is None:
            return
        known = set(map(label_key, labels or ()))
        answers = [task.answer for task in tasks if isinstance(task.answer, str | int)]
        if labels and (odd := [x for x in answers if label_key(str(x)) not in known]):
            cause = f"{len(odd)} tasks have an answer that is no label, such as {excerpt(odd[0])}."
            self._problems.append(Problem(cause, "Add it, or correct those tasks.", "data.labels"))
        if self._config.health.audit:
            self._problems += [
                Problem(x.cause, x.fix, "rewards") for x in unpaid_references(tasks, grader)
            ]
        lengths = sorted(len((reference_answer(task) or "").split()) for task in tasks[:100])
        if (words := lengths[len(lengths) // 2]) > _LONG_ANSWER and answers:
            self._notes.append(
                f"A typical answer has {words} words, and correctness pays only for an exact "
                "match. Name a column of short answers in data.answer_column, score with a judge, "
                "or use `sft`."
            )

    def _check_transcripts(self, has_tasks: bool) -> None:
        config = self._config
        conversations = transcripts.read_conversations(config, self._given)
        if len(added := {task.instruction for task in self.tasks}) == 1:  # as GRPO will ask
            text = added.pop()
            conversations = [
                replace(x, messages=with_instruction(x.messages, text)) for x in conversations
            ]
        whole = [Task(each.messages) for each in conversations] if self._chat is None else []
        self.transcript_tokens = estimated_prompt_tokens(whole, self.env)
        if self._architecture and self._chat and self.env:
            split = replace(self.split, identity="prompt")
            self.lessons = transcripts.prepare_lessons(
                conversations,
                transcripts.evaluation_prompts(self.evaluation or [], self.tasks, self.env, split)
                if has_tasks
                else None,
                split,
                self._chat,
                opening_of(self.tasks[0] if self.tasks else conversations[0].task, self.env)[1],
                config,
                config.model.max_seq_length or self._architecture.context_length,
                self._notes,
            )
            self._facts |= {
                "transcripts": len(self.lessons.training),
                "sft_steps": self.lessons.steps,
            }

    def _check_also(self, source: str) -> None:
        assert self.env
        trained = self.tasks + (self.lessons.tasks if self.lessons else [])
        also = read_regression_set(
            source, self._config, self._given, self.env, self.tasks, trained, self._notes
        )
        if self._architecture and self._chat:
            tasks, _, longest, _ = fit_context(
                also.tasks, [], self._chat, also.env, self._config, self._architecture, self._notes
            )
            also = replace(also, tasks=tasks, prompt_tokens=longest)
        self.also.append(also)
