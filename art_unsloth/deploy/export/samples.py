"""The run's own conversations, to try an export on."""

import itertools
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from art_unsloth.config import Config
from art_unsloth.data.conversations import Conversation
from art_unsloth.errors import InputError
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.runs.step_log import read_rows
from art_unsloth.runs.trained import Trained
from art_unsloth.training.transcripts import read_conversations
from art_unsloth.training.workload import NOTHING_GIVEN

# A 7B model on a CPU reads each of these tokens three times, and each scored one is a vocabulary
# of floats in memory.
_MOST_CONVERSATIONS, _MOST_TOKENS, _MOST_SCORED = 8, 1024, 32
_LOOKED_AT = 256
_STAND_INS = (
    ("What is 17 + 25?", "17 + 25 = 42, so the answer is 42."),
    ("Name a large city.", "Tokyo, the capital of Japan, is one of the largest."),
    ("Write Python that doubles x.", "def double(x):\n    return 2 * x"),
)


@dataclass(frozen=True)
class Samples:
    token_ids: list[list[int]]
    scored: list[list[int]]  # for each, the positions whose next token is the model's own
    system_prompt: str | None
    are_the_runs: bool


def find_samples(trained: Trained, config: Config, chat: ChatFormat) -> Samples:
    own = _distinct(_logged(trained)) or _distinct(_taught(config))
    chosen = own or [
        Conversation([{"role": "user", "content": ask}, {"role": "assistant", "content": reply}])
        for ask, reply in _STAND_INS
    ]
    token_ids: list[list[int]] = []
    scored: list[list[int]] = []
    for conversation in chosen[:_MOST_CONVERSATIONS]:
        transcript = chat.transcript(conversation.messages, conversation.tools or ())
        before = len(transcript.prompt_ids) - 1
        positions = [before + i for i, is_own in enumerate(transcript.loss_mask) if is_own]
        positions = positions[:_MOST_SCORED]
        ids = [*transcript.prompt_ids, *transcript.completion_ids][: positions[-1] + 1]
        if token_ids and sum(map(len, token_ids)) + len(ids) > _MOST_TOKENS:
            continue
        token_ids.append(ids)
        scored.append(positions)
    return Samples(token_ids, scored, _system_prompt(own, config), bool(own))


def _logged(trained: Trained) -> Iterator[Conversation]:
    """Replies from about the adapter's own step come first."""
    folder = trained.folder
    evaluations = sorted(
        folder.evaluations.glob("step-*.json"),
        key=lambda file: abs(int(file.stem.removeprefix("step-")) - trained.step),
    )
    evaluated = (row for file in evaluations[:1] for row in json.loads(file.read_bytes()))
    for row in itertools.chain(evaluated, read_rows(folder.rollouts)):
        if row.get("prompt") and row.get("completion"):
            yield Conversation(row["prompt"] + row["completion"], row.get("tools"))


def _taught(config: Config) -> Iterator[Conversation]:
    """A supervised run logs no conversations, but its transcripts may still be there."""
    with suppress(InputError):
        yield from read_conversations(config, NOTHING_GIVEN)


def _distinct(conversations: Iterator[Conversation]) -> list[Conversation]:
    usable = [
        each
        for each in itertools.islice(conversations, _LOOKED_AT)
        if any(m["role"] == "assistant" and m.get("weight") != 0 for m in each.messages)
    ]
    by_prompt = {repr(each.task.prompt): each for each in usable}
    return list(by_prompt.values()) if len(by_prompt) >= _MOST_CONVERSATIONS else usable


def _system_prompt(conversations: list[Conversation], config: Config) -> str | None:
    """A task or an environment may bring its own, in place of the setting."""
    openings = (each.messages[0] for each in conversations)
    prompts = {first["content"] if first["role"] == "system" else None for first in openings}
    return prompts.pop() if len(prompts) == 1 else config.data.system_prompt
