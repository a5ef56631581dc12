# A short run for an 8 GB GPU: the quickest way to see the whole path work.
format_version: 1

model:
  name: Qwen/Qwen2.5-1.5B-Instruct
  load_in_4bit: true

lora:
  r: 16
  lora_alpha: 32

grpo:
  num_generations: 8               # rollouts of each task
  per_device_train_batch_size: 32
  gradient_accumulation_steps: 2   # so a step plays 64 rollouts, of eight tasks
  max_completion_length: 160
  learning_rate: 5.0e-5            # high, because the run is short
  warmup_steps: 2
  max_steps: 20
  save_steps: 10

data:
  train: letters  # built in: count a letter in a few words

eval:
  size: 128
