# Qwen2.5-7B adapts to each coding problem in turn, on a 16 GB GPU: `python train_agent.py adapt`.
format_version: 1

model:
  name: Qwen/Qwen2.5-7B-Instruct
  load_in_4bit: true
  gpu_memory_utilization: 0.6  # adapt's usual 0.4 of 16 GB would not hold the weights and a cache

lora:
  r: 16
  lora_alpha: 32

grpo:
  num_generations: 4              # rollouts of each task
  per_device_train_batch_size: 4
  max_completion_length: 768

adapt:
  learning_rate: 2.0e-5  # the default suits full weights; a fresh LoRA barely moves in 30 such steps

benchmark:
  name: humaneval  # downloaded once; --problems takes a file instead
  max_problems: 5
