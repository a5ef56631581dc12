"""The `torch` backend: Transformers, PEFT and bitsandbytes, on a CPU or any GPU.

Llama and Qwen2 take a tuned path (`decoder`, `tree` and `sampler`), which gives the same results
with less work: a shared prompt is computed once, and no weight is multiplied by padding.
"""
