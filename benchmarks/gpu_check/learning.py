"""A small model trained from scratch, and then improved by GRPO.

Asked for a word's last letter, the texts that it is pretrained on mostly answer with a question
mark. That is then its likeliest answer too, until the reward teaches it to give the letter.
"""

import random
import string

import art_unsloth as au
from tests.tiny_models import save_tiny_model

_RIGHT_IN_PRETRAINING = 0.3
_PRETRAINING_STEPS, _GRPO_STEPS = 400, 25
_HELD_OUT, _LEAST_GAIN = 128, 0.3


def _words(seed):
    """Endless. The letters of a word all differ, and pretraining never sees a held-out word."""
    rng = random.Random(seed)
    while True:
        word = "".join(rng.sample(string.ascii_lowercase[:16], 4))
        if (sum(map(ord, word)) % 5 == 0) == (seed == "held out"):
            yield word


def _prompt(word):
    return [{"role": "system", "content": "?"}, {"role": "user", "content": word}]


def pretrain(place):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = save_tiny_model(place.folder / "pretrained", "qwen2", initializer_range=0.05)
    device = "cpu" if place.is_rehearsal else "cuda"
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, _PRETRAINING_STEPS)
    words, rng = _words("pretraining"), random.Random(0)
    opening = tokenizer.apply_chat_template(
        _prompt("{}"), tokenize=False, add_generation_prompt=True
    )

    def text(word):
        letter = word[-1] if rng.random() < _RIGHT_IN_PRETRAINING else "?"
        return opening.format(word) + letter + tokenizer.eos_token

    for _ in range(_PRETRAINING_STEPS):
        ids = torch.tensor(tokenizer([text(next(words)) for _ in range(32)]).input_ids).to(device)
        logits = model(ids[:, :-1], logits_to_keep=2).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, -2:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.to(torch.bfloat16).save_pretrained(folder)
    return {"summary": f"loss {loss.item():.2f} after {_PRETRAINING_STEPS} steps"}


def last_letter(completions, answer, **_):
    pairs = zip(completions, answer, strict=True)
    return [float(reply[-1]["content"] == letter) for reply, letter in pairs]


def improve(place, backend):
    is_interpreted = place.is_rehearsal and backend == "unsloth"  # too slow to learn anything
    settings = {
        "model.name": str(place.folder / "pretrained"),
        "model.backend": backend,
        "model.device": place.device(backend),
        "model.sampler": "torch",
        "grpo.per_device_train_batch_size": 4 if is_interpreted else 32,
        "grpo.max_completion_length": 4,
        "grpo.max_steps": 1 if is_interpreted else _GRPO_STEPS,
        "grpo.learning_rate": 5e-4,
        "eval.size": 4 if is_interpreted else _HELD_OUT,
        "eval.max_completion_length": 4,  # the answer is one letter
        "eval.retention": False,
        "wandb.mode": "disabled",
        "health.max_dead_steps": 0,
    }

    def tasks(seed, count):
        words = dict.fromkeys(word for word, _ in zip(_words(seed), range(count), strict=False))
        return [au.Task(_prompt(word), word[-1]) for word in words]

    summary = au.train(
        au.load_config("qwen-test", settings),
        tasks=tasks("training", 512),
        eval_tasks=tasks("held out", 2 * _HELD_OUT),
        rewards=[last_letter],
        output_dir=place.own_folder / "run",
    ).summary
    before, after, count = (summary["eval"][key] for key in ("before", "after", "n"))
    return {
        "status": "ok" if is_interpreted or after - before >= _LEAST_GAIN else "failed",
        "summary": f"greedy accuracy from {before:.0%} to {after:.0%} on {count} held-out words",
        "steps": settings["grpo.max_steps"],
        "before": before,
        "after": after,
    }
