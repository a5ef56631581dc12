# Qwen3 on a 12 GB GPU.
format_version: 1
extends: qwen3-1.7b

model:
  name: Qwen/Qwen3-4B
  thinking_budget: 768

grpo:
  max_completion_length: 1024
