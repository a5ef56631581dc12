"""What bounds the portable backend's memory. It is free of torch, for the memory plan."""

from typing import Any

LOGITS_PER_CHUNK = 2**22
MOST_SPELLED_OUT_SCORES = 2**22  # of attention; they are kept for the backward pass
EPISODES_PER_TREE = 8  # more mean fewer calls, and more attention to what is then masked


def is_tuned(config: dict[str, Any]) -> bool:
    """Whether the fast path knows the architecture of this config.json."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return (
        config["model_type"] in ("llama", "qwen2")
        and config.get("hidden_act", "silu") == "silu"
        and not config.get("use_sliding_window")
        # The other kinds change their frequencies with the length of the batch.
        and rope.get("rope_type", rope.get("type", "default"))
        in ("default", "llama3", "linear", "yarn")
    )


def can_prepack(unquantised_bytes: float, ram_bytes: float) -> bool:
    """Prepacking keeps a second, unquantised copy of the weights."""
    return unquantised_bytes < ram_bytes / 6
