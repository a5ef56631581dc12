# Qwen2.5-1.5B learns to answer questions from a SQLite database, on an 8 GB card.
# It knows the form of a tool call already, so it needs no warm start.
format_version: 1
extends: qwen-test

grpo:
  per_device_train_batch_size: 2  # episodes are long
  gradient_accumulation_steps: 16 # a step plays four questions
  max_completion_length: 768      # every turn and every result
  learning_rate: 2.0e-5
  warmup_steps: 5
  max_steps: 150
  save_steps: 25

data:
  train: sql  # built in, on a generated database. data.database takes your own

eval:
  size: 128
  every: 50
