"""What the smallest real teachers say about Tetris: `python -m benchmarks.small_teachers`.

Each rates the states of one game of random choices, whose stack grows from empty to the top.
"""

import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import gymnasium

from art_unsloth.teacher import LLMRewardConfig, LLMRewardWrapper
from tests.llama_cpp import write_gguf

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def rate(label, **fields):
    tetris = gymnasium.make("ArtUnsloth/Tetris-v0", actions="experts")
    cfg = LLMRewardConfig(enabled=True, call_every=2, **fields)
    scores, is_over = Counter(), False
    with closing(LLMRewardWrapper(tetris, cfg)) as game:
        game.reset(seed=0)
        game.action_space.seed(0)
        while not is_over:
            _, _, is_over, _, info = game.step(game.action_space.sample())
            if info["llm_next_action"] >= 0:
                scores[info["llm_score"]] += 1
    print(f"{label}: {dict(game.counts)}, scores {dict(scores)}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        rate(SMOL, model_path=write_gguf(SMOL, Path(folder, "smol.gguf")))
    vlm = "HuggingFaceTB/SmolVLM-256M-Instruct"
    rate(vlm, backend="qwen2_5_vl", vlm_model_dir=vlm)
