"""Short runs on a tiny model, and reading what they leave."""

import json

import art_unsloth as au


@au.reward
def letters(rollout):
    """Has a spread even on a random model's text."""
    return sum(char.isalpha() and char.isascii() for char in rollout.text) / 10


def short_run(model, **changes):
    settings = {
        "model.name": str(model),
        "model.device": "cpu",
        "model.dtype": "float32",
        "lora.r": 4,
        "grpo.num_generations": 4,
        "grpo.per_device_train_batch_size": 8,
        "grpo.max_completion_length": 12,
        "grpo.learning_rate": 0.01,
        "grpo.max_steps": 4,
        "grpo.save_steps": 2,
        "data.max_samples": 20,
        "eval.size": 4,
        "eval.max_completion_length": 12,  # a random model never ends its reply
        "eval.retention": False,
        "wandb.mode": "disabled",
    }
    settings |= {key.replace("__", "."): value for key, value in changes.items()}
    return au.load_config("smol-demo", settings)


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def step_rows(folder):
    return [row for row in read_rows(folder / "metrics.jsonl") if "reward" in row]


def read_json(path):
    return json.loads(path.read_text())


def write_csv(path, rows, header="question,answer"):
    path.write_text("".join(f"{line}\n" for line in (header, *rows)), "utf-8")
    return path
