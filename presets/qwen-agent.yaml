# Qwen2.5-1.5B learns to answer questions from a SQLite database, on an 8 GB GPU.
# It knows the form of a tool call already, so it needs no warm start.
format_version: 1
extends: qwen-test

model:
  load_in_4bit: auto  # the faster 16 bits, if the GPU has room for them

grpo:
  per_device_train_batch_size: 4
  gradient_accumulation_steps: 16 # so a step plays 64 rollouts, of eight questions
  max_completion_length: 768      # every turn and every result
  learning_rate: 3.0e-5
  warmup_steps: 5
  max_steps: 100
  save_steps: 25

data:
  train: sql  # built in, on a generated database. data.database takes your own

eval:
  size: 128
  every: 25
