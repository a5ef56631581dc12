"""An agent's conversations, kept in the token ids that were sampled.

A client sends its history back as text. Encoding that again would give ids that the model never
drew. So a request that continues an earlier one gets that one's ids, and only the rest is encoded.
Any other request begins a new segment.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from art_unsloth.errors import excerpt
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.thinking import after_thinking
from art_unsloth.types import Message, ToolCall, ToolSchema, Transcript

REWRITTEN = "the model's chat template rewrites earlier turns, as it does to drop their thinking"


@dataclass
class _Segment:
    transcript: Transcript
    tools: list[ToolSchema]
    messages: list[Message] = field(default_factory=list)  # with the replies as they were sampled
    is_whole: bool = True  # the client got all of the last reply


@dataclass(frozen=True)
class Prompt:
    token_ids: list[int]
    messages: list[Message]
    tools: list[ToolSchema]
    known: int = 0  # how many of the messages the history already has
    continued: _Segment | None = None
    cause: str = ""  # why it continues nothing


@dataclass
class History:
    chat: ChatFormat
    messages: list[Message] = field(default_factory=list)  # every one, in the order they came
    breaks: list[str] = field(default_factory=list)
    _segments: list[_Segment] = field(default_factory=list)

    @property
    def transcripts(self) -> list[Transcript]:
        return [segment.transcript for segment in self._segments]

    def prompt(self, messages: list[Message], tools: list[ToolSchema]) -> Prompt:
        known, cause = 0, ""
        if self._segments:
            shared = [(_shared_length(x.messages, messages), x) for x in reversed(self._segments)]
            known, nearest = max(shared, key=lambda x: (x[0], x[0] == len(x[1].messages)))
            if not (cause := self._break(nearest, messages, tools, known)):
                ids = nearest.transcript.prompt_ids + nearest.transcript.completion_ids
                whole, cause = nearest.messages + messages[known:], REWRITTEN
                if (new := self.chat.continuation_ids(whole, known, tools, ids[-1])) is not None:
                    return Prompt(ids + new, whole, tools, known, nearest)
        return Prompt(self.chat.prompt_ids(messages, tools), messages, tools, known, None, cause)

    def add(self, prompt: Prompt, written: Transcript, reply: Message, is_whole: bool) -> None:
        """`written` holds the reply's ids as its completion."""
        segment = prompt.continued
        if not segment or len(segment.messages) > prompt.known:  # another call has continued it
            self.breaks += [prompt.cause or "two calls ran side by side"] * bool(self._segments)
            self._segments.append(segment := _Segment(Transcript(prompt.token_ids), prompt.tools))
        transcript = segment.transcript
        held = len(transcript.prompt_ids) + len(transcript.completion_ids)
        transcript.add_observed(prompt.token_ids[held:])
        transcript.completion_ids += written.completion_ids
        transcript.loss_mask += written.loss_mask
        transcript.logprobs += written.logprobs
        segment.messages, segment.is_whole = [*prompt.messages, reply], is_whole
        # A history that was rewritten may still quote earlier turns.
        said = [] if prompt.continued or prompt.cause == REWRITTEN else [*map(_gist, self.messages)]
        self.messages += [m for m in prompt.messages[prompt.known :] if _gist(m) not in said]
        self.messages.append(reply)

    def _break(
        self, segment: _Segment, messages: list[Message], tools: list[ToolSchema], known: int
    ) -> str:
        """Why the messages do not continue the segment. It is empty if they do."""
        if known == len(messages):
            return "an earlier request was made again"
        if known < len(segment.messages):
            old, new = (_summary(each[known]) for each in (segment.messages, messages))
            return f"message {known + 1} was {old}, and is now {new}"
        if tools != segment.tools:
            return "the tools have changed"
        if not segment.is_whole:
            return "`stop` or `parallel_tool_calls` kept a part of the last reply from the agent"
        return ""


def _shared_length(ours: Sequence[Message], theirs: Sequence[Message]) -> int:
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next((n for n, (a, b) in pairs if _gist(a) != _gist(b)), min(len(ours), len(theirs)))


def _gist(message: Message) -> object:
    """What is left of it without the spelling, the ids and the thinking, which clients change."""
    if message["role"] != "assistant":
        return message["role"], message["content"]
    calls = [replace(call, id="") for call in ToolCall.all_in(message)]
    return after_thinking(message["content"]).strip(), calls


def _summary(message: Message) -> str:
    calls = [call.as_sent()["function"] for call in ToolCall.all_in(message)]
    return f"the {message['role']}'s {excerpt(message['content'] or calls, 60)}"
