"""GRPO's gradient, derived by hand on a stock float32 model: what both backends must match."""

import random
from itertools import compress

import torch

from art_unsloth.backends import adapter
from art_unsloth.types import Rollout, Task, Transcript


def take_steps(trainer, rollouts=None):
    """All the trainer's steps: GRPO's on these rollouts, or else supervised ones."""
    with trainer.running():
        for _ in range(trainer.args.max_steps):
            trainer.update(*([] if rollouts is None else [[rollouts]]))


def made_up_rollouts(groups=3, size=4, seed=0, is_split=False):
    """Ragged prompts and replies, shared openings, masked observations and one dead group."""
    rng = random.Random(seed)

    def tokens(low, high):
        return [rng.randrange(256) for _ in range(rng.randint(low, high))]

    rollouts = []
    for group in range(groups):
        prompt, opening = tokens(3, 9), tokens(2, 2)
        for index in range(size):
            rollout = Rollout(task=Task("?"), messages=[], opening_length=0, prompt_ids=prompt)
            rollout.completion_ids = (opening if index < 2 else []) + tokens(1, 5)
            rollout.loss_mask = [1] * len(rollout.completion_ids)
            if index % 2:
                observed, reply = tokens(1, 3), tokens(0, 3)
                rollout.completion_ids += observed + reply
                rollout.loss_mask += [0] * len(observed) + [1] * len(reply)
            if index == 2 and is_split:  # as if an agent had rewritten its history
                reply = tokens(1, 4)
                rollout.later_segments = [Transcript(tokens(3, 9), reply, [1] * len(reply))]
            rollout.advantage = 0.0 if group == 1 else rng.gauss(0, 1)
            rollouts.append(rollout)
    return rollouts


def random_adapter(model, seed, strength=0.05):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: strength * torch.randn(weight.shape, generator=generator)
        for name, weight in adapter.parameters(model).items()
    }


def plain_logprobs(model, weights, scale, rollout, temperature=1.0):
    """Of the sampled tokens. `model` has no adapter; `weights` has PEFT's names."""
    hooks = []
    for name, module in model.named_modules():
        a, b = (weights.get(f"base_model.model.{name}.lora_{half}.weight") for half in "AB")
        if a is not None:

            def add_lora(_, inputs, output, a=a, b=b):
                return output + scale * inputs[0] @ a.T @ b.T

            hooks.append(module.register_forward_hook(add_lora))
    ids = torch.tensor(rollout.prompt_ids + rollout.completion_ids)
    logits = model(ids[None]).logits[0, len(rollout.prompt_ids) - 1 : -1]
    for hook in hooks:
        hook.remove()
    every = (logits / temperature).log_softmax(-1)
    chosen = every.gather(1, torch.tensor(rollout.completion_ids)[:, None])[:, 0]
    return chosen[torch.tensor(rollout.loss_mask).bool()]


def plain_gradient(model, weights, reference, config, rollouts, old=None, corrects=False):
    """One rollout at a time. Without the `old` adapter that sampled them, every ratio is 1.

    Each token's log-prob gets a constant factor, so no clamp of a library is differentiated.
    """
    grpo, scale = config.grpo, config.lora.lora_alpha / config.lora.r
    weights = {name: w.detach().float().clone().requires_grad_() for name, w in weights.items()}

    def of_all_segments(weights, rollout):
        each = (
            plain_logprobs(model, weights, scale, x, grpo.temperature) for x in rollout.segments
        )
        return torch.cat([*each])

    for rollout in rollouts:
        logprobs = of_all_segments(weights, rollout)
        with torch.no_grad():
            start = of_all_segments(reference, rollout) if grpo.beta else logprobs.detach()
            before = of_all_segments(old, rollout) if old else logprobs.detach()
            factor = rollout.advantage * _factor(grpo, logprobs - before, rollout.advantage)
            if corrects:
                sampled = torch.tensor([*compress(rollout.logprobs, rollout.loss_mask)])
                weight = (before - sampled).exp().clamp(max=grpo.vllm_importance_sampling_clip_max)
                # GSPO's one ratio takes the same gradient to all its tokens.
                factor *= weight.mean() if grpo.importance_sampling_level == "sequence" else weight
        divergence = (start - logprobs).exp() - (start - logprobs) - 1
        divisor = {
            "grpo": len(rollouts) * len(logprobs),
            "dr_grpo": len(rollouts) * grpo.max_completion_length,
        }.get(grpo.loss_type, sum(each.sampled_tokens for each in rollouts))
        ((grpo.beta * divergence - factor * logprobs).sum() / divisor).backward()
    return {name: weight.grad for name, weight in weights.items()}


def _factor(grpo, log_ratio, advantage):
    if grpo.importance_sampling_level == "sequence":
        log_ratio = log_ratio.mean().expand_as(log_ratio)
    ratio = log_ratio.exp()
    if grpo.loss_type == "cispo":  # a clipped token keeps its gradient
        return ratio.clamp(max=grpo.epsilon_high or 5)
    if advantage > 0:
        return ratio * (ratio < 1 + (grpo.epsilon_high or grpo.epsilon))
    return ratio * (ratio > 1 - grpo.epsilon) * (ratio < (grpo.delta or torch.inf))


OFF_POLICY = [
    {"grpo__loss_type": "grpo", "grpo__importance_sampling_level": "sequence"},
    {"grpo__loss_type": "bnpo", "grpo__delta": 1.5, "grpo__epsilon_high": 0.28},
    {"grpo__loss_type": "cispo", "grpo__epsilon_high": 1.3},
    {"grpo__loss_type": "cispo"},
]


def second_gradient(backend, config, rollouts):
    """That of the second update on one batch, with its adapter and the one that sampled."""
    model, got = backend.model, {}
    old = random_adapter(model, 1)
    current = {name: w + random_adapter(model, 2, 0.03)[name] for name, w in old.items()}
    trainer, groups = backend.make_trainer(config), [rollouts]
    for name, weight in adapter.parameters(model).items():
        weight.register_post_accumulate_grad_hook(lambda w, n=name: got.update({n: w.grad.clone()}))
    with trainer.running():
        for weights in (old, current):
            adapter.assign(model, weights)
            metrics = trainer.update(groups)
    return got, current, old, metrics


def with_a_samplers_logprobs(rollouts):
    """Around those of a random model, so that some ratios to the trainer's are large."""
    rng = random.Random(0)
    for rollout in rollouts:
        rollout.logprobs = [rng.uniform(-7.5, -5) * mask for mask in rollout.loss_mask]
    return rollouts


def relative_error(got, wanted):
    """Of the whole gradient, so that both its direction and its size count."""
    difference = torch.cat([(got[name].float() - wanted[name]).flatten() for name in wanted])
    return float(difference.norm() / torch.cat([w.flatten() for w in wanted.values()]).norm())


def plain_sft_gradient(model, weights, config, transcripts):
    """Of the mean loss over all the assistant's tokens."""
    scale = config.lora.lora_alpha / config.lora.r
    weights = {name: w.detach().float().clone().requires_grad_() for name, w in weights.items()}
    each = [plain_logprobs(model, weights, scale, transcript) for transcript in transcripts]
    (-torch.cat(each).mean()).backward()
    return {name: weight.grad for name, weight in weights.items()}
