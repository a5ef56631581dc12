"""The vocabulary: a Task goes into an Env, a Sampler plays it, Rewards score the Rollout."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Protocol

from art_unsloth.columns import Columns
from art_unsloth.errors import InputError, excerpt

TOTAL = "total"  # the name of the weighted sum of all rewards
Kind = Literal["grpo", "sft", "adapt"]  # of a run
Message = dict[str, Any]
ToolSchema = dict[str, Any]  # OpenAI's: {"type": "function", "function": {"name": ...}}
ToolError = Literal["malformed", "unknown", "arguments", "exception", "timeout"]
_RESULT_ROLES = ("tool", "function", "ipython")
StopReason = Literal["done", "turn_limit", "token_limit", "error"]


def as_messages(value: object, role: str = "user") -> list[Message]:
    """Chat messages from a string, one message or a list of them."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    items = [value] if isinstance(value, Mapping) else value
    if not isinstance(items, list | tuple):
        raise _not_messages(value)
    return [_as_message(item) for item in items]


def _as_message(item: object) -> Message:
    if not isinstance(item, Mapping) or not isinstance(item.get("role"), str):
        raise _not_messages(item)
    if older := item.get("function_call"):  # OpenAI's form before tool_calls
        item = {**item, "function_call": None, "tool_calls": [{"function": older}]}
    content = item.get("content")
    if not content and item.get("tool_calls"):
        content = ""
    if isinstance(content, list) and content and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str) and content is not None and item["role"] in _RESULT_ROLES:
        content = json.dumps(content, ensure_ascii=False, default=str)
    if not isinstance(content, str):
        raise _not_messages(item)
    # Parquet pads every message with the others' keys, and templates test for a key's presence.
    return {**{k: v for k, v in item.items() if v is not None}, "content": content}


def opening_length(messages: Sequence[Message]) -> int:
    """How many come before the first reply. A greeting before the user's first turn is none."""
    roles = [message["role"] for message in messages]
    asked = roles.index("user") if "user" in roles else 0
    later = (i for i in range(max(asked, 1), len(roles)) if roles[i] == "assistant")
    return next(later, len(roles))


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _not_messages(value: object) -> InputError:
    return InputError(
        f"{excerpt(value)} is neither text nor a chat message.",
        'Give text, or a list such as [{"role": "user", "content": "2 + 2?"}].',
    )


@dataclass(frozen=True)
class ToolCall:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    fault: str = ""  # why a call that the model began cannot be read

    @classmethod
    def all_in(cls, message: Message) -> list["ToolCall"]:
        """OpenAI writes the arguments as JSON text, and Transformers as a dict."""
        calls = []
        try:
            for entry in message.get("tool_calls") or ():
                function = entry.get("function") or entry
                given = function.get("arguments") or {}
                arguments = json.loads(given) if isinstance(given, str) else given
                if not function["name"].strip():
                    raise ValueError
                calls.append(cls(function["name"], {**arguments}, entry.get("id") or ""))
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            raise InputError(
                f"{excerpt(message['tool_calls'])} is not a list of tool calls.",
                'Write each as {"function": {"name": "add", "arguments": {"a": 1}}}.',
            ) from error
        return calls

    def numbered(self, turn: int, position: int) -> "ToolCall":
        return replace(self, id=f"call_{turn}_{position}")

    def as_dict(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}

    def as_sent(self) -> dict[str, Any]:
        """As OpenAI's API has it, with the arguments as JSON text."""
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return self.as_dict() | {"function": function}

    def answered(self, text: str, error: ToolError | None = None) -> Message:
        answer = {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": text}
        return {**answer, "error": error} if error else answer


@dataclass(frozen=True, init=False, slots=True)
class Task:
    """One problem. `info` holds every original column; `seed` starts the environment."""

    prompt: list[Message]
    answer: Any
    info: dict[str, Any]
    seed: int
    source: str = field(repr=False)  # which entry of data.train it is from, if there are several
    labels: tuple[str, ...] = field(repr=False)  # all possible answers, if it is a classification
    instruction: str = field(repr=False)  # what was added to its system message

    def __init__(
        self,
        prompt: str | Sequence[Message],
        answer: Any = None,
        info: Mapping[str, Any] | None = None,
        seed: int = 0,
        *,
        source: str = "",
        labels: Sequence[str] = (),
        instruction: str = "",
    ) -> None:
        object.__setattr__(self, "prompt", as_messages(prompt))
        object.__setattr__(self, "answer", answer)
        object.__setattr__(self, "info", Columns(info or {}))
        object.__setattr__(self, "seed", seed)
        object.__setattr__(self, "source", source)
        object.__setattr__(self, "labels", tuple(labels))
        object.__setattr__(self, "instruction", instruction)

    @property
    def question(self) -> str:
        """The last user message."""
        return _last_content(self.prompt, "user")

    @property
    def label(self) -> str:
        """How a message to the user names this task."""
        return excerpt(self.question) if self.question else f"with seed {self.seed}"


@dataclass(frozen=True)
class Step:
    """An environment's answer to a reply. With no messages to show, the episode ends."""

    messages: str | Sequence[Message] = ()
    reward: float = 0.0  # NaN leaves the return unscored
    done: bool = False
    error: str | None = None  # it failed through no fault of the model's, and goes unscored


class Env:
    """One instance plays one episode. It sees messages, never tokens.

    As it stands this is the single-turn environment: it asks the task and ends on the reply.
    Any method may be async.
    """

    tools: Sequence[Callable[..., Any]] = ()  # a reply that calls one does not reach `step`
    max_turns: int | None = None

    def reset(self, task: Task) -> str | Sequence[Message]:
        return task.prompt

    def step(self, reply: Message) -> Step:
        return Step(done=True)

    def get_reward(self) -> float:
        """Added to the steps' rewards once the episode is over, also at a limit."""
        return 0.0

    def close(self) -> Any:
        """Always called, after scoring."""


@dataclass
class Transcript:
    """An episode as the model saw it. The last three lists are equally long."""

    prompt_ids: list[int] = field(default_factory=list)
    completion_ids: list[int] = field(default_factory=list)
    loss_mask: list[int] = field(default_factory=list)  # 1 where the model sampled the token
    logprobs: list[float] = field(default_factory=list)  # the sampler's; 0 where masked

    def add_sampled(self, sample: "Sample") -> None:
        self.completion_ids += sample.token_ids
        self.loss_mask += [int(n not in sample.forced) for n in range(len(sample.token_ids))]
        self.logprobs += sample.logprobs

    def beginning(self, count: int) -> "Transcript":
        parts = (self.completion_ids[:count], self.loss_mask[:count], self.logprobs[:count])
        return Transcript(self.prompt_ids, *parts)

    def add_observed(self, token_ids: list[int]) -> None:
        self.completion_ids += token_ids
        self.loss_mask += [0] * len(token_ids)
        self.logprobs += [0.0] * len(token_ids)


@dataclass(kw_only=True)
class Rollout(Transcript):
    """One played episode and, once it is scored, its scores. Its ids are its first segment's."""

    task: Task
    messages: list[Message]  # the whole conversation
    opening_length: int  # how many of the messages came before the first reply
    tools: list[ToolSchema] = field(default_factory=list)
    # A new segment begins wherever the model's context is no longer a continuation of the last.
    later_segments: list[Transcript] = field(default_factory=list)
    breaks: list[str] = field(default_factory=list)  # why each of those began
    is_constrained: bool = False  # a grammar limited its tokens, which raises their log-probs
    stop_reason: StopReason = "done"
    has_cut_reply: bool = False  # a reply ran into a limit, whether or not the episode went on
    error: str | None = None  # what stopped it, if the reason is "error"
    failure: str | None = None  # how the user's code failed in it, if it did
    step: int = 0  # optimizer steps taken before it was played
    env: Any = None  # alive until scoring ends
    scratch: Path | None = None  # its MCP servers' folder, which also lasts until then
    env_return: float = 0.0  # the sum of its steps' rewards
    scores: dict[str, float | None] = field(default_factory=dict)  # None means unscored
    reasons: dict[str, str] = field(default_factory=dict)
    total: float = 0.0
    advantage: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)  # logged as means over the step

    @classmethod
    def of(cls, task: Task, completion: str | Sequence[Message], step: int = 0) -> "Rollout":
        """A rollout that no model played, for trying rewards on."""
        messages = [*task.prompt, *as_messages(completion, role="assistant")]
        return cls(task=task, messages=messages, opening_length=len(task.prompt), step=step)

    def fail(self, cause: str) -> None:
        self.stop_reason, self.error, self.failure = "error", cause, cause

    @property
    def segments(self) -> list[Transcript]:
        return [self, *self.later_segments]

    @property
    def completion_tokens(self) -> int:
        return sum(len(segment.completion_ids) for segment in self.segments)

    @property
    def sampled_tokens(self) -> int:
        return sum(sum(segment.loss_mask) for segment in self.segments)

    @property
    def completion(self) -> list[Message]:
        """The first reply and everything after it."""
        return self.messages[self.opening_length :]

    @property
    def text(self) -> str:
        """The last reply."""
        return _last_content(self.completion, "assistant")

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Those that could be read, whether or not they then worked."""
        return [call for message in self.completion for call in ToolCall.all_in(message)]

    @property
    def tool_errors(self) -> list[ToolError]:
        return [m["error"] for m in self.completion if m["role"] == "tool" and m.get("error")]


def _last_content(messages: list[Message], role: str) -> str:
    return next((m["content"] for m in reversed(messages) if m["role"] == role), "")


class Score(float):
    """A float that also says, in one line, why."""

    reason: str

    def __new__(cls, value: float, reason: str = "") -> "Score":
        score = super().__new__(cls, value)
        score.reason = reason
        return score


@dataclass(frozen=True)
class Reward:
    """A named, weighted function from one group of rollouts to a float or None for each."""

    name: str
    function: Callable[..., Any]
    weight: float = 1.0
    relative: bool = False  # its scores mean something only beside the rest of the group's
    is_async: bool = False
    model: Any = None  # the judge or the classifier that it asks
    scores_singly: bool = False  # it needs no group, so its rollouts can be scored side by side
    is_built_in: bool = False
    timeout: float | None = None  # seconds for one call of a user's own, if not the usual
    is_serial: bool = False  # its calls must not overlap with those of any other
    span: float | None = None  # from its lowest score to its highest, if that is known

    def __call__(self, rollouts: Rollout | Sequence[Rollout]) -> Any:
        if isinstance(rollouts, Rollout):
            return self.function([rollouts])[0]
        return self.function(list(rollouts))


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_p: float = 0.0

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k > 0 or self.min_p > 0

    @property
    def settings(self) -> dict[str, Any]:
        """By the names that vLLM and Transformers give them."""
        usual = {"temperature": self.temperature, "top_p": self.top_p, "top_k": self.top_k}
        return usual | ({"min_p": self.min_p} if self.min_p else {})


@dataclass(frozen=True)
class Request:
    token_ids: list[int]
    max_tokens: int
    seed: int
    episode: int  # the same in every turn of an episode; a group's numbers are adjacent
    rollout: Rollout | None = field(default=None, repr=False, compare=False)  # the episode so far
    grammar: Any = None  # a JsonGrammar, which the reply has to follow
    stop: tuple[str, ...] = ()  # what follows one of these is dropped, so a sampler may end there


@dataclass
class Sample:
    token_ids: list[int]  # with the stop token, if one was drawn
    logprobs: list[float]  # after temperature and top-p, but from a vLLM server before them
    finish_reason: Literal["stop", "length"]
    forced: range = range(0)  # the places of the tokens that the model did not choose


class Sampler(Protocol):
    def session(self) -> AbstractContextManager[None]:
        """Take up the model's current adapter, and keep the prefix cache until the block ends."""

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Sample]:
        """Continue each request. Call it inside a session."""


class StreamingSampler(ABC):
    """A sampler that admits new requests while others are still decoding, as vLLM does."""

    @abstractmethod
    def stream(
        self,
        take: Callable[[], Sequence[Request]],
        sampling: Sampling,
        answer: Callable[[Request, Sample], None],
    ) -> None:
        """Keep calling `take` for new requests. Returns once all that it gave are answered."""

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Sample]:
        left, samples = iter([requests]), dict[int, Sample]()
        self.stream(lambda: next(left, ()), sampling, lambda x, y: samples.update({id(x): y}))
        return [samples[id(request)] for request in requests]


def derive_seed(*parts: object) -> int:
    """A seed that depends on nothing but its parts, so a resumed run draws the same ones."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()) >> 1
