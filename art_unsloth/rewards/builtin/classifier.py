"""Any Hugging Face sequence-classification model as a reward."""

import math
from typing import Literal

from pydantic import PositiveInt

from art_unsloth.errors import InputError, suggest
from art_unsloth.rewards.judges.local import LocalModel
from art_unsloth.rewards.judges.replies import NoReplyError
from art_unsloth.types import Reward, Rollout, Score


def reward_model(
    *,
    model: str,
    label: str | None = None,
    input: Literal["auto", "reply", "pair", "chat"] = "auto",
    sigmoid: bool = False,
    device: str = "cpu",
    batch_size: PositiveInt = 16,
) -> Reward:
    """The probability of `label`; for a model with one output, that output.

    A label written as `not NAME` gives the probability of anything else.
    """
    local = LocalModel("classifier", model, device)
    labels = _labels(model, local.config)
    name = label if label in labels or label is None else label.removeprefix("not ")
    if name not in labels and (name is not None or len(labels) > 1):
        cause = f"{model} has no label {name!r}." if name else f"{model} has several labels."
        raise InputError(
            cause, f"Set options.label to the one to reward. {suggest(name or '', labels)}"
        )
    are_apart = len(labels) == 1 or local.config.get("problem_type") == "multi_label_classification"

    def value(logits: list[float]) -> float:
        if name is None and not sigmoid:
            return logits[0]
        own = logits[labels.index(name) if name else 0]
        rivals = [0.0, own] if are_apart else logits
        share = math.exp(own - max(rivals)) / sum(math.exp(x - max(rivals)) for x in rivals)
        return share if name == label else 1 - share

    async def score(group: list[Rollout]) -> list[Score]:
        episodes = [
            {"messages": r.messages, "question": r.task.question, "reply": r.text} for r in group
        ]
        try:
            results = await local.request(episodes=episodes, form=input, batch_size=batch_size)
        except NoReplyError as error:
            fix = "Check options.input, or lower options.batch_size."
            raise InputError(f"The reward model {model} failed: {error}", fix) from error
        what = f"the probability of {label}" if label else "the model's output"
        return [
            Score(
                min(map(value, parts)),
                what + f", in the worst of {len(parts)} parts" * (len(parts) > 1),
            )
            for parts in results
        ]

    return Reward("reward_model", score, model=local)


def _labels(model: str, config: dict) -> list[str]:
    kinds = config.get("architectures") or ["SequenceClassification"]
    if not any("SequenceClassification" in kind for kind in kinds):
        fix = "Name a classifier or a reward model. A chat model can be a judge instead."
        raise InputError(f"{model} is a {kinds[0]}, not a sequence classifier.", fix)
    named = config.get("id2label") or {
        str(i): f"LABEL_{i}" for i in range(config.get("num_labels", 2))
    }
    return [named[key] for key in sorted(named, key=int)]
