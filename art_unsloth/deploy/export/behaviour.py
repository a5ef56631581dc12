"""Judging an export by its next-token distributions, against the base and the trained model."""

import math
from collections.abc import Callable

import torch

from art_unsloth.deploy.export.options import DTYPES, Options
from art_unsloth.deploy.export.results import Check
from art_unsloth.errors import RunError

_UNMEASURABLE = 2e-5  # float32 arithmetic alone moves log-probabilities by almost this much
# How far rounding may move them. The coarse bound is about a nat of KL divergence a token.
_MOST_ROUNDING = {"Q8_0": 0.4, **dict.fromkeys((*DTYPES, "F16", "BF16", "F32"), 0.2)}
_MOST_COARSE_ROUNDING = 1.5


def judge(
    base: torch.Tensor,
    trained: torch.Tensor,
    exported: torch.Tensor,
    exported_base: Callable[[], torch.Tensor],
    options: Options,
    conversations: int,
) -> Check:
    """Raises RunError unless the export passes.

    The share that survived is the export's shift from the base model, projected onto the
    adapter's. It is under a half exactly if the export is nearer to the base than to the trained.
    `exported_base` gives the base model as it comes out of the same export, at some cost.
    """
    if not exported.isfinite().all():
        raise RunError("The export's output is not finite.", _remedy(options))
    # Tokens count as far as any of the models would write them.
    weights = (base.exp() + trained.exp() + exported.exp()) / 3

    def product(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        """At each position."""
        means = (weights * one).sum(-1, keepdim=True)  # a shift of all tokens alike is no change
        return (weights * (one - means) * other).sum(-1)

    def size(shift: torch.Tensor) -> float:
        return math.sqrt(max(0, product(shift, shift).mean().item()))

    adapters = trained - base
    change, drift = size(adapters), size(exported - trained)
    if min(drift, size(exported - base)) > _most_rounding(options):
        cause = (
            "The export behaves like neither the trained model nor the base: its "
            f"log-probabilities are off by {drift:.2g}, where the adapter moves {change:.2g}."
        )
        raise RunError(cause, _remedy(options))
    if change < _UNMEASURABLE:
        return Check(None, change, drift, conversations, len(base))
    notes: tuple[str, ...] = ()
    if drift > change:  # rounding would decide the projection, so it is taken out on both sides
        base = exported_base()
        notes = (
            f"The export differs from the trained model by {drift / change:.1f} times as much as "
            "the adapter changes it, so the share is taken against the base model exported in "
            "the same way. The adapter format keeps so small a change exactly.",
        )
        if options.onto_original and size(exported - base) < drift:
            cause = "The export is nearer to the base model's 16-bit weights than to the trained."
            raise RunError(cause, _remedy(options))
    shares = product(exported - base, adapters) / change**2
    survived = shares.mean().item()
    # Of a ratio of two means, so that the adapter's own unevenness over positions is no error.
    residuals = shares - survived * product(adapters, adapters) / change**2
    margin = 2 * residuals.std().item() / math.sqrt(len(shares)) if len(shares) > 1 else 0
    if margin > 0.5:
        note = "Its change is lost in this precision's rounding. The adapter format keeps it."
        return Check(None, change, drift, conversations, len(base), (note,))
    check = Check(survived, change, drift, conversations, len(base), notes)
    if not survived >= 0.5:
        cause = f"The export is nearer to the base model than to the trained one. {check}"
        raise RunError(cause, _remedy(options))
    return check


def _most_rounding(options: Options) -> float:
    if options.onto_original:  # these differ from the trained weights by a 4-bit rounding
        return _MOST_COARSE_ROUNDING
    return _MOST_ROUNDING.get(options.precision, _MOST_COARSE_ROUNDING)


def _remedy(options: Options) -> str:
    ways = ["--base-weights trained"] if options.onto_original else []
    if options.precision not in ("float32", "F32"):
        finer = "--quantization with more bits, up to F32" if options.is_gguf else "--dtype float32"
        ways.append(finer)
    if options.format == "adapter":
        return "Check that the run's adapter folder is whole. Nothing was written."
    ways.append("--format adapter, which is exact")
    return f"Nothing was written. Try {', or '.join(ways)}."
