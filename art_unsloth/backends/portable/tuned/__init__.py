"""The fast path for Llama and Qwen2: the plain path's results, with less work.

Rollouts that start alike are held as a tree, so a shared prompt is computed once and no weight is
multiplied by padding, in sampling and in training.
"""
