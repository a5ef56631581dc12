format_version: 1
name: preset
model:
  name: /project/model
  revision:
  adapter:
  load_in_4bit: false
  backend: auto
  sampler: auto
  device: cpu
  dtype: float32
  attn_implementation: auto
  gradient_checkpointing: auto
  gpu_memory_utilization:
  max_seq_length:
lora:
  r: 2
  lora_alpha: 4
  lora_dropout: 0.0
  target_modules:
  - q_proj
  - v_proj
grpo:
  num_generations: 2
  per_device_train_batch_size: 4
  gradient_accumulation_steps: 1
  max_completion_length: 8
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  beta: 0.0
  loss_type: dapo
  scale_rewards: group
  mask_truncated_completions: false
  refill_rounds: 0
  curriculum: false
  num_iterations: 1
  epsilon: 0.2
  epsilon_high:
  learning_rate: 0.05
  lr_scheduler_type: constant
  warmup_steps: 0
  optim: auto
  weight_decay: 0.0
  max_grad_norm: 1.0
  max_steps: 2
  save_steps: 25
  save_total_limit: 2
  seed: 0
  vllm_mode: colocate
  vllm_server_base_url:
  vllm_server_timeout: 240.0
  vllm_server_gpu: 1
  vllm_adapter_dir:
  vllm_server_adapter_dir:
sft:
  data:
  max_samples:
  top_share: 0.25
  per_device_train_batch_size: 4
  gradient_accumulation_steps: 2
  learning_rate: 0.0002
  lr_scheduler_type: linear
  warmup_steps: 0
  num_train_epochs: 1
  max_steps:
  save_steps: 50
data:
  train: /project/tasks.csv
  eval:
  system_prompt:
  prompt_column:
  answer_column:
  subset:
  train_split: train
  eval_split: test
  database:
  max_samples:
  seed: 0
env:
  use:
  max_turns:
  max_reply_length:
  options: {}
  tools: []
  tool_timeout: 30.0
  max_result_length: 2000
  parallel_tools: true
rewards:
- use: correctness
  weight:
  name:
  options: {}
- use: /project/rewards.py:variety
  weight: 0.1
  name:
  options: {}
adapt:
  max_adaptation_steps: 10
  adaptation_batch_size: 1
  gradient_accumulation_steps: 4
  learning_rate: 1e-06
  max_cycles: 3
  min_improvement_threshold: 0.05
  early_stopping_patience: 2
  max_ipo_triples: 10
  validate_triples: true
  python_executor_timeout: 5.0
  max_workers: 2
  num_program_variations: 4
  diverse_generation_temperature: 0.7
  baseline_evaluation_rounds: 5
  baseline_generation_temperature: 0.05
  task_distribution:
    induction: 0.33
    deduction: 0.33
    abduction: 0.34
  max_tasks_per_type: 5
  use_azr_templates: true
  skip_task_evaluation: true
  use_accuracy_reward: true
  accuracy_weight: 1.0
  use_improvement_reward: true
  improvement_weight: 0.5
  use_complexity_reward: true
  complexity_weight: 0.1
  log_level: INFO
  save_intermediate_results: true
  log_triples: false
  log_tasks: false
  log_training_metrics: true
benchmark:
  name:
  data_path:
  start_index: 0
  max_problems: 5
  test_timeout: 10.0
  use_plus_version: true
judge:
  model:
  base_url:
  api_key_env:
  device: cpu
  temperature: 0.0
  max_tokens: 512
  concurrency: 8
  timeout: 120.0
  max_retries: 3
sandbox:
  timeout: 10.0
  memory_mib: 2048
  output_mib: 64
  unconfined: false
health:
  audit: true
  max_dead_steps: 20
  max_judge_failures: 10
eval:
  size: 4
  metric: variety
  every: 2
  temperature: 0.9
  max_completion_length: 8
  retention: true
  also: []
wandb:
  project: art-unsloth
  entity:
  name:
  tags: []
  mode: disabled
  log_options: false
