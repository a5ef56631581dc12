"""Checking an export: it, the base model and the trained model all read the same conversations."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from art_unsloth.data.conversations import Conversation
from art_unsloth.deploy.exports import DTYPES, ExportCheck, ExportOptions
from art_unsloth.deploy.exports.weights import LazyModel, skeleton
from art_unsloth.errors import RunError
from art_unsloth.rollout.chat import ChatFormat

# These limits keep the check short for a 7B model on a CPU. Every token is read three times, and
# each scored token keeps a float in memory for every token of the vocabulary.
_MOST_CONVERSATIONS, _MOST_TOKENS, _MOST_SCORED = 8, 1024, 32
_STAND_INS = (
    ("What is 17 + 25?", "17 + 25 = 42, so the answer is 42."),
    ("Name a large city.", "Tokyo, the capital of Japan, is one of the largest."),
    ("Write Python that doubles x.", "def double(x):\n    return 2 * x"),
)
_UNMEASURABLE = 2e-5  # float32 arithmetic alone moves log-probabilities by almost this much
# How far rounding may move them. The coarse bound is about one nat of KL divergence per token.
_MOST_ROUNDING = {"Q8_0": 0.4, **dict.fromkeys((*DTYPES, "F16", "BF16", "F32"), 0.2)}
_MOST_COARSE_ROUNDING = 1.5


class CheckBatch:
    """A few of the run's conversations as token ids, or general ones if it has none."""

    def __init__(self, conversations: list[Conversation], chat: ChatFormat) -> None:
        own = [
            each
            for each in conversations
            if any(m["role"] == "assistant" and m.get("weight") != 0 for m in each.messages)
        ]
        distinct = list({repr(each.task.prompt): each for each in own}.values())
        chosen = (distinct if len(distinct) >= _MOST_CONVERSATIONS else own) or [
            Conversation([{"role": "user", "content": ask}, {"role": "assistant", "content": said}])
            for ask, said in _STAND_INS
        ]
        self.is_from_the_run = bool(own)
        self.token_ids: list[list[int]] = []
        self._scored: list[tuple[int, int]] = []  # where the next token belongs to a reply
        for conversation in chosen[:_MOST_CONVERSATIONS]:
            transcript = chat.transcripts(conversation.messages, conversation.tools or ())[0]
            mask = enumerate(transcript.loss_mask, len(transcript.prompt_ids) - 1)
            positions = [position for position, is_reply in mask if is_reply][:_MOST_SCORED]
            ids = [*transcript.prompt_ids, *transcript.completion_ids][: positions[-1] + 1]
            if not self.token_ids or sum(map(len, self.token_ids)) + len(ids) <= _MOST_TOKENS:
                self._scored += [(len(self.token_ids), position) for position in positions]
                self.token_ids.append(ids)

    @torch.no_grad()
    def logprobs(self, model: LazyModel, adapter: Path | None = None) -> torch.Tensor:
        """Returns a row for each scored token. Stock PEFT applies the adapter, without merging."""
        modules = _streamed(model)
        rows, columns = torch.tensor(self._scored).T
        head = modules.get_output_embeddings()
        head.register_forward_pre_hook(lambda _module, inputs: inputs[0][None, rows, columns])
        if adapter:
            modules = PeftModel.from_pretrained(modules, str(adapter), torch_device="cpu").eval()
        # Padding comes after every scored position, so it needs no mask.
        ids = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, self.token_ids)], True)
        return modules(input_ids=ids, use_cache=False).logits[0].log_softmax(-1)


def _streamed(model: LazyModel) -> Any:
    """Returns float32 modules, each of which holds its weights only while it runs."""

    def fetch(names: dict[str, str], module: torch.nn.Module, *_: object) -> None:
        for key, name in names.items():
            setattr(module, key, torch.nn.Parameter(model.read(name), requires_grad=False))

    def release(module: torch.nn.Module, *_: object) -> None:
        # One float stands in. With the meta device, PEFT would move its own weights there too.
        for key, weight in list(module.named_parameters(recurse=False)):
            hollow = torch.tensor(torch.nan).expand(weight.shape)
            setattr(module, key, torch.nn.Parameter(hollow, requires_grad=False))

    modules = skeleton(model.config)
    if model.rope_divisors is not None:
        modules.model.rotary_emb.inv_freq /= model.rope_divisors
    stored = modules.state_dict()
    for name, buffer in modules.named_buffers():
        if name in stored:
            buffer.copy_(model.read(name))
    names = {weight: name for name, weight in modules.named_parameters()}  # tied ones share a name
    for module in modules.modules():
        if own := {key: names[weight] for key, weight in module.named_parameters(recurse=False)}:
            if isinstance(module, torch.nn.Conv1d):  # Qwen3.5 reads its weights without calling it
                fetch(own, module)
                continue
            release(module)
            module.register_forward_pre_hook(functools.partial(fetch, own))
            module.register_forward_hook(release)
    return modules


def judge(
    base: torch.Tensor,
    trained: torch.Tensor,
    exported: torch.Tensor,
    exported_base: Callable[[], torch.Tensor],
    options: ExportOptions,
    conversations: int,
) -> ExportCheck:
    """Compares three models' log-probabilities, and raises RunError unless the export passes.

    The share that survived is the export's shift from the base model, projected onto the adapter's
    shift. It is under a half exactly if the export is nearer to the base than to the trained model.
    `exported_base` exports the base model in the same way. It is slow, so it runs only if needed.
    """
    fix = _remedy(options)
    if not exported.isfinite().all():
        raise RunError("The export's output is not finite.", fix)
    # A token counts in proportion to how likely the three models are to write it.
    weights = (base.exp() + trained.exp() + exported.exp()) / 3

    def product(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        means = (weights * one).sum(-1, keepdim=True)  # shifting all tokens alike changes nothing
        return (weights * (one - means) * other).sum(-1)

    def size(shift: torch.Tensor) -> float:
        return math.sqrt(max(0, product(shift, shift).mean().item()))

    learned = trained - base
    change, drift = size(learned), size(exported - trained)
    # The original weights differ from those of training by a 4-bit rounding, which is coarse.
    allowed = None if options.onto_original else _MOST_ROUNDING.get(options.precision)
    if min(drift, size(exported - base)) > (allowed or _MOST_COARSE_ROUNDING):
        cause = (
            "The export behaves like neither the trained model nor the base. Exporting changed "
            f"the log-probabilities by {drift:.2g}, while training changed them by {change:.2g}."
        )
        raise RunError(cause, fix)
    check = ExportCheck(None, change, drift, conversations, len(base))
    if change < _UNMEASURABLE:
        return check
    if drift > change:  # rounding would decide the projection, so both sides get the same rounding
        base = exported_base()
        note = (
            f"Exporting changed the model {drift / change:.1f} times as much as training did, so "
            "the share is measured against the base model exported in the same way. "
            "--format adapter keeps such a small change exactly."
        )
        check = replace(check, notes=(note,))
        if options.onto_original and size(exported - base) < drift:
            cause = "The export is nearer to the base model in 16 bits than to the trained model."
            raise RunError(cause, fix)
    shares = product(exported - base, learned) / change**2
    survived = shares.mean().item()
    # This is the error of a ratio of two means, so an adapter that acts unevenly adds nothing.
    residuals = shares - survived * product(learned, learned) / change**2
    if len(shares) > 1 and 2 * residuals.std().item() / math.sqrt(len(shares)) > 0.5:
        note = "What it learned is lost in this precision's rounding. --format adapter keeps it."
        return replace(check, notes=(note,))
    check = replace(check, survived=survived)
    if not survived >= 0.5:
        cause = f"The export is nearer to the base model than to the trained one. {check}"
        raise RunError(cause, fix)
    return check


def _remedy(options: ExportOptions) -> str:
    if options.format == "adapter":
        return "Nothing was written. Check that the run's adapter folder is complete."
    ways = ["--base-weights trained"] if options.onto_original else []
    if options.precision not in ("float32", "F32"):
        ways += ["a --quantization with more bits" if options.is_gguf else "--dtype float32"]
    return f"Nothing was written. Try {', or '.join([*ways, '--format adapter, which is exact'])}."
