# Test-time RLVR on a laptop's CPU. It shows the method; a model this small may gain nothing.
format_version: 1

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  load_in_4bit: false

lora:
  r: 16
  lora_alpha: 32

grpo:
  num_generations: 4  # rollouts of each task
  per_device_train_batch_size: 4
  max_completion_length: 192

adapt:
  max_adaptation_steps: 3
  gradient_accumulation_steps: 2
  max_cycles: 2
  learning_rate: 2.0e-4     # the default suits full weights; a fresh LoRA barely moves in 6 such steps
  use_azr_templates: false  # the model is too small to keep to the tags

benchmark:
  name: humaneval  # downloaded once; --problems takes a file instead
  max_problems: 5
