# Llama 3.1 8B on a 16 GB GPU. The settings that are not named here are qwen-7b's.
format_version: 1
extends: qwen-7b

model:
  # Meta's weights without the hub's gate; the Llama 3.1 licence still applies.
  name: unsloth/Llama-3.1-8B-Instruct

grpo:
  per_device_train_batch_size: 8  # 64 rollouts a step, as each takes twice Qwen's cache
  learning_rate: 1.5e-5
  max_steps: 200
