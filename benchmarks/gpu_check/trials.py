"""The trials of `doctor --gpu`, and those that need a second opinion, on random weights."""

import functools
import json
import os
import subprocess
import sys
import traceback
from contextlib import ExitStack
from dataclasses import replace

import art_unsloth as au
from art_unsloth.preflight.doctor.self_test import REPORT, Trials
from benchmarks.gpu_check.weights import folder_of

_GROUPS, _GROUP_SIZE = 3, 2
# Relative errors. bfloat16 rounds eight times as coarsely as float16, and a wrong mask gives 0.3.
_GRADIENT_TOLERANCE = {"float16": 0.02, "bfloat16": 0.08}
_ADAMW_TOLERANCE = 0.1
_MERGE_TOLERANCE = 0.2  # of the adapter's effect


def run(place, model, backend, bits, dtype, feature):
    if feature == "PrefixGrouper":  # also for prompts so short that sharing them saves little
        os.environ |= {"UNSLOTH_GRPO_PREFIX_GROUPER": "1", "UNSLOTH_GRPO_PREFIX_GROUPER_TOKR": "1"}
    # Unsloth offloads checkpoints only of long passes, and PrefixGrouper works in blocks of tokens.
    is_long = feature in ("long prompts", "PrefixGrouper")
    opening = 400 if is_long and not place.is_rehearsal else 1
    settings = {
        "model.name": str(folder_of(place, model, is_whole=False)),
        "model.backend": backend,
        "model.device": place.device(backend),
        "model.sampler": "vllm" if feature == "vLLM" else "torch",
        "model.load_in_4bit": bits == 4,
        "model.dtype": dtype,
        "model.gradient_checkpointing": bits == 4,  # so that both ways are tried
        "lora.r": 64 if place.is_rehearsal else 16,  # small matrices keep a 32-bit optimizer state
        "data.train": place.tasks(),
        "model.max_seq_length": 1024 if is_long else None,
        "data.system_prompt": "." * opening,
        "grpo.num_generations": _GROUP_SIZE,
        "grpo.per_device_train_batch_size": _GROUP_SIZE * _GROUPS,
        "grpo.gradient_accumulation_steps": 1,
        "grpo.max_completion_length": 2 if place.is_rehearsal else 12,
        "grpo.max_grad_norm": 0,
        "grpo.optim": "adamw_8bit",
    }
    findings = []
    with ExitStack() as cleanup:
        config = au.load_config("qwen-test", settings)
        trials = DeeperTrials(config, cleanup, place.own_folder, feature)
        for finding in trials.findings():
            findings.append(finding)
            print(finding)
            if finding.status != "ok" and finding.subject in ("load", "update"):  # the rest need it
                break
    failed = [f"{each.subject}: {each.detail}" for each in findings if each.status != "ok"]
    figures = ", ".join(f"{name} {value:.3f}" for name, value in trials.figures.items())
    return {
        "status": "failed" if failed else "ok",
        "summary": failed[0] if failed else figures,
        "stages": {each.subject: f"{each.status}: {each.detail}" for each in findings},
        **trials.figures,
    }


class DeeperTrials(Trials):
    def __init__(self, config, cleanup, folder, feature):
        super().__init__(config, cleanup)
        self._folder, self._feature, self._gradients = folder, feature, []

    def stages(self):
        stages = super().stages()
        del stages["peak memory"]  # other parts share the GPU
        if self._feature == "PrefixGrouper":
            stages["PrefixGrouper"] = self.prefix_grouper
        return stages | {"8-bit AdamW": self.adamw, "gradient": self.gradient, "merge": self.merge}

    def note_unforeseen(self):
        traceback.print_exc()

    def update(self):
        """From a random adapter, on ragged rollouts with masked turns and a dead group."""
        from transformers import TrainerCallback

        from art_unsloth.backends import adapter
        from tests.plain_grpo import made_up_rollouts, random_adapter

        model, gradients = self.model, self._gradients
        opening = [7 * n % 256 for n in range(len(self.job.config.data.system_prompt))]
        self.rollouts = [
            replace(rollout, prompt_ids=opening + rollout.prompt_ids)
            for rollout in made_up_rollouts(_GROUPS, _GROUP_SIZE)
        ]
        self._start = random_adapter(model, 0, strength=model.config.hidden_size**-0.5)
        adapter.assign(model, self._start)
        adapter.save(model, self._folder)
        self._logprobs = self.trainer.logprobs(self.rollouts)

        class Witness(TrainerCallback):
            def on_pre_optimizer_step(self, *_, **__):
                seen = {name: w.grad.cpu().clone() for name, w in adapter.parameters(model).items()}
                if all(gradient.isfinite().all() for gradient in seen.values()):
                    gradients.append(seen)

        self.trainer.add_callback(Witness())
        return super().update()

    def prefix_grouper(self):
        verified = "_unsloth_prefix_grouper_grad_verified"
        if not any(getattr(module, verified, None) for module in self.model.modules()):
            raise au.RunError("Unsloth fell back from it, so the gradient is not its own.", REPORT)
        return "Unsloth used it for the gradient"

    def adamw(self):
        """torch's own AdamW, given the same two gradients, has to end in the same place."""
        import torch

        state = self.trainer.optimizer.state.values()
        if not any(getattr(v, "dtype", None) == torch.uint8 for s in state for v in s.values()):
            raise au.RunError("The optimizer's state is not in 8 bits.", REPORT)
        before, between, after = self.adapters
        weights, rate = before.clone(), self.job.config.grpo.learning_rate
        optimizer = torch.optim.AdamW([weights], rate, weight_decay=0)
        for gradient in self._gradients:
            weights.grad = torch.cat([each.flatten() for each in gradient.values()])
            optimizer.step()
        error = float((after - weights).norm() / (between - before).norm())
        return self._within("adamw_error", error, _ADAMW_TOLERANCE)

    def gradient(self):
        tolerance = _GRADIENT_TOLERANCE[self.job.config.model.dtype]
        return self._within("gradient_error", self._second_opinion["gradient"], tolerance)

    def merge(self):
        return self._within("merge_error", self._second_opinion["merge"], _MERGE_TOLERANCE)

    @functools.cached_property
    def _second_opinion(self):
        """From another process, as Unsloth has patched Transformers in this one."""
        import torch
        from bitsandbytes.functional import dequantize_4bit

        frozen = {
            name.replace(".base_layer", ""): dequantize_4bit(w.data, w.quant_state).cpu()
            for name, w in self.model.get_base_model().named_parameters()
            if hasattr(w, "quant_state")
        }
        evidence = (self.job.config, frozen, self._start, self.rollouts, self._logprobs)
        torch.save((*evidence, self._gradients[0]), self._folder / "evidence.pt")
        command = [sys.executable, "-m", f"{__package__}.twin", self._folder]
        printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        return json.loads(printed.splitlines()[-1])

    def _within(self, name, error, tolerance):
        self.figures[name] = error
        if not error < tolerance:
            raise au.RunError(f"It is {error:.1%} off, and {tolerance:.0%} is allowed.", REPORT)
        return f"{error:.2%} off"
