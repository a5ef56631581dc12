"""One trainer on one piece of work, in a process of its own. The other benchmarks start it.

Every side gets the same model, tasks, order, lengths, batch and reward. The stock ones use
none of this package's model code.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import art_unsloth as au
from art_unsloth.preflight.checking import check_job
from art_unsloth.rewards.rule_based import correctness
from art_unsloth.training.task_queue import TaskQueue

ROOT = Path(__file__).parent.parent
CPU_BASELINE = "trl==1.14.2"  # the last release that trains on a CPU
QUIET = {
    "wandb.mode": "disabled",
    "eval.size": 0,
    "eval.retention": False,
    "health.max_dead_steps": 0,
}
_BASELINE_FOLDER = ROOT / ".baseline"
# Keeping freed memory saves glibc's round trips to the kernel. The package does the like itself.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}


def run_side(side, preset, changes, all_alive=False, folder=None):
    """A row for each step, and the peak memory in GiB. Checkpoints go to `folder`."""
    environment = dict(os.environ)
    if side == "trl-cpu":
        if not (_BASELINE_FOLDER / "trl").is_dir():
            install = ["install", "-q", "--no-deps", "--target", _BASELINE_FOLDER, CPU_BASELINE]
            subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        environment |= _MALLOC | {"PYTHONPATH": str(_BASELINE_FOLDER)}
    with tempfile.TemporaryDirectory() as scratch:
        work = json.dumps([side, preset, changes, all_alive, str(folder or scratch)])
        command = [sys.executable, "-m", "benchmarks.sides", work]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{side} failed:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def print_table(results):
    """The first step warms up, and is left out. Ratios are to the first side."""
    print(f"{'':26}{'sampling s':>11}{'step s':>8}{'ratio':>7}{'tokens':>8}{'dead':>6}{'GiB':>7}")
    first = None
    for name, (rows, peak) in results.items():
        mean = {key: statistics.fmean(row[key] for row in rows[1:]) for key in rows[0]}
        first = first or mean["step"]
        print(
            f"{name:26}{mean['sampling']:11.2f}{mean['step']:8.2f}{first / mean['step']:7.1f}"
            f"{mean['tokens']:8.1f}{mean['dead']:6.0%}{peak:7.2f}"
        )


def reward_of(all_alive):
    score = correctness()

    def correct(completions, prompts, answer, **_):
        if all_alive:
            return [float(index % 4) for index in range(len(completions))]
        tasks = map(au.Task, prompts, answer)
        return [float(score(au.Rollout.of(t, c))) for t, c in zip(tasks, completions, strict=True)]

    return correct


def take_steps(side, config, reward, folder):
    """In this process, which can then take no other side's."""
    return _ours(config, reward, folder) if side == "ours" else _stock(side, config, reward, folder)


def _ours(config, reward, folder):
    summary = au.train(config, rewards=[reward], output_dir=folder, force=True).summary
    names = {"sampling": "time/sampling", "step": "step_time", "dead": "dead_groups"}
    names["tokens"] = "completions/mean_length"
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    steps = [{ours: row[key] for ours, key in names.items()} for row in rows if "reward" in row]
    return steps, summary["memory"]["measured_gib"]


def _stock_model(side, config, context_length):
    """As each one's own documentation has it. Returns the trainer's arguments and its settings."""
    if side == "unsloth":
        engine = {"fast_inference": True, "max_lora_rank": config.lora.r}
        os.environ["UNSLOTH_VLLM_STANDBY"] = str(int(config.colocates_vllm))
        from unsloth import FastLanguageModel

        model, tokenizer = FastLanguageModel.from_pretrained(
            config.model.name,
            use_exact_model_name=True,
            max_seq_length=context_length,
            load_in_4bit=True,
            **(engine if config.colocates_vllm else {}),
        )
        model = FastLanguageModel.get_peft_model(
            model, **config.lora.model_dump(), use_gradient_checkpointing="unsloth"
        )
        return {"model": model, "processing_class": tokenizer}, {"optim": "adamw_8bit"}
    import torch
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    from art_unsloth.backends.hardware import cpu_has_fast_bfloat16

    if side == "trl-cpu":
        is_bf16 = cpu_has_fast_bfloat16()
        loading = {"dtype": torch.bfloat16 if is_bf16 else torch.float32}
        settings = {"use_cpu": True, "bf16": is_bf16, "gradient_checkpointing": False}
    else:
        is_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = torch.bfloat16 if is_bf16 else torch.float16
        nf4 = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
        loading = {"dtype": dtype, "quantization_config": nf4, "device_map": {"": 0}}
        settings = {"bf16": is_bf16, "gradient_checkpointing": True, "optim": "adamw_8bit"}
    model = AutoModelForCausalLM.from_pretrained(config.model.name, **loading)
    lora = LoraConfig(task_type="CAUSAL_LM", **config.lora.model_dump())
    return {"model": model, "peft_config": lora}, settings


def _stock(side, config, reward, folder):
    job, grpo = check_job(config, force=True).require_job(), config.grpo
    arguments, settings = _stock_model(side, config, job.context_length)
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from art_unsloth.backends.memory import PeakMemory

    sampling, steps = [], []

    class Timed(GRPOTrainer):
        def _generate(self, *arguments, **options):
            began = time.perf_counter()
            result = super()._generate(*arguments, **options)
            sampling.append(time.perf_counter() - began)
            return result

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.began = time.perf_counter()

        def on_step_end(self, *_, **__):
            steps.append(time.perf_counter() - self.began)

    tasks = TaskQueue(job.tasks, grpo.seed).take(grpo.groups_per_step * grpo.max_steps)
    same = {"per_device_train_batch_size", "gradient_accumulation_steps", "num_generations", "beta"}
    same |= {"max_completion_length", "learning_rate", "max_steps", "save_steps", "loss_type"}
    settings |= grpo.model_dump(include=same | {"lr_scheduler_type", "temperature", "seed"})
    trainer = Timed(
        **arguments,
        reward_funcs=reward,
        train_dataset=Dataset.from_list([{"prompt": t.prompt, "answer": t.answer} for t in tasks]),
        callbacks=[Clock()],
        args=GRPOConfig(
            output_dir=str(folder / "checkpoints"),
            shuffle_dataset=False,
            mask_truncated_completions=False,
            logging_steps=1,
            report_to="none",
            **settings,
        ),
    )
    memory = PeakMemory(trainer.model.device)
    with memory.watching():
        trainer.train()
    rows = [
        {
            "sampling": s,
            "step": t,
            "dead": r["frac_reward_zero_std"],
            "tokens": r["completions/mean_length"],
        }
        for s, t, r in zip(sampling, steps, trainer.state.log_history, strict=False)
    ]
    return rows, memory.gib


def filler(tokens):
    """A system prompt of about this many tokens."""
    sentence = "You help a child with homework, and you are patient, careful and kind. "
    return sentence * round(tokens / len(re.findall(r"\w+|[,.]", sentence)))


if __name__ == "__main__":
    side, preset, changes, all_alive, folder = json.loads(sys.argv[1])
    config = au.load_config(preset, QUIET | changes)
    print(f"\n{json.dumps(take_steps(side, config, reward_of(all_alive), Path(folder)))}")
