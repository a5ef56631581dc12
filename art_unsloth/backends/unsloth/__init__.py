"""Unsloth's 4-bit kernels for the update, and vLLM on the same weights for sampling."""
