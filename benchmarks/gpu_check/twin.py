"""A second opinion on one set of trials, from stock Transformers in float32 on the CPU."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from art_unsloth.backends.model_info import StartAdapter
from art_unsloth.deploy.exports import weights
from tests.plain_grpo import plain_gradient, plain_logprobs, relative_error


def main(folder):
    evidence = torch.load(folder / "evidence.pt", weights_only=False)
    config, frozen, adapter, rollouts, logprobs, gradient = evidence
    twin = AutoModelForCausalLM.from_pretrained(config.model.name, dtype=torch.float32)
    twin.requires_grad_(False).load_state_dict(frozen, strict=False)
    wanted = plain_gradient(twin, adapter, None, config, rollouts)

    def distance_to_the_trainer():
        own = torch.cat([plain_logprobs(twin, {}, 0, rollout) for rollout in rollouts])
        pairs = zip(logprobs, rollouts, strict=True)
        trained = [torch.tensor(row)[torch.tensor(r.loss_mask).bool()] for row, r in pairs]
        return float((own - torch.cat(trained)).abs().mean())

    effect, dtype = distance_to_the_trainer(), getattr(torch, config.model.dtype)
    base = weights.open_model(config.model.name)  # from here on, as `export` does it
    base = weights.rounded_to_4bit(base, dtype, folder) if config.model.load_in_4bit else base
    merged = weights.merged(base, StartAdapter.load(str(folder), config.lora))
    for name, weight in twin.named_parameters():
        weight.copy_(weights.narrowed(name, merged.read(name), dtype))
    errors = {"gradient": relative_error(gradient, wanted)}
    print(json.dumps(errors | {"merge": distance_to_the_trainer() / effect}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
