"""A forward pass in float32 that holds the weights of only one module at a time."""

import functools
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from art_unsloth.deploy.export.model import Model, skeleton
from art_unsloth.deploy.export.samples import Samples


@torch.no_grad()
def logprobs(model: Model, samples: Samples, adapter: Path | None = None) -> torch.Tensor:
    """A row for each scored position. The adapter is applied by stock PEFT, unmerged."""
    modules = _streamed(model)
    rows = [row for row, positions in enumerate(samples.scored) for _ in positions]
    columns = [position for positions in samples.scored for position in positions]
    modules.get_output_embeddings().register_forward_pre_hook(
        lambda _module, inputs: inputs[0][None, rows, columns]
    )
    if adapter:
        modules = PeftModel.from_pretrained(modules, str(adapter), torch_device="cpu").eval()
    # Padding comes after every scored position, so it needs no mask.
    ids = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, samples.token_ids)], batch_first=True)
    return modules(input_ids=ids, use_cache=False).logits[0].log_softmax(-1)


def _streamed(model: Model) -> Any:
    modules = skeleton(model.config)
    if model.rope_divisors is not None:
        modules.model.rotary_emb.inv_freq /= model.rope_divisors
    stored = modules.state_dict()
    for name, buffer in modules.named_buffers():
        if name in stored:
            buffer.copy_(model.read(name))
    names = {weight: name for name, weight in modules.named_parameters()}  # one for tied weights
    for module in modules.modules():
        if own := {key: names[weight] for key, weight in module.named_parameters(recurse=False)}:
            _release(module)
            module.register_forward_pre_hook(functools.partial(_fetch, model, own))
            module.register_forward_hook(_release)
    return modules


def _fetch(model: Model, names: dict[str, str], module: torch.nn.Module, *_: object) -> None:
    for key, name in names.items():
        setattr(module, key, torch.nn.Parameter(model.read(name), requires_grad=False))


def _release(module: torch.nn.Module, *_: object) -> None:
    """One float in the weight's shape. On the meta device, PEFT would move its own there too."""
    for key, weight in list(module.named_parameters(recurse=False)):
        hollow = torch.tensor(torch.nan).expand(weight.shape)
        setattr(module, key, torch.nn.Parameter(hollow, requires_grad=False))
