"""Playing an episode with written replies, to see how they are scored."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from art_unsloth.types import Request, Sample, Sampling


class ReplaySampler:
    """Gives the same replies in every episode, one for each turn, in place of a model."""

    def __init__(self, replies: list[list[int]]) -> None:
        self.replies, self._asked = replies, defaultdict[int, list[int]](list)

    def session(self) -> AbstractContextManager[None]:
        self._asked.clear()
        return nullcontext()

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Sample]:
        samples = []
        for request in requests:
            # Each turn has its own seed, and a batch that starts again asks for the same ones.
            turns = self._asked[request.episode]
            turns += [request.seed] * (request.seed not in turns)
            reply = self.replies[min(turns.index(request.seed), len(self.replies) - 1)]
            ids = reply[: request.max_tokens]
            samples.append(Sample(ids, [0.0] * len(ids), "stop" if ids == reply else "length"))
        return samples
