# Qwen2.5-7B on a 16 GB GPU. A bare `python train_agent.py` runs this.
format_version: 1

model:
  name: Qwen/Qwen2.5-7B-Instruct
  load_in_4bit: true

lora:
  r: 32
  lora_alpha: 32

grpo:
  num_generations: 8               # rollouts of each task
  per_device_train_batch_size: 16
  gradient_accumulation_steps: 8   # so a step plays 128 rollouts, which vLLM holds at once
  max_completion_length: 512
  beta: 0                          # no KL penalty, and so no reference pass
  learning_rate: 2.0e-5            # LoRA takes about ten times the rate of full weights
  warmup_steps: 5
  max_steps: 100
  save_steps: 10

data:
  train: countdown  # built in: reach a target from four numbers. --train-file takes your own

eval:
  size: 256
  every: 20
