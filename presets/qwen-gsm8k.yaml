# School maths word problems, for an 8 GB GPU. The data set comes from the hub.
format_version: 1
extends: qwen-test

model:
  load_in_4bit: auto  # the faster 16 bits, if the GPU has room for them

grpo:
  per_device_train_batch_size: 16
  gradient_accumulation_steps: 8  # so a step plays 128 rollouts, of 16 problems
  max_completion_length: 384
  learning_rate: 2.0e-5
  warmup_steps: 5
  max_steps: 100
  save_steps: 10

data:
  train: openai/gsm8k  # evaluation tasks are held out of its train split
  subset: main
  system_prompt: 'Work through the problem step by step, then end with "Answer:" and the number.'

eval:
  size: 256
  every: 20
