# School maths word problems, for an 8 GB card. The data set comes from the hub.
format_version: 1
extends: qwen-test

grpo:
  per_device_train_batch_size: 4
  gradient_accumulation_steps: 8  # a step plays four problems
  max_completion_length: 384
  learning_rate: 1.0e-5
  warmup_steps: 10
  max_steps: 250
  save_steps: 25

data:
  train: openai/gsm8k  # evaluation tasks are held out of its train split
  subset: main
  system_prompt: 'Work through the problem step by step, then end with "Answer:" and the number.'

eval:
  size: 256
  every: 50
