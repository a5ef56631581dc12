"""Adaptation runs in which a script does the writing, and the real trainer learns from it."""

import json
import random

import art_unsloth as au
from art_unsloth.training import run as runs
from art_unsloth.types import Sample

RIGHT = "```python\ndef double(x):\n    return 2 * x\n```"
LONGER = "```python\ndef double(x):\n    total = x + x\n    return total\n```"
WRONG = "```python\ndef double(x):\n    return x + 1\n```"
PROMPT = 'def double(x):\n    """Twice x.\n    >>> double(2)\n    4\n    """\n'


def humaneval_row(number=0, **changes):
    return {
        "task_id": f"HumanEval/{number}",
        "prompt": PROMPT,
        "entry_point": "double",
        "canonical_solution": "    return x * 2\n",
        "contract": "",
        "base_input": [[2], [41]],
        "plus_input": [[-77], [909]],
        "atol": 0,
        **changes,
    }


def usual_reply(prompt, rng):
    if "test inputs" in prompt:
        return "double(3)\ndouble(5)\ndouble(10)"
    if "What does" in prompt:
        return f"<answer>{rng.choice([4, 6, 10, 11, 20])}</answer>"
    if "Find arguments" in prompt:
        return f"<answer>double({rng.choice([2, 3, 5, 10])})</answer>"
    return rng.choice([RIGHT, LONGER, WRONG, "I cannot."])


class Writer:
    """Passes the sampler guard's probes on to the real sampler."""

    def __init__(self, real, chat, reply):
        self._real, self._chat, self._reply = real, chat, reply
        self.session, self.calls = real.session, []

    def sample(self, requests, sampling):
        if requests[0].max_tokens == 16:
            return self._real.sample(requests, sampling)
        prompts = [self._chat.reply_text(request.token_ids) for request in requests]
        self.calls.append((prompts, sampling.temperature))
        replies = (
            self._reply(p, random.Random(r.seed)) for p, r in zip(prompts, requests, strict=True)
        )
        ids = [[*self._chat._encode(reply), self._chat.end_of_turn] for reply in replies]
        return [Sample(each, [-1.0] * len(each), "stop") for each in ids]


def with_writer(reply, writers):
    """A stand-in for `load_backend`."""
    load = runs.load_backend

    def load_backend(choice, config, chat, *more):
        backend = load(choice, config, chat, *more)
        backend.sampler = Writer(backend.sampler, chat, reply)
        writers.append(backend.sampler)
        return backend

    return load_backend


def settings(model, file, rows, **changes):
    """`adapt__max_cycles` stands for `adapt.max_cycles`, as does `max_cycles`."""
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    small = {
        "model.name": str(model),
        "model.dtype": "float32",
        "benchmark.data_path": str(file),
        "wandb.mode": "disabled",
        "grpo.max_completion_length": 96,
        "adapt.max_adaptation_steps": 2,
        "adapt.learning_rate": 1e-3,
    }
    named = {k.replace("__", ".") if "__" in k else f"adapt.{k}": v for k, v in changes.items()}
    return au.load_config("testtime-smol", small | named)
