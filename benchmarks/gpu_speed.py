"""A step on a card, beside stock Unsloth and TRL with QLoRA: `python -m benchmarks.gpu_speed`.

With --random-weights, a model of the real size is made up, so nothing is downloaded. It never ends
a reply, so every side samples the whole length, and the reward keeps every group alive.
"""

import argparse
import subprocess
import sys
import tempfile

import art_unsloth as au
from art_unsloth.backends.hardware import nvidia_cards
from art_unsloth.memory_plan.shapes import KNOWN_SHAPES
from benchmarks.sides import ROOT, print_table, run_side
from tests.tiny_models import FAMILIES, tiny_tokenizer

SIDES = {
    "stock TRL with QLoRA": ("trl-qlora", {"model.backend": "torch"}),
    "stock Unsloth": ("unsloth", {}),
    "art-unsloth, torch": ("ours", {"model.backend": "torch"}),
    "art-unsloth, unsloth": ("ours", {"model.backend": "unsloth"}),
}


def save_random_model(name, folder):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    shape, family = KNOWN_SHAPES[name], "qwen2" if "Qwen" in name else "llama"
    tokenizer = tiny_tokenizer(family)
    tokenizer.add_tokens([f"<{n}>" for n in range(shape.vocabulary - len(tokenizer))])
    config = AutoConfig.for_model(
        family,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=shape.tied,
        max_position_embeddings=32768,
        eos_token_id=tokenizer.convert_tokens_to_ids(FAMILIES[family]["stops"]),
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="qwen-test")
    parser.add_argument("--steps", type=int, default=5, help="timed steps")
    parser.add_argument("--random-weights", action="store_true")
    arguments = parser.parse_args()
    if not (cards := nvidia_cards()):
        sys.exit("This benchmark needs an NVIDIA card.")
    changes = {"model.load_in_4bit": True}  # as the stock sides load it
    changes |= {"grpo.max_steps": arguments.steps + 1, "grpo.learning_rate": 1e-8}
    changes |= {"grpo.save_steps": 1000, "grpo.warmup_steps": 0}
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        if arguments.random_weights:  # in a child, so that this process holds none of the card
            name = au.load_config(arguments.preset).model.name
            code = "import sys, benchmarks.gpu_speed as b; b.save_random_model(*sys.argv[1:])"
            subprocess.run([sys.executable, "-c", code, name, folder], cwd=ROOT, check=True)
            changes["model.name"] = folder
        for label, (side, own) in SIDES.items():
            try:
                results[label] = run_side(
                    side, arguments.preset, changes | own, arguments.random_weights
                )
            except SystemExit as failure:  # one that runs out of memory is a result too
                print(failure, file=sys.stderr)
    print(f"{cards[0].name}, {arguments.preset}{', random weights' * arguments.random_weights}")
    if results:
        print_table(results)
    if failed := [label for label in SIDES if label not in results]:
        sys.exit(f"These failed, and the ratios are to the first row: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
