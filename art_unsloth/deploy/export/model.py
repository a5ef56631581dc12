"""A model whose weights stay on disk, and are read one at a time."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM

# From a name as Transformers has it, to a float32 tensor that the caller may change.
Reader = Callable[[str], torch.Tensor]


@dataclass(frozen=True)
class Model:
    config: Any  # Transformers'
    read: Reader
    rope_divisors: torch.Tensor | None = field(default=None, kw_only=True)  # as GGUF has them


def skeleton(config: Any) -> Any:
    """Transformers' modules, with no memory behind their weights."""
    with init_empty_weights(include_buffers=False):
        modules = AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=torch.float32, trust_remote_code=False
        )
    modules.tie_weights()
    return modules.eval()


def shapes(config: Any) -> dict[str, torch.Size]:
    """Of the weights that are stored. One that is tied to another is not."""
    modules = skeleton(config)
    tied = dict(modules.named_parameters(remove_duplicate=False)).keys()
    tied_again = tied - dict(modules.named_parameters()).keys()
    return {name: w.shape for name, w in modules.state_dict().items() if name not in tied_again}
