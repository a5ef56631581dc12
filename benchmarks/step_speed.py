"""A step on the CPU, beside stock TRL at its best settings: `python -m benchmarks.step_speed`.

SmolLM2-135M-Instruct with rank 16 on all projections, 2 prompts a step with 8 generations each, and
at most 64 new tokens. The learning rate is near 0, so that both sides sample equal lengths.
"""

import argparse
import os
import time

from benchmarks.sides import CPU_BASELINE, filler, print_table, run_side

_USUAL_PROMPT = 40  # tokens of a task and its template, without a system prompt


def print_floor(prompt_tokens, completion_tokens):
    """From this machine's speed at reading the weights and at multiplying, and nothing else."""
    import torch

    from art_unsloth.backends.hardware import cpu_has_fast_bfloat16
    from art_unsloth.preflight.memory.plan import KNOWN_SHAPES

    shape = KNOWN_SHAPES["HuggingFaceTB/SmolLM2-135M-Instruct"]
    body, head = shape.linear_parameters, shape.head_parameters
    dtype = torch.bfloat16 if cpu_has_fast_bfloat16() else torch.float32
    onednn = torch.ops.mkldnn
    weights = onednn._reorder_linear_weight(torch.ones((body + head) // 576, 576, dtype=dtype), 16)

    def seconds(rows):
        times = []
        for _ in range(5):
            began = time.perf_counter()
            onednn._linear_pointwise(
                torch.ones(rows, 576, dtype=dtype), weights, None, "none", [], ""
            )
            times.append(time.perf_counter() - began)
        return min(times)

    a_pass, a_token = seconds(16), seconds(256) / 256
    prompts = 2 * prompt_tokens * a_token * body / (body + head)
    sampling, update = prompts + 64 * a_pass, 2 * (prompts + 16 * completion_tokens * a_token)
    print(f"Floor with every group alive: sampling {sampling:.2f} s, update {update:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8, help="timed steps")
    parser.add_argument("--prompt-tokens", type=int, help="lengthen the prompts to about this")
    arguments = parser.parse_args()
    changes = {"grpo.max_steps": arguments.steps + 1, "grpo.learning_rate": 1e-8}
    changes |= {"model.device": "cpu", "grpo.save_steps": 1000}
    if arguments.prompt_tokens:
        changes["data.system_prompt"] = filler(arguments.prompt_tokens - _USUAL_PROMPT)
    results = {
        CPU_BASELINE: run_side("trl-cpu", "smol-demo", changes),
        "art-unsloth": run_side("ours", "smol-demo", changes),
        "  with every group alive": run_side("ours", "smol-demo", changes, all_alive=True),
    }
    print(f"{os.cpu_count()} cores")
    print_table(results)
    rows, _ = results["art-unsloth"]
    print_floor(arguments.prompt_tokens or 60, sum(row["tokens"] for row in rows) / len(rows))


if __name__ == "__main__":
    main()
