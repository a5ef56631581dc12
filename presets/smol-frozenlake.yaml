# A model small enough for a laptop's CPU learns to cross a frozen lake, in a few minutes.
format_version: 1

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  load_in_4bit: false

lora:
  r: 16
  lora_alpha: 32

grpo:
  num_generations: 8               # games on each map
  per_device_train_batch_size: 32  # so a step plays four maps
  max_completion_length: 192       # a whole game, with the maps that it is shown
  learning_rate: 2.0e-4
  max_steps: 20
  save_steps: 10

data:
  train: frozenlake  # built in: 3 by 3 maps, and six turns to cross one. Half are held out
