"""How much work a backend takes on at once. The memory plan sizes it for the machine."""

from dataclasses import dataclass

from art_unsloth.backends.hardware import runs_on_cpu
from art_unsloth.config import Config

LARGEST_PASS = 4096  # tokens; a larger one gains no speed
_EVALUATED_TOKENS = 2**14
USUAL_SEQUENCES = 64  # Unsloth measured no cost in vLLM's memory up to here


@dataclass(frozen=True)
class Budget:
    pass_tokens: int  # in a backward pass, which takes one rollout however long that is
    recompute: bool  # whether activations are checkpointed
    sequences: int  # that the unsloth backend samples at once

    @classmethod
    def unplanned(cls, config: Config, context_length: int) -> "Budget":
        """For a model or a device that the memory plan does not know."""
        asked = config.model.gradient_checkpointing
        return cls(
            min(config.grpo.per_device_train_batch_size * context_length, LARGEST_PASS),
            not runs_on_cpu(config.model.device) if asked == "auto" else asked,
            USUAL_SEQUENCES,
        )


def evaluated_at_once(episode_tokens: int) -> int:
    """For the portable sampler: fewer long episodes, or evaluation would decide what fits."""
    return min(64, max(8, _EVALUATED_TOKENS // episode_tokens))
