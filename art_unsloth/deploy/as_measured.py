"""The system prompt and the decoding that make a trained model behave as it was measured."""

import itertools
import json
from collections.abc import Iterator
from contextlib import suppress

from art_unsloth.config import Config
from art_unsloth.data.conversations import Conversation
from art_unsloth.data.layout import shared_system_prompt
from art_unsloth.errors import InputError
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.runs.files import read_rows
from art_unsloth.runs.trained import Trained
from art_unsloth.training.job.context import Decoding, choose_decoding, evaluation_length
from art_unsloth.training.job.transcripts import read_conversations
from art_unsloth.training.job.workload import NO_OBJECTS

_LOOKED_AT = 256


def measured_decoding(trained: Trained, config: Config, chat: ChatFormat) -> Decoding:
    """A run that was never evaluated on tasks gets the decoding that `eval` would choose."""
    gain, grpo = trained.measured() or {}, config.grpo
    if "decoding" in gain:
        return Decoding(**gain["decoding"])
    if gain.get("n") and gain["metric"] != "logprob":  # run format 1 evaluated as it trained
        temperature = (
            grpo.temperature if config.eval.temperature is None else config.eval.temperature
        )
        cuts = (grpo.top_p, grpo.top_k) if temperature else ()
        return Decoding(temperature, *cuts, max_completion_length=grpo.max_completion_length)
    return choose_decoding(config, chat, evaluation_length(config))


def system_prompt_of(trained: Trained, config: Config) -> str | None:
    """The run's tasks, transcripts or environment may have replaced data.system_prompt."""
    if "system_prompt" in (info := trained.folder.info()):
        return info["system_prompt"] or config.data.system_prompt
    talks = (each.messages for each in own_conversations(trained, config))  # run format 1
    return shared_system_prompt(talks) or config.data.system_prompt


def own_conversations(trained: Trained, config: Config) -> list[Conversation]:
    """Returns some logged conversations. A supervised run logs none, so its transcripts serve."""
    if logged := list(itertools.islice(_logged(trained), _LOOKED_AT)):
        return logged
    with suppress(InputError):
        return read_conversations(config, NO_OBJECTS)[:_LOOKED_AT]
    return []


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
