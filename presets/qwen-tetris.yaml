# Qwen2.5-1.5B plays Tetris on an 8 GB GPU, by choosing among four experts' placements.
format_version: 1

model:
  name: Qwen/Qwen2.5-1.5B-Instruct
  load_in_4bit: auto  # the faster 16 bits, if the GPU has room for them

lora:
  r: 16
  lora_alpha: 32

grpo:
  num_generations: 8              # games with the same pieces
  per_device_train_batch_size: 4
  gradient_accumulation_steps: 8  # so a step plays 32 games, on four sequences of pieces
  max_completion_length: 2560     # a whole game, with the boards that it is shown
  learning_rate: 3.0e-5
  warmup_steps: 5
  max_steps: 60
  save_steps: 10

data:
  train: tetris  # built in: 14 pieces, for as many lines as they will give

eval:
  size: 128
