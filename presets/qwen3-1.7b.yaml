# Qwen3 on an 8 GB GPU. It thinks before it answers, within a budget.
format_version: 1

model:
  name: Qwen/Qwen3-1.7B
  load_in_4bit: auto  # the faster 16 bits, if the GPU has room for them
  thinking_budget: 384  # `thinking: false` makes a step several times faster

lora:
  r: 16
  lora_alpha: 32

grpo:
  num_generations: 8
  per_device_train_batch_size: 8
  gradient_accumulation_steps: 4  # so a step plays 32 rollouts, of four tasks
  max_completion_length: 512
  learning_rate: 2.0e-5
  warmup_steps: 5
  max_steps: 100
  save_steps: 10

data:
  train: letters  # built in: count a letter in a few words
