"""The run's own conversations, to try an export on."""

from dataclasses import dataclass

from art_unsloth.config import Config
from art_unsloth.data.conversations import Conversation
from art_unsloth.deploy.as_measured import own_conversations
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.runs.trained import Trained

# A 7B model on a CPU reads each of these tokens three times, and each scored one is a vocabulary
# of floats in memory.
_MOST_CONVERSATIONS, _MOST_TOKENS, _MOST_SCORED = 8, 1024, 32
_STAND_INS = (
    ("What is 17 + 25?", "17 + 25 = 42, so the answer is 42."),
    ("Name a large city.", "Tokyo, the capital of Japan, is one of the largest."),
    ("Write Python that doubles x.", "def double(x):\n    return 2 * x"),
)


@dataclass(frozen=True)
class Samples:
    token_ids: list[list[int]]
    scored: list[list[int]]  # for each, the positions whose next token is the model's own
    are_the_runs: bool


def find_samples(trained: Trained, config: Config, chat: ChatFormat) -> Samples:
    own = _distinct(own_conversations(trained, config))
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
    return Samples(token_ids, scored, bool(own))


def _distinct(conversations: list[Conversation]) -> list[Conversation]:
    usable = [
        each
        for each in conversations
        if any(m["role"] == "assistant" and m.get("weight") != 0 for m in each.messages)
    ]
    by_prompt = {repr(each.task.prompt): each for each in usable}
    return list(by_prompt.values()) if len(by_prompt) >= _MOST_CONVERSATIONS else usable
