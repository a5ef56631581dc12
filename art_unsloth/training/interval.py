"""The 95% interval of a mean gain, which also allows for what a few tasks did not show.

Student's t trusts the spread that it sees, so a reward with rare successes or rare large losses
fools it. This is Gaffke's bound instead (Gaffke 2005; Learned-Miller and Thomas 2019): the tasks,
and one made-up task that went as badly as possible, get random weights that add up to 1. The lower
end is the 2.5% quantile of their weighted mean, and the upper end is its mirror image.
"""

import math
import statistics
from collections.abc import Sequence

_Z = 1.96


def gain_interval(pairs: Sequence[tuple[float, float]], least_span: float = 1.0) -> list[float]:
    """No task is taken to gain or lose more than the span of the scores, counted from 0."""
    scores = [0.0, *(score for pair in pairs for score in pair)]
    span = max(max(scores) - min(scores), least_span)
    gains = [(new - old) / span for old, new in pairs]
    return [span * _lower_end(gains), -span * _lower_end([-gain for gain in gains])]


def _lower_end(gains: list[float]) -> float:
    """Gains are between -1 and 1. The quantile comes from three moments, by Wilson and Hilferty."""
    padded = [*gains, -1.0]
    count, mean = len(padded), statistics.fmean(padded)
    second, third = (statistics.fmean((x - mean) ** power for x in padded) for power in (2, 3))
    deviation = math.sqrt(second / (count + 1))
    if deviation < 1e-12:
        return -1.0
    skew = 2 * third / ((count + 1) * (count + 2)) / deviation**3
    shift = -_Z / 6 - skew / 36
    quantile = 2 * shift * (3 + 3 * skew * shift + (skew * shift) ** 2)
    return max(-1.0, min(mean + deviation * quantile, statistics.fmean(gains)))
