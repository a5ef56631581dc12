"""Stock `vllm serve` as the sampler. It holds the base model, and is sent only the adapter."""
