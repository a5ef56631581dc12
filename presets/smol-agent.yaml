# A small model learns to use a calculator, on a laptop's CPU: a short warm start, then GRPO.
format_version: 1
extends: smol-demo

sft:
  data: calculator  # demonstrations of the task itself, which teach the form of a call
  max_steps: 8      # short on purpose: a model that is already sure of itself stops exploring
  learning_rate: 1.0e-3

grpo:
  num_generations: 4         # so a step plays four tasks
  max_completion_length: 96  # the call, its result and the answer
  max_steps: 40

data:
  train: calculator  # built in: word problems with numbers too large to do in the head

env:
  max_turns: 3
