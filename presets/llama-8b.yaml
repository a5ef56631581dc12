# Llama 3.1 8B on a 16 GB card. Everything but the model is as in qwen-7b.
format_version: 1
extends: qwen-7b

model:
  # Meta's weights without the hub's gate; the Llama 3.1 licence still applies.
  name: unsloth/Llama-3.1-8B-Instruct
