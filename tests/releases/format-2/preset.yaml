format_version: 1
model: {name: ./model, load_in_4bit: false, device: cpu, dtype: float32}
lora: {r: 2, lora_alpha: 4, target_modules: [q_proj, v_proj]}
grpo:
  num_generations: 2
  per_device_train_batch_size: 4
  max_completion_length: 8
  learning_rate: 0.05
  max_steps: 2
data: {train: tasks.csv}
rewards:
  - correctness
  - {use: "rewards.py:variety", weight: 0.1}
eval: {size: 4, every: 2, metric: variety, temperature: 0.9, max_completion_length: 8}
wandb: {mode: disabled}
