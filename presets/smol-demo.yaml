# A model small enough to learn visibly on a laptop's CPU, in a few minutes.
format_version: 1

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  load_in_4bit: false  # the 16-bit weights take only 270 MB

lora:
  r: 16
  lora_alpha: 32

grpo:
  num_generations: 8               # rollouts of each task
  per_device_train_batch_size: 16  # so a step plays two tasks
  gradient_accumulation_steps: 1
  max_completion_length: 64
  learning_rate: 2.0e-4            # high, because the run is short
  max_steps: 60
  save_steps: 10

sft:
  learning_rate: 6.0e-4  # for a warm start; so small a model bears a high one

data:
  train: sums  # built in: addition stories, most of them worded to mislead

eval:
  size: 128
