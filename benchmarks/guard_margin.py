"""The sampler guard on real weights in 16 bits: `python -m benchmarks.guard_margin TASKS`.

Transformers' own forward pass samples, and the tuned one gives the trainer's log-probs, so the two
round independently, as vLLM and Unsloth do. Each prompt is tried with a healthy sampler and with
faulty ones.
"""

import argparse
import functools
import statistics
from contextlib import ExitStack

import torch

import art_unsloth as au
from art_unsloth.backends.decoding import PlainPolicy
from art_unsloth.backends.guard import guard_sampler
from art_unsloth.preflight.checking import check_job
from art_unsloth.training.job.context import opening_ids
from art_unsloth.training.run import load_model

# What each sampler makes of the adapter's strength.
SAMPLERS = {"healthy": 1.0, "stale": 0.0, "half-scaled": 0.5}


class Scaled(PlainPolicy):
    def __init__(self, model, stop_ids, scale):
        super().__init__(model, stop_ids)
        self._layers = [module for module in model.modules() if hasattr(module, "lora_A")]
        self._scale = scale

    def sample(self, requests, sampling):
        for layer in self._layers:
            layer.set_scale("default", self._scale)
        try:
            return super().sample(requests, sampling)
        finally:
            for layer in self._layers:
                layer.set_scale("default", 1.0)


def multiply_as_a_gpu_does(model):
    """16-bit inputs and outputs, summed in float32. A CPU's own 16-bit product can be very slow."""

    def forward(weight, bias, x):
        return torch.nn.functional.linear(x.float(), weight, bias).to(x.dtype)

    for layer in model.modules():
        if type(layer) is torch.nn.Linear and layer.weight.dtype != torch.float32:
            bias = None if layer.bias is None else layer.bias.float()
            layer.forward = functools.partial(forward, layer.weight.float(), bias)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", help="a file of tasks, such as GSM8K's")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16"])
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--samplers", nargs="+", default=[*SAMPLERS], choices=SAMPLERS)
    arguments = parser.parse_args()
    changes = {"model.name": arguments.model, "model.dtype": arguments.dtype, "eval.size": 0}
    changes |= {"model.backend": "torch", "data.train": arguments.tasks}
    config = au.load_config("smol-demo", changes | {"data.max_samples": arguments.prompts})
    job = check_job(config).require_job()
    backend = load_model(job, ExitStack())
    trainer = backend.make_trainer(job.config)
    if backend.model.device.type == "cpu":
        multiply_as_a_gpu_does(backend.model)

    for name in arguments.samplers:
        sampler, passed = Scaled(backend.model, job.chat.stop_ids, SAMPLERS[name]), []
        for task in job.tasks:
            try:
                prompt = opening_ids(task, job.chat, job.env)
                passed.append(guard_sampler(sampler, trainer, prompt))
                print(f"  {name}: {passed[-1]}", flush=True)
            except au.RunError as error:
                print(f"  {name}: {error.problems[0].cause}", flush=True)
        print(f"The {name} sampler passed on {len(passed)} of {len(job.tasks)} prompts.")
        if passed:
            print(
                f"Median gap {statistics.median(each.gap for each in passed):.3f}, "
                f"lowest limit {min(each.tolerance for each in passed):.3f}, "
                f"largest gap {max(each.gap / each.tolerance for each in passed):.0%} of its limit."
            )


if __name__ == "__main__":
    main()
