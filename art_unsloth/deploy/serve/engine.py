"""What the front asks of an engine."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any, Protocol

from art_unsloth.errors import RunError
from art_unsloth.types import Sampling


@dataclass(frozen=True)
class Order:
    """One reply to generate."""

    token_ids: list[int]
    max_tokens: int
    is_trained: bool
    sampling: Sampling
    seed: int
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    response_format: dict[str, Any] | None = None  # OpenAI's, if it asks for more than text


class Engine(Protocol):
    def generate(self, order: Order) -> AsyncGenerator[list[int], None]:
        """The ids as they come, with the stop token. Closing the generator stops the work."""

    def failure(self) -> RunError | None:
        """Why it can answer nothing any more."""
