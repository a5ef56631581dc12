"""Whether a run's gain outlives its export: `python -m benchmarks.export_gain RUN`.

Scores the merged export in stock Transformers and the Q8_0 file in llama.cpp, on the run's held-out
tasks and by its own rewards. Each program applies the export's template, tokenizer and end of turn
by itself, so the tasks have to be single-turn ones. The decoding is the export's own too.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import openai
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from art_unsloth.deploy.exports import export
from art_unsloth.preflight.checking import check_job
from art_unsloth.rewards.scoring import score_groups
from art_unsloth.runs.folder import rollout_row
from art_unsloth.runs.trained import Trained
from art_unsloth.teacher.llama_server import llama_server
from art_unsloth.training.evaluation.verdict import compare
from art_unsloth.types import Rollout

BATCH = 32


def in_transformers(folder, prompts, most_tokens):
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    torch.manual_seed(0)
    for start in range(0, len(prompts), BATCH):
        inputs = tokenizer.apply_chat_template(
            prompts[start : start + BATCH],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        )
        ids = model.generate(**inputs, max_new_tokens=most_tokens)
        for reply in ids[:, inputs["input_ids"].shape[1] :]:
            yield tokenizer.decode(reply, skip_special_tokens=True), tokenizer.eos_token_id in reply


def in_llama_cpp(file, prompts, most_tokens):
    with llama_server(file, ["-t", torch.get_num_threads(), "-c", 4096, "-np", 1]) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key)
        for seed, prompt in enumerate(prompts):
            (choice,) = client.chat.completions.create(
                model="export", messages=prompt, max_tokens=most_tokens, seed=seed
            ).choices
            yield choice.message.content, choice.finish_reason == "stop"


def scored(job, texts):
    rollouts = [
        Rollout(
            task=task,
            messages=[*task.prompt, {"role": "assistant", "content": text}],
            opening_length=len(task.prompt),
        )
        for task, text in zip(job.eval_tasks, texts, strict=True)
    ]
    score_groups([[rollout] for rollout in rollouts], job.rewards)
    return [rollout_row(rollout) for rollout in rollouts]


def main(run):
    trained = Trained.find(run)
    job = check_job(trained.config()).require_job()
    logged = {
        name: json.loads(trained.folder.evaluation(step).read_bytes())
        for name, step in (("base", 0), ("trained", trained.step))
    }
    prompts = [list(task.prompt) for task in job.eval_tasks]
    print(f"In the trainer: {trained.measured()}; {os.cpu_count()} cores", flush=True)
    for program, options in (
        (in_transformers, {"format": "merged"}),
        (in_llama_cpp, {"format": "gguf", "quantization": "Q8_0"}),
    ):
        with tempfile.TemporaryDirectory() as folder:
            done = export(run, out=Path(folder, "export"), **options)
            replies = program(done.path, prompts, job.decoding.max_completion_length)
            texts, stopped = zip(*replies, strict=True)
        rows = scored(job, texts)
        print(f"{program.__name__}, {options}: {done.check}")
        print(f"  {sum(stopped)} of {len(stopped)} replies ended their turn")
        for name, theirs in logged.items():
            gain = compare(theirs, rows, job.metric)
            low, high = gain["interval"]
            print(
                f"  {name} {gain['before']:.3f}, export {gain['after']:.3f}, "
                f"95% interval of the difference {low:+.3f} to {high:+.3f}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    main(parser.parse_args().run)
